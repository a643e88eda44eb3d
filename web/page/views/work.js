// All that holds resources or waits for them, as `kaon ps` lists it.

import { action } from "../actions.js";
import { getIfAny } from "../api.js";
import { h } from "../dom.js";
import { ago, duration, number, size } from "../format.js";
import { badge, card, code, empty, figures, filters, heading, link, note, pager, reasonList, since, table, tabs } from "../parts.js";

const KINDS = [[null, "all"], ["job", "jobs"], ["run", "runs"], ["pool", "pools"], ["service", "services"], ["framework", "frameworks"]];
const ENDS = {
  job: "Its running tasks end, and no more start. You can retry it later.",
  run: "Its tasks end, and so does the kaon run that started them.",
  pool: "Its executors and actors end, and its calls fail.",
  framework: "Its tasks end, and it is removed.",
};

const address = ({ kind, id, name }) => ({ job: `#/jobs/${id}`, service: `#/services/${name}` })[kind] ?? `#/work/${id}`;
const state = (it) => badge(it.canceled ? "stopping" : it.running > 0 ? "running" : it.waiting > 0 ? "waiting" : "idle");
const mayCancel = (it) => it.is_open_to_caller && it.kind in ENDS && !it.canceled;
const cancel = ({ kind, id, since }, look) =>
  action({ verb: "Cancel", noun: kind, id, path: `work/${id}/cancel?since=${since}`, detail: ENDS[kind] }, look);

export function workTable(all, { hasWaiting = true } = {}) {
  const columns = [
    ["Work", (it) => link(address(it), h("span.id", {}, it.id), " ", it.name ?? it.kind), "name"],
    ["State", state, "bare"],
    ["Kind", (it) => it.kind],
    ["User", (it) => it.user],
    ["Cpus", (it) => number(it.cpus), "number"],
    ["Running", (it) => number(it.running), "number"],
    hasWaiting && ["Waiting", (it) => number(it.waiting), "number"],
    ["Command", (it) => code(it.command), "rest optional"],
    ["Began", (it) => since(it.since), "number soft"],
    all.some(mayCancel) && [h("span.unseen", {}, "Action"), (it) => mayCancel(it) && cancel(it, "slight"), "bare control"],
  ];
  return table(columns, all, (it) => it.id);
}

export async function allWork(route) {
  const chosen = route.pick("user", "kind");
  const page = await route.page("from", "work", { ...chosen, limit: 50 });
  const none = empty(chosen.user || chosen.kind ? "No work matches." : "Nothing runs or waits.");
  return [
    heading("Work", note("all that holds resources, or waits for them")),
    filters(route, [["user", "User"]], tabs(route, "kind", KINDS)),
    card("By id", null, page.items.length ? workTable(page.items) : none, pager(route, "from", page.next)),
  ];
}

export async function work(route, id) {
  const it = await getIfAny(`work/${id}`);
  if (!it) return [heading(`Work ${id}`, badge("ended")), empty("Nothing of this id runs or waits. Only a submitted job is kept after it ends.")];
  const title = `${it.kind[0].toUpperCase()}${it.kind.slice(1)} ${id}`;
  return [
    heading(it.name ?? title, it.name && h("span.id", {}, `${it.kind} ${id}`), state(it), mayCancel(it) && cancel(it)),
    figures([
      ["User", it.user, `began ${ago(it.since)}`],
      ["Cpus", number(it.cpus), it.mem_bytes > 0 && `and ${size(it.mem_bytes)} of memory`],
      ["Running", number(it.running)],
      ["Waiting", number(it.waiting)],
      it.kind === "pool" && ["Calls ended", number(it.calls)],
      it.kind === "pool" && ["Median latency", duration(it.calls > 0 ? it.median_latency_us : null)],
    ]),
    reasonList(it.reasons),
    it.command && card("Command", null, h("pre.command", {}, it.command)),
  ];
}
