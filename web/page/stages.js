// Where tasks' time went: percentiles for each stage, and a job's timeline.

import { boxes, legend, linear, logarithmic, plot } from "./charts.js";
import { h } from "./dom.js";
import { duration, number, share } from "./format.js";
import { table } from "./parts.js";

// Each is the time since the stage before.
export const STAGES = {
  leased: "waiting for a lease",
  sent: "waiting for its turn",
  received: "on the way to its agent",
  spawned: "queued at its agent",
  exited: "starting and running",
  reported: "on the way back",
};
const NAMES = Object.keys(STAGES);

export const stageName = (stage) => [h(`i.swatch.${stage}`), stage];
export const stageLegend = () => legend(NAMES.map((stage) => [stage, stage]));

// A bar runs from the median to p99, on a logarithmic scale that all share.
export function stageTable(rows, fields) {
  const scale = logarithmic(rows.flatMap((row) => [row.p50_us, row.p99_us]));
  const spread = ({ stage, p50_us, p99_us }) => {
    const [from, to] = [p50_us, p99_us].map(scale.place);
    const style = { left: share(from, 1), width: share(to - from, 1) };
    return h("div.range", {}, p50_us != null && h(`i.${stage}`, { style }));
  };
  const columns = [
    ["Stage", (row) => stageName(row.stage)],
    ["Time spent", (row) => STAGES[row.stage] ?? "from start to end", "soft optional"],
    ["p50 to p99, log scale", spread, "wide spare"],
    ...fields.map((field) => [field, (row) => duration(row[`${field}_us`]), "number"]),
  ];
  return table(columns, rows, (row) => row.stage, "numbers");
}

export function stageBar(stages_us, whole) {
  const part = (stage) =>
    h(`i.${stage}`, { title: `${stage}: ${duration(stages_us[stage])}`, style: { width: share(stages_us[stage], whole) } });
  return h("div.meter.bare", {}, NAMES.map(part));
}

// A row for each task of the sample, in the order that they started, and below it the rate at which tasks ended.
export function timeline({ samples, slice_us, ended }) {
  const rows = samples.toSorted((a, b) => a.times_us[4] - b.times_us[4]);
  const time = linear(ended.length * slice_us, duration);
  const pitch = 1 / Math.max(rows.length, 12);
  const height = rows.length > 60 ? Math.max(pitch, 0.005) : pitch * 0.72;
  const span = (at, least = 0) => ({ times_us }, row) => {
    const [from, to] = [times_us[at], times_us[at + 1]].map(time.place);
    return [from, 1 - row * pitch - height, Math.max(to - from, least), height];
  };
  // A run is drawn last, and wide enough to see however short it is.
  const runs = rows.map(span(NAMES.indexOf("exited"), 0.003));
  const shapes = [
    NAMES.map((stage, at) => stage !== "exited" && boxes(rows.map(span(at)), stage)),
    boxes(runs, "exited"),
    boxes(runs.filter((_, row) => rows[row].state !== "succeeded"), "failed"),
  ];

  const perSecond = (count) => (count * 1e6) / slice_us;
  const rate = linear(perSecond(Math.max(...ended.map(([good, bad]) => good + bad))));
  const bar = (at, below, count) => {
    const [bottom, tall] = [below, count].map((it) => rate.place(perSecond(it)));
    return [time.place(at * slice_us), bottom, time.place(slice_us) * 0.8, tall];
  };
  const bars = [
    boxes(ended.map(([good], at) => bar(at, 0, good)), "succeeded"),
    boxes(ended.map(([good, bad], at) => bar(at, good, bad)), "failed"),
  ];
  const rates = [0, 2, 4].map((at) => `${rate.labels[at]}/s`);
  return [
    plot({ name: `Stages of ${number(rows.length)} tasks over time`, up: ["last", "first"], across: [], shapes, kind: "tall" }),
    plot({ name: "Tasks that ended each second", up: rates, across: time.labels, shapes: bars, kind: "low" }),
  ];
}
