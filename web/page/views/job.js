// One job: its progress, stages, timeline, failures and results.

import { get } from "../api.js";
import { legend } from "../charts.js";
import { h } from "../dom.js";
import { ago, duration, elapsed, inputText, number, plural, words } from "../format.js";
import { TASK_STATES, badge, card, code, confirmed, done, empty, heading, link, note, notice, pager, progress, table } from "../parts.js";
import { stageBar, stageLegend, stageTable, timeline } from "../stages.js";

export async function job(route, id) {
  const page = (list, limit) => get(`jobs/${id}/${list}`, { from: route.query.get(list), limit });
  const job = await get(`jobs/${id}`);
  const graph = job.graph && h("span.id", {}, link(`#/jobs/${job.graph}`, `a step of job ${job.graph}`));
  const title = (...rest) => heading(job.name ?? `Job ${job.job}`, job.name && h("span.id", {}, `job ${job.job}`), badge(job.state), graph, ...rest);
  if (job.steps > 0) {
    return [title(action(route, job)), notice(job.note), standing(job, { caught_up: true }), steps(route, await page("steps", 50))];
  }
  const summary = await get(`jobs/${id}/summary`).catch((error) => (error.status === 403 ? null : Promise.reject(error)));
  if (!summary) {
    const why = `Only ${job.user} or an admin may read its results and output, or change it.`;
    return [title(), notice(job.note), standing(job, { caught_up: true }), card("Results", null, empty(why))];
  }
  const [results, running] = await Promise.all([page("results", 20), page("tasks", 10)]);
  const hasFailures = job.counts.failed + job.counts.timed_out + job.counts.lost > 0;
  const failures = hasFailures && (await page("failures", 10));
  if (!summary.caught_up) route.delay = 50;

  const index = ["Task", (it) => link(`#/jobs/${id}/tasks/${it.index}`, it.index)];
  const list = (name, { items, next }, columns) => [table([index, ...columns], items, (it) => it.index), pager(route, name, next)];
  const { trace } = summary;
  const reasons = Object.entries(summary.reasons).map(([reason, count]) => `${number(count)} ${words(reason)}`);
  return [
    title(action(route, job)),
    notice(job.note),
    standing(job, summary),
    trace.tasks > 0 && [
      card("Timeline", [note(sampling(summary.timeline)), stageLegend()], timeline(summary.timeline)),
      h(
        "div.pair.uneven",
        { key: "stages" },
        card("Stages", note(`of ${plural(trace.tasks, "task")}`), stageTable(trace.stages, ["p50", "p90", "p99", "max"])),
        card("Slowest tasks", null, slowest(trace.slowest.slice(0, 7), index)),
      ),
    ],
    failures && card("Failures", note(reasons.join(" · ")), list("failures", failures, [STATE, AGENT, ...inputOf(failures), CAUSE, last("stderr")])),
    running.items.length > 0 && card("On agents now", null, list("tasks", running, [STATE, AGENT, ["Attempt", (it) => it.attempts, "wide"]])),
    card(
      "Results",
      note("in the order that they ended"),
      results.items.length || route.query.has("results")
        ? list("results", results, [STATE, AGENT, ...inputOf(results), RUN_TIME, last("stdout")])
        : empty("No task has ended yet."),
    ),
  ];
}

const STATE = ["State", (it) => badge(it.state)];
const AGENT = ["Agent", (it) => it.agent ?? "–"];
const CAUSE = ["Cause", (it) => h("span.clip", { title: it.message }, it.message)];
const RUN_TIME = ["Ran for", (it) => duration(it.attempts ? it.run_us : null), "number"];
const inputOf = ({ items }) => (items.some((it) => it.input != null) ? [["Input", (it) => code(inputText(it.input))]] : []);
const last = (stream) => [`Last line of ${stream}`, (it) => code(it[stream].trimEnd().split("\n").at(-1)), "rest"];
const sampling = ({ stride }) => (stride > 1 ? `a row for one task in ${number(stride)}` : "a row for each task");

function standing(job, { read, caught_up }) {
  const counts = TASK_STATES.filter((state) => job.counts[state] > 0).map((it) => [it, `${number(job.counts[it])} ${words(it)}`]);
  const time = `submitted ${ago(job.submitted)} by ${job.user}${job.ended ? `, took ${elapsed(job)}` : ""}`;
  return card(
    `${number(done(job))} of ${plural(job.tasks, "task")}`,
    note(caught_up ? time : `reading its results: ${number(read)} so far`),
    h("div.large", {}, progress(job)),
    legend(counts),
    h("pre.command", {}, job.command),
  );
}

function steps(route, { items, next }) {
  const name = (id) => items.find((it) => it.job === id)?.name ?? `job ${id}`;
  const after = (it) => it.after.map(({ job, by_index }) => (by_index ? `each of ${name(job)}` : name(job))).join(", ");
  const columns = [
    ["Step", (it) => link(`#/jobs/${it.job}`, it.name)],
    STATE,
    ["Tasks", progress, "wide"],
    ["After", (it) => h("span.clip", {}, after(it))],
    ["Command", (it) => code(it.command), "rest"],
  ];
  return card("Steps", null, table(columns, items, (it) => it.job), pager(route, "steps", next));
}

function slowest(tasks, index) {
  const most = Math.max(...tasks.map((it) => it.total_us - it.stages_us.leased - it.stages_us.sent));
  const bar = (it) => stageBar({ ...it.stages_us, leased: 0, sent: 0 }, most);
  const ran = ["Ran for", (it) => duration(it.stages_us.exited), "number"];
  return table([index, AGENT, ["Once sent", bar, "wide"], ran], tasks, (it) => it.index);
}

function action(route, job) {
  const left = plural(job.tasks - job.counts.succeeded, "task");
  const [verb, path, detail] = job.ended
    ? ["Retry", "retry", `This runs the ${left} that did not succeed again.`]
    : ["Cancel", "cancel", "Its running tasks end, and no more start. You can retry it later."];
  const onclick = async () => {
    if (await confirmed(`${verb} job ${job.job}?`, detail, `${verb} job`)) route.change(`jobs/${job.job}/${path}`);
  };
  return job.state !== "succeeded" && h("button.end", { key: "action", onclick }, verb);
}
