// Who has leased how much, as `kaon usage` reports it.

import { cpuTime, number } from "../format.js";
import { agentLink, card, empty, filters, heading, link, meter, note, pager, table, tabs } from "../parts.js";

const KEYS = { user: "User", agent: "Agent", day: "Day" };
const PERIODS = [["1d", "1 day"], ["7d", "7 days"], ["30d", "30 days"], ["365d", "1 year"]];

export async function usage(route) {
  const by = Object.keys(KEYS).find((it) => it === route.query.get("by")) ?? "user";
  const period = route.query.get("since") ?? "7d";
  // The master doesn't count a user's usage by agent.
  const user = by === "agent" ? null : route.query.get("user");
  const page = await route.page("from", "usage", { by, since: period, user, limit: 50 });
  const most = Math.max(...page.items.map((it) => it.cpu_seconds));
  const names = { user: (name) => link(route.with({ by: "day", user: name, from: null }), name), agent: agentLink, day: (day) => day };
  const columns = [
    [KEYS[by], (it) => names[by](it[by]), "name"],
    ["Cpu time", (it) => cpuTime(it.cpu_seconds), "number"],
    ["Share", (it) => `${number(Math.round((1000 * it.cpu_seconds) / (page.cpu_seconds || 1)) / 10)}%`, "number soft"],
    ["", (it) => meter(it.cpu_seconds, most), "rest bare"],
  ];
  const keys = Object.keys(KEYS).map((it) => [it, `by ${it}`]);
  return [
    heading("Usage", note("cpu time that was leased, in whole days of UTC")),
    filters(route, by === "agent" ? [] : [["user", "User"]], tabs(route, "by", keys, by), tabs(route, "since", PERIODS, period)),
    card(
      `By ${by}`,
      note(`${cpuTime(page.cpu_seconds)} in all`),
      page.items.length ? table(columns, page.items, (it) => it[by]) : empty("Nothing was leased in this time."),
      pager(route, "from", page.next),
    ),
  ];
}
