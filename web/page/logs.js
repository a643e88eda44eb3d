// The end of what a task or an instance has written.

import { get } from "./api.js";
import { h } from "./dom.js";
import { size } from "./format.js";
import { card, empty, link, note, notice } from "./parts.js";
import { rendered } from "./terminal.js";

const [USUAL_BYTES, MOST_BYTES] = [32 << 10, 256 << 10];
const tailBytes = (route) => (route.query.has("more") ? MOST_BYTES : USUAL_BYTES);

export const getLogs = (route, path) => get(path, { tail_bytes: tailBytes(route) });

// When `run` changes, the output is another's, and the reader's place in the old one is given up.
export function logCards(route, logs, run, command) {
  const bytes = tailBytes(route);
  const stream = (name) => {
    const isCut = logs[`${name}_truncated`];
    // The cut may be in the middle of a line, and so of a code.
    const output = isCut ? logs[name].replace(/^[^\n\r]*[\n\r](?=[^])/, "") : logs[name];
    const more = bytes < MOST_BYTES ? link(route.with({ more: 1 }), "Show more") : note(["All of it: ", h("code", {}, command)]);
    const box = h("div.log", { key: `${run} ${bytes}`, tabindex: 0, "data-holds": "" }, h("pre", {}, rendered(output)));
    return card(
      name,
      [h("span.held.small", {}, "Held while you read. Scroll to the end to follow."), isCut && [note(`The last ${size(bytes)}`), more]],
      output ? box : empty(isCut ? "It can't be read." : "Nothing was written."),
    );
  };
  return [notice(logs.lacks && `Output is missing: ${logs.lacks}`, "lacks"), stream("stdout"), stream("stderr")];
}
