// The list of detached jobs.

import { get } from "../api.js";
import { h } from "../dom.js";
import { ago, elapsed, number } from "../format.js";
import { badge, card, code, done, empty, heading, link, pager, progress, table } from "../parts.js";

const COLUMNS = [
  ["Job", (it) => link(`#/jobs/${it.job}`, h("span.id", {}, it.job), " ", it.name), "name"],
  ["User", (it) => it.user],
  ["State", (it) => badge(it.state)],
  ["Progress", progress, "wide"],
  ["Tasks", (it) => [number(done(it)), h("span.soft", {}, ` of ${number(it.tasks)}`)], "number"],
  ["Command", (it) => code(it.command), "optional"],
  ["Took", elapsed, "number"],
  ["Submitted", (it) => h("time", { datetime: it.submitted, title: it.submitted }, ago(it.submitted)), "number soft"],
];

export const jobTable = (all) =>
  all.length ? table(COLUMNS, all, (it) => it.job) : empty("No job is here. Make one with", "kaon submit -- echo hello");

export async function jobs(route) {
  const page = await get("jobs", { from: route.query.get("from"), limit: 25 });
  return [heading("Jobs"), card("Newest first", null, jobTable(page.items), pager(route, "from", page.next))];
}
