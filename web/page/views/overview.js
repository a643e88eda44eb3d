// The cluster at a glance.

import { get } from "../api.js";
import { legend, line, linear, logarithmic, plot } from "../charts.js";
import { h } from "../dom.js";
import { duration, number, plural, size } from "../format.js";
import { card, empty, figures, link, note, tabs } from "../parts.js";
import { STAGES, stageTable } from "../stages.js";
import { agentList } from "./agents.js";
import { jobTable } from "./jobs.js";
import { workTable } from "./work.js";

const SPANS = [...Object.keys(STAGES), "total"];
const PERIODS = {
  60: { name: "minute", across: ["60 s ago", "45 s", "30 s", "15 s", "now"] },
  600: { name: "10 minutes", across: ["10 min ago", "8 min", "6 min", "4 min", "2 min", "now"] },
};

export async function overview(route) {
  const stage = SPANS.find((it) => it === route.query.get("stage")) ?? "exited";
  const seconds = Object.keys(PERIODS).find((it) => it === route.query.get("seconds")) ?? "60";
  const [cluster, history, agents, work, jobs] = await Promise.all([
    get("cluster"),
    get("history", { seconds, stage }),
    get("agents", { limit: 6 }),
    get("work", { limit: 5 }),
    get("jobs", { limit: 5 }),
  ]);
  const { name, across } = PERIODS[seconds];
  const series = (field) => history.points.map((it) => [1 - it.seconds_ago / seconds, it[field]]);
  const rate = (kind) => (history.points.length ? number(Math.round(history.points.at(-1)[`${kind}_per_second`])) : "–");
  const calls = history.points.at(-1)?.calls_per_second > 0 ? `${rate("calls")} calls, ` : "";
  const run = history.stages.find((it) => it.stage === "exited");
  const periods = tabs(route, "seconds", Object.entries(PERIODS).map(([value, it]) => [value, `last ${it.name}`]), seconds);
  return [
    h("h1.unseen", {}, "Overview"),
    figures([
      ["Tasks a second", rate("tasks"), `${calls}${rate("failures")} failing`],
      ["Median run time", duration(run.p50_us), `p99 ${duration(run.p99_us)}`],
      ["Tasks on agents", number(history.tasks_out), `${number(history.tasks_waiting)} waiting`],
      ["Cpus leased", `${number(cluster.leased_cpus)} of ${number(cluster.cpus)}`, `in ${plural(history.leases, "lease")}`],
      ["Agents up", number(cluster.agents_up), cluster.agents_lost ? `${cluster.agents_lost} lost` : `${size(cluster.mem_bytes)} of memory`],
      ["Master's load", history.load == null ? "–" : `${Math.round(100 * history.load)}%`, "of its busiest shard"],
    ]),
    h("div.pair", { key: "plots" }, throughput(series, across, periods), latency(series, across, stage, tabs(route, "stage", SPANS, stage))),
    h(
      "div.pair",
      { key: "cluster" },
      card("Where the time goes", note(`over the last ${name}`), stageTable(history.stages.slice(0, -1), ["p50", "p99"])),
      card("Agents", link("#/agents", "All agents"), agentList(agents.items)),
    ),
    card("Work", link("#/work", "All work"), work.items.length ? workTable(work.items) : empty("Nothing runs or waits.")),
    card("Newest jobs", link("#/jobs", "All jobs"), jobTable(jobs.items)),
  ];
}

function throughput(series, across, choices) {
  const kinds = [["accent", "tasks"], ["calls", "calls"], ["failed", "failures"]]
    .map(([color, kind]) => ({ color, kind, points: series(`${kind}_per_second`) }))
    .filter(({ kind, points }) => kind === "tasks" || points.some(([, value]) => value > 0));
  const scale = linear(Math.max(0, ...kinds.flatMap(({ points }) => points.map(([, value]) => value))));
  const shapes = kinds.map(({ color, points }) => line(points, scale, color, true));
  return card(
    "Throughput",
    legend(kinds.map(({ color, kind }) => [color, `${kind} a second`])),
    plot({ name: "Tasks that ended each second", up: scale.labels, across, shapes }),
    choices,
  );
}

function latency(series, across, stage, choices) {
  const lines = ["p99", "p90", "p50"].map((name) => [name, series(`${name}_us`)]);
  const values = lines.flatMap(([, points]) => points.map(([, value]) => value));
  const scale = logarithmic(values);
  return card(
    "Latency",
    legend(lines.map(([name]) => [name, name]).reverse()),
    plot({
      name: `Percentiles of the stage ${stage}`,
      up: scale.labels,
      across,
      shapes: lines.map(([name, points]) => line(points, scale, name)),
      empty: values.every((value) => value == null) && "No task has ended in this time",
    }),
    choices,
  );
}
