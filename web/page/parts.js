// What the views are made of.

import { h } from "./dom.js";
import { number, share, words } from "./format.js";

// It stays the same card while the numbers in its title change.
export const card = (title, aside, ...body) =>
  h("section.card", { key: title.replace(/[\d,]/g, ""), "aria-label": title }, h("header", {}, h("h2", {}, title), aside), body);

export const heading = (title, ...rest) => h("div.heading", { key: "heading" }, h("h1", {}, title), rest);
export const badge = (state) => h(`span.badge.${state}`, {}, words(state));
export const note = (text) => h("span.soft.small", {}, text);
export const notice = (text) => text && h("p.notice", { key: "notice" }, text);
export const empty = (text, command) => h("p.empty", {}, text, command && [" ", h("code", {}, command)]);
export const code = (text) => h("code.clip", { title: text }, text);
export const link = (href, ...text) => h("a", { href }, text);

export const figures = (all) =>
  h(
    "dl.figures",
    { key: "figures" },
    all.map(([name, value, detail]) =>
      h("div", {}, h("dt", {}, name), h("dd", {}, h("strong", {}, value), h("span", {}, detail))),
    ),
  );

// A column is [title, cell, class].
export function table(columns, rows, key) {
  const row = (it) => h("tr", { key: key(it) }, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(it))));
  const titles = columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, rows.map(row))));
}

// The API's pages lead only onward. The browser's Back button leads back.
export function pager(route, name, next) {
  const step = (text, from) => h("a.button", { key: text, href: route.with(name, from) }, text);
  const steps = [route.query.has(name) && step("First page", null), next != null && step("Next page", next)];
  return steps.some(Boolean) && h("div.actions.pager", {}, steps);
}

export const tabs = (route, name, choices, chosen) =>
  h(
    "div.tabs",
    {},
    choices.map((it) => h("a", { href: route.with(name, it), "aria-current": it === chosen ? "true" : null }, it)),
  );

export const TASK_STATES = ["succeeded", "failed", "timed_out", "lost", "canceled", "skipped", "running", "waiting"];
export const done = (job) => job.tasks - job.counts.waiting - job.counts.running;

export function progress(job) {
  const states = TASK_STATES.filter((state) => job.counts[state] > 0);
  const text = states.map((state) => `${number(job.counts[state])} ${words(state)}`).join(", ");
  const values = { "aria-valuenow": done(job), "aria-valuemax": job.tasks, "aria-valuetext": text };
  return h(
    "div.meter",
    { role: "progressbar", "aria-label": `Job ${job.job}`, title: text, ...values },
    states.map((state) => h(`i.${state}`, { key: state, style: { width: share(job.counts[state], job.tasks) } })),
  );
}

export const meter = (part, whole) => h("div.meter", {}, part > 0 && h("i.accent", { style: { width: share(part, whole) } }));

export function confirmed(question, detail, verb) {
  const dialog = document.querySelector("dialog");
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector("p").textContent = detail;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "no";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
