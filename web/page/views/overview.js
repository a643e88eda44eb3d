// The cluster at a glance.

import { get } from "../api.js";
import { legend, line, linear, logarithmic, plot } from "../charts.js";
import { h } from "../dom.js";
import { duration, number, plural, size } from "../format.js";
import * as live from "../live.js";
import { card, figures, link, note, tabs } from "../parts.js";
import { STAGES, stageTable } from "../stages.js";
import { agentList } from "./agents.js";
import { jobTable } from "./jobs.js";

const SPANS = [...Object.keys(STAGES), "total"];
const ACROSS = ["60 s ago", "45 s", "30 s", "15 s", "now"];

export async function overview(route) {
  const [cluster, jobs, agents] = await Promise.all([get("cluster"), get("jobs", { limit: 5 }), get("agents", { limit: 6 })]);
  const [all, failed] = [() => true, (state) => ["failed", "timed_out", "lost"].includes(state)].map(live.throughput);
  const rate = (points) => (points.length ? number(Math.round(points.at(-1)[1])) : "–");
  const [p50, p99] = [0.5, 0.99].map((part) => duration(live.overWindow("exited", part)));
  const spans = SPANS.map((stage) => ({ stage, p50_us: live.overWindow(stage, 0.5), p99_us: live.overWindow(stage, 0.99) }));
  const load = live.load();
  return [
    h("h1.unseen", {}, "Overview"),
    figures([
      ["Tasks a second", rate(all), `${rate(failed)} failing`],
      ["Median run time", p50, `p99 ${p99}`],
      ["Tasks on agents", number(live.gauge("kaon_tasks_out")), `${number(live.gauge("kaon_tasks_waiting"))} waiting`],
      ["Cpus leased", `${number(cluster.leased_cpus)} of ${number(cluster.cpus)}`, `in ${plural(live.gauge("kaon_leases"), "lease")}`],
      ["Agents up", number(cluster.agents_up), cluster.agents_lost ? `${cluster.agents_lost} lost` : `${size(cluster.mem_bytes)} of memory`],
      ["Master's load", load == null ? "–" : `${Math.round(100 * load)}%`, "of its busiest shard"],
    ]),
    h("div.pair", { key: "plots" }, throughput(all, failed), latency(route)),
    h(
      "div.pair",
      { key: "cluster" },
      card("Where the time goes", note("over the last minute"), stageTable(spans.slice(0, -1), ["p50", "p99"])),
      card("Agents", link("#/agents", "All agents"), agentList(agents.items)),
    ),
    card("Newest jobs", link("#/jobs", "All jobs"), jobTable(jobs.items)),
  ];
}

function throughput(all, failed) {
  const scale = linear(Math.max(...all.map(([, value]) => value), 0));
  const shapes = [line(all, scale, "accent", true), failed.some(([, value]) => value > 0) && line(failed, scale, "failed", true)];
  return card(
    "Throughput",
    legend([["accent", "tasks a second"], ["failed", "failures"]]),
    plot({ name: "Tasks that ended each second", up: scale.labels, across: ACROSS, shapes }),
  );
}

function latency(route) {
  const stage = SPANS.find((it) => it === route.query.get("stage")) ?? "exited";
  const lines = [["p99", 0.99], ["p90", 0.9], ["p50", 0.5]].map(([name, part]) => [name, live.latency(stage, part)]);
  const values = lines.flatMap(([, points]) => points.map(([, value]) => value));
  const scale = logarithmic(values);
  return card(
    "Latency",
    legend(lines.map(([name]) => [name, name]).reverse()),
    plot({
      name: `Percentiles of the stage ${stage}`,
      up: scale.labels,
      across: ACROSS,
      shapes: lines.map(([name, points]) => line(points, scale, name)),
      empty: values.every((value) => value == null) && "No task has ended in this time",
    }),
    tabs(route, "stage", SPANS, stage),
  );
}
