// The list of detached jobs.

import { h } from "../dom.js";
import { elapsed, number } from "../format.js";
import { card, code, done, empty, filters, heading, jobBadge, link, pager, progress, since, table, tabs } from "../parts.js";

const COLUMNS = [
  ["Job", (it) => link(`#/jobs/${it.job}`, h("span.id", {}, it.job), " ", it.name), "name"],
  ["State", jobBadge, "bare"],
  ["User", (it) => it.user],
  ["Progress", progress, "wide bare"],
  ["Tasks", (it) => [number(done(it)), h("span.soft", {}, ` of ${number(it.tasks)}`)], "number"],
  ["Command", (it) => code(it.command), "optional"],
  ["Took", elapsed, "number"],
  ["Submitted", (it) => since(it.submitted), "number soft"],
];
const STATES = [[null, "any state"], "waiting", "running", "succeeded", "failed", "canceled"];
const AGES = [[null, "any age"], ["1h", "1 hour"], ["1d", "1 day"], ["7d", "7 days"]];

export const jobTable = (all) =>
  all.length ? table(COLUMNS, all, (it) => it.job) : empty("No job is here. Make one with", "kaon submit -- echo hello");

export async function jobs(route) {
  const chosen = route.pick("search", "user", "state", "since");
  const page = await route.page("from", "jobs", { ...chosen, limit: 25 });
  const hasNoMatch = page.items.length === 0 && Object.values(chosen).some(Boolean);
  return [
    heading("Jobs"),
    filters(route, [["search", "Name or command"], ["user", "User"]], tabs(route, "state", STATES), tabs(route, "since", AGES)),
    card("Newest first", null, hasNoMatch ? empty("No job matches.") : jobTable(page.items), pager(route, "from", page.next)),
  ];
}
