// The last minute of the master's metrics, as rates and percentiles between one reading and the next.

import { metrics } from "./api.js";

export const WINDOW_MS = 60_000;
const readings = [];

function parse(text) {
  const series = new Map();
  for (const [, name, labels = "", value] of text.matchAll(/^(\w+)(?:\{(.*)\})? (\S+)$/gm)) {
    const pairs = [...labels.matchAll(/(\w+)="([^"]*)"/g)].map((match) => match.slice(1));
    series.set(name, [...(series.get(name) ?? []), { ...Object.fromEntries(pairs), value: Number(value) }]);
  }
  return { at: performance.now(), all: (name) => series.get(name) ?? [] };
}

export async function read() {
  if (performance.now() - readings.at(-1)?.at < 500) return;
  const reading = parse(await metrics());
  // After a restart of the master its counters begin anew, and across a gap nothing is known.
  const last = readings.at(-1);
  if (last && (busy(reading) < busy(last) || reading.at - last.at > 10_000)) readings.length = 0;
  readings.push(reading);
  while (readings[1] && reading.at - readings[1].at > WINDOW_MS) readings.shift();
}

export const forget = () => readings.splice(0);

const sum = (series) => series.reduce((total, { value }) => total + value, 0);
const busy = (reading) => sum(reading.all("kaon_shard_busy_seconds_total"));
const finished = (reading, test) => sum(reading.all("kaon_tasks_finished_total").filter(({ state }) => test(state)));
const rate = (old, now, amount) => ((amount(now) - amount(old)) * 1000) / (now.at - old.at);

export const gauge = (name) => sum(readings.at(-1)?.all(name) ?? []);

// Each point is [its place in the window from 0 to 1, its value].
function points(value) {
  const place = (reading) => 1 - (readings.at(-1).at - reading.at) / WINDOW_MS;
  return readings.slice(1).map((now, at) => [place(now), value(readings[at], now)]);
}

export const throughput = (test) => points((old, now) => rate(old, now, (it) => finished(it, test)));
export const latency = (stage, part) => points((old, now) => percentile(old, now, stage, part));
export const overWindow = (stage, part) => (readings[0] ? percentile(readings[0], readings.at(-1), stage, part) : null);

// The share of the last interval that the busiest shard spent working.
export function load() {
  const [old, now] = readings.slice(-2);
  const of = (shard) => (it) => sum(it.all("kaon_shard_busy_seconds_total").filter((one) => one.shard === shard));
  return now && Math.max(0, ...now.all("kaon_shard_busy_seconds_total").map((it) => rate(old, now, of(it.shard))));
}

// In microseconds, and interpolated within a bucket as Prometheus does. There is none if no task ended.
function percentile(old, now, stage, part) {
  const [before, after] = [old, now].map((it) =>
    it.all("kaon_task_stage_seconds_bucket").filter((bucket) => bucket.stage === stage),
  );
  const counts = after.map(({ value }, at) => value - (before[at]?.value ?? 0));
  const rank = part * counts.at(-1);
  if (!(rank > 0)) return null;
  const at = counts.findIndex((count) => count >= rank);
  const [low, below] = at ? [Number(after[at - 1].le), counts[at - 1]] : [0, 0];
  const high = after[at].le === "+Inf" ? low : Number(after[at].le);
  return 1e6 * (low + ((high - low) * (rank - below)) / (counts[at] - below));
}
