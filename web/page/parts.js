// What the views are made of.

import { h } from "./dom.js";
import { ago, number, share, words } from "./format.js";

// It stays the same card while the numbers in its title change.
export const card = (title, aside, ...body) =>
  h("section.card", { key: title.replace(/[\d,]/g, ""), "aria-label": title }, h("header", {}, h("h2", {}, title), aside), body);

export const heading = (title, ...rest) => h("div.heading", { key: "heading" }, h("h1", {}, title), rest);
export const badge = (state) => h(`span.badge.${state}`, {}, words(state));
export const note = (text) => h("span.soft.small", {}, text);
export const empty = (text, command) => h("p.empty", {}, text, command && [" ", h("code", {}, command)]);
export const code = (text) => h("code.clip", { title: text }, text);
export const link = (href, ...text) => h("a", { href }, text);
export const chips = (all) => h("div.chips", {}, all.map((it) => h("span", {}, it)));
export const since = (time) => h("time", { datetime: time, title: time }, ago(time));
export const agentLink = (name) => (name ? link(`#/agents/${encodeURIComponent(name)}`, name) : "–");

// The master's messages put commands in backticks.
export const prose = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));
export const notice = (text, key = "notice") => text && h("p.notice", { key }, prose(text));

export const figures = (all) =>
  h(
    "dl.figures",
    { key: "figures" },
    all.filter(Boolean).map(([name, value, detail]) =>
      h("div", {}, h("dt", {}, name), h("dd", {}, h("strong", {}, value), h("span", {}, detail))),
    ),
  );

// A column is [title, cell, class]. On a narrow screen, each row of a table of the kind "rows" wraps.
export function table(columns, rows, key, kind = "rows") {
  const shown = columns.filter(Boolean);
  const cell = (it, [title, content, kind]) => h("td", { class: kind, "data-title": kind?.includes("bare") ? null : title }, content(it));
  const row = (it) => h("tr", { key: key(it) }, shown.map((column) => cell(it, column)));
  const titles = shown.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title));
  return h("div.scroll", { key: "table" }, h(`table.${kind}`, {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, rows.map(row))));
}

export const STATE = ["State", (it) => badge(it.state), "bare"];

// The API's pages lead only onward. The browser's Back button leads back.
export function pager(route, name, next) {
  const step = (text, from) => h("a.button", { key: text, href: route.with({ [name]: from }) }, text);
  const steps = [route.query.has(name) && step("First page", null), next != null && step("Next page", next)];
  return steps.some(Boolean) && h("div.actions.pager", { key: "pager" }, steps);
}

// A choice is a word, or [value, text]. Choosing starts the list from its first page.
export function tabs(route, name, choices, chosen = route.query.get(name)) {
  const tab = ([value, text]) =>
    h("a", { href: route.with({ [name]: value, from: null }), "aria-current": value === chosen ? "true" : null }, text);
  const pairs = choices.map((it) => (Array.isArray(it) ? it : [it, it]));
  return h("div.tabs", { key: name, role: "group", "aria-label": name }, pairs.map(tab));
}

// A field is [parameter, label].
export function filters(route, fields, ...rest) {
  const onsubmit = (event) => {
    event.preventDefault();
    const values = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    location.hash = route.with({ ...Object.fromEntries(values), from: null });
  };
  const field = ([name, label]) =>
    h("input", { type: "search", name, placeholder: label, "aria-label": label, value: route.query.get(name) ?? "" });
  const form = h("form", { key: "form", role: "search", onsubmit }, fields.map(field), h("button", {}, "Search"));
  return h("div.filters", { key: "filters" }, fields.length > 0 && form, rest);
}

export const reasonList = (reasons) =>
  reasons?.length > 0 &&
  card(
    "Why it waits",
    null,
    h("ul.reasons", {}, reasons.map((it) => h("li", {}, h("span.badge.backoff", {}, words(it.waits_for)), h("p", {}, prose(it.message)), h("p.soft", {}, prose(it.cure))))),
  );

export const TASK_STATES = ["succeeded", "failed", "timed_out", "lost", "canceled", "skipped", "running", "waiting"];
export const done = (job) => job.tasks - job.counts.waiting - job.counts.running;

// The master says "failed" also of a job whose tasks were only skipped.
export const jobBadge = ({ state, counts, tasks }) =>
  badge(state === "failed" && counts.succeeded + counts.skipped === tasks ? "skipped" : state);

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
