// Cancels and retries: the question before one, and what is said of its outcome.

import { post } from "./api.js";
import { h, patch } from "./dom.js";
import { prose } from "./parts.js";

const dialog = document.querySelector("dialog");
const outcome = document.querySelector("#outcome");

function confirmed(question, detail, verb) {
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector("p").textContent = detail;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "no";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

function say(text) {
  outcome.hidden = !text;
  patch(outcome, text ? [h("span", {}, prose(text)), h("button.quiet", { onclick: () => say(null) }, "Dismiss")] : []);
}

// A question belongs to the view that asked it.
export function leaveView() {
  dialog.close("no");
  say(null);
}

// As in action({ verb: "Cancel", noun: "job", id: 7, path: "jobs/7/cancel", detail: "Its tasks end." }).
export function action({ verb, noun, id, path, detail }, kind = "end") {
  const subject = `The ${verb.toLowerCase()} of ${noun} ${id}`;
  const onclick = async () => {
    if (!(await confirmed(`${verb} ${noun} ${id}?`, detail, `${verb} ${noun}`))) return;
    say(`${subject} is on its way.`);
    try {
      say((await post(path)).warning);
    } catch (error) {
      const doubt = "It may or may not have taken effect, and won't be sent again. Check the state, and try once more.";
      const isRefused = error.status >= 400 && error.status < 500;
      say(isRefused ? `${subject} was refused: ${error.message}` : `${subject} was not confirmed. ${doubt}\n${error.message}`);
    }
    dispatchEvent(new Event("changed"));
  };
  return h(`button.${kind}`, { key: verb, onclick }, verb);
}
