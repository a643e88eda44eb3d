// One job: its progress, stages, timeline, failures and results.

import { action } from "../actions.js";
import { get, getIfAny, getLately } from "../api.js";
import { legend } from "../charts.js";
import { h } from "../dom.js";
import { ago, duration, elapsed, inputText, number, plural, size, words } from "../format.js";
import { STATE, TASK_STATES, agentLink, card, code, done, empty, heading, jobBadge, link } from "../parts.js";
import { note, notice, pager, progress, prose, reasonList, table } from "../parts.js";
import { stageBar, stageLegend, stageTable, timeline } from "../stages.js";
import { lastLine } from "../terminal.js";

export async function job(route, id) {
  const page = (list, limit) => route.page(list, `jobs/${id}/${list}`, { limit });
  const [job, explanation] = await Promise.all([get(`jobs/${id}`), get(`jobs/${id}/explain`)]);
  const graph = job.graph && h("span.id", {}, link(`#/jobs/${job.graph}`, `a step of job ${job.graph}`));
  const top = (summary) => [
    heading(job.name ?? `Job ${job.job}`, job.name && h("span.id", {}, `job ${job.job}`), jobBadge(job), graph, explanation.is_open_to_caller && change(job)),
    explained(job, explanation),
    standing(job, summary ?? { caught_up: true }),
  ];
  if (job.steps > 0) return [top(), steps(route, await page("steps", 50))];
  const summary = await getIfAny(`jobs/${id}/summary`);
  if (!summary) return [top(), card("Results", null, empty(`Only ${job.user} or an admin may read its results and output, or change it.`))];

  // A retry replaces results, so a place among those of an earlier round means nothing.
  if (Number(route.query.get("round")) !== summary.round) {
    for (const list of ["results", "failures", "tasks"]) route.query.delete(list);
    route.query.set("round", summary.round);
  }
  const failed = job.counts.failed + job.counts.timed_out + job.counts.lost;
  const [results, running, failures] = await Promise.all([page("results", 20), page("tasks", 10), failed > 0 && page("failures", 10)]);
  if (!summary.caught_up) route.delay = 50;

  const index = ["Task", (it) => link(`#/jobs/${id}/tasks/${it.index}`, it.index), "name"];
  const list = (name, { items, next }, columns) => [table([index, ...columns], items, (it) => it.index), pager(route, name, next)];
  const { trace } = summary;
  const reasons = Object.entries(summary.reasons).map(([reason, count]) => `${number(count)} ${words(reason)}`);
  const before = Number(route.query.get("failures"));
  const place = failures && failures.items.length < failed && `${number(before + 1)} to ${number(before + failures.items.length)} of ${number(failed)}`;
  return [
    top(summary),
    failures && card("Failures", [note(reasons.join(" · ")), place && note(place)], list("failures", failures, [STATE, AGENT, ...inputOf(failures), CAUSE, last("stderr")])),
    trace.tasks > 0 && [
      card("Timeline", [note(sampling(summary.timeline)), stageLegend()], timeline(summary.timeline)),
      h(
        "div.pair.uneven",
        { key: "stages" },
        card("Stages", note(`of ${plural(trace.tasks, "task")}`), stageTable(trace.stages, ["p50", "p90", "p99", "max"])),
        card("Slowest tasks", null, slowest(trace.slowest.slice(0, 7), index)),
      ),
    ],
    running.items.length > 0 && card("On agents now", null, list("tasks", measured(route, id, running), [STATE, AGENT, ...RUNNING])),
    card(
      "Results",
      note("in the order that they ended"),
      results.items.length
        ? list("results", results, [STATE, AGENT, ...inputOf(results), RUN_TIME, last("stdout")])
        : empty("No task has ended yet."),
    ),
  ];
}

const AGENT = ["Agent", (it) => agentLink(it.agent)];
const CAUSE = ["Cause", (it) => h("span.clip", { title: it.message }, it.message)];
const RUN_TIME = ["Ran for", (it) => duration(it.attempts ? it.run_us : null), "number"];
const RUNNING = [
  ["Attempt", (it) => it.attempts, "wide"],
  ["Running for", (it) => duration(it.run_us), "number"],
  ["Cpu time", (it) => duration(it.cpu_us), "number"],
  ["Memory", (it) => size(it.rss_bytes), "number"],
];
const inputOf = ({ items }) => (items.some((it) => it.input != null) ? [["Input", (it) => code(inputText(it.input))]] : []);
const last = (stream) => [`Last line of ${stream}`, (it) => code(lastLine(it[stream])), "rest bare"];
const sampling = ({ stride }) => (stride > 1 ? `a row for one task in ${number(stride)}` : "a row for each task");

// What tasks use comes from their agents, and one that hangs must not hold up the page.
function measured(route, id, { items, next }) {
  const known = getLately(`jobs/${id}/tasks`, { from: route.query.get("tasks"), limit: 10, usage: true })?.items ?? [];
  const withUsage = (task) => known.find((it) => it.index === task.index && it.attempts === task.attempts) ?? task;
  return { items: items.map(withUsage), next };
}

function explained(job, { reasons, skipped_for, hint }) {
  if (skipped_for == null) return reasonList(reasons) || notice(job.note);
  const cause = h("p", {}, link(`#/jobs/${skipped_for}`, `Job ${skipped_for}`), " did not succeed.");
  return card("Why it was skipped", null, cause, h("p.soft", {}, prose(hint)));
}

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
    ["Step", (it) => link(`#/jobs/${it.job}`, it.name), "name"],
    ["State", jobBadge, "bare"],
    ["Tasks", progress, "wide bare"],
    ["After", (it) => h("span.clip", {}, after(it))],
    ["Command", (it) => code(it.command), "rest bare"],
  ];
  return card("Steps", null, table(columns, items, (it) => it.job), pager(route, "steps", next));
}

function slowest(tasks, index) {
  const most = Math.max(...tasks.map((it) => it.total_us - it.stages_us.leased - it.stages_us.sent));
  const bar = (it) => stageBar({ ...it.stages_us, leased: 0, sent: 0 }, most);
  const ran = ["Ran for", (it) => duration(it.stages_us.exited), "number"];
  return table([index, AGENT, ["Once sent", bar, "wide spare"], ran], tasks, (it) => it.index, "numbers");
}

function change(job) {
  const left = plural(job.tasks - job.counts.succeeded, "task");
  const [verb, path, detail] = job.ended
    ? ["Retry", "retry", `This runs the ${left} that did not succeed again.`]
    : ["Cancel", "cancel", "Its running tasks end, and no more start. You can retry it later."];
  return job.state !== "succeeded" && action({ verb, noun: "job", id: job.job, path: `jobs/${job.job}/${path}`, detail });
}
