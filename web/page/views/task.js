// One task: how it ended, where its time went, and what it wrote.

import { get } from "../api.js";
import { h } from "../dom.js";
import { duration, inputText, share, size } from "../format.js";
import { badge, card, empty, figures, heading, link, note, notice, table } from "../parts.js";
import { STAGES, stageName } from "../stages.js";

export async function task(route, job, index) {
  const task = await get(`jobs/${job}/tasks/${index}`);
  const { result } = task;
  // To find one result, the master reads through the job's. So it is asked no more often than it must be.
  const isWhole = result && !result.stdout_truncated && !result.stderr_truncated;
  const logs = isWhole ? result : await get(`jobs/${job}/tasks/${index}/logs`);
  if (result) route.delay = null;
  const ran = result?.attempts > 0 ? result : null;
  const stream = (name) =>
    card(
      name,
      logs[`${name}_truncated`] && note(`This is not all of it: see kaon logs ${job} ${index}`),
      logs[name] ? h("pre.output", { tabindex: 0 }, logs[name]) : empty("Nothing was written."),
    );
  return [
    heading(`Task ${index}`, h("span.id", {}, "of ", link(`#/jobs/${job}`, `job ${job}`)), badge(task.state)),
    notice([result?.message, logs.lacks && `output is missing: ${logs.lacks}`].filter(Boolean).join("; ")),
    figures([
      ["Agent", result?.agent ?? task.agent ?? "–"],
      ["Attempts", task.attempts],
      ["Exit", result?.signal ?? result?.exit_code ?? "–"],
      ["Run time", duration(ran?.run_us)],
      ["Cpu time", duration(ran?.cpu_us)],
      ["Peak memory", ran ? size(ran.max_rss_bytes) : "–"],
    ]),
    result?.input != null && card("Input", null, h("pre.output", { tabindex: 0 }, inputText(result.input))),
    stream("stdout"),
    stream("stderr"),
    task.times_us && card("Stages", note(`${duration(task.times_us[6] - task.times_us[0])} in all`), waterfall(task.times_us)),
  ];
}

function waterfall(times) {
  const whole = times[6] - times[0];
  const rows = Object.keys(STAGES).map((stage, at) => ({ stage, from: times[at] - times[0], took: times[at + 1] - times[at] }));
  const bar = ({ stage, from, took }) =>
    h("div.range", {}, h(`i.${stage}`, { style: { left: share(from, whole), width: share(took, whole) } }));
  const columns = [
    ["Stage", (it) => stageName(it.stage)],
    ["Time spent", (it) => STAGES[it.stage], "soft optional"],
    ["When", bar, "rest"],
    ["Took", (it) => duration(it.took), "number"],
  ];
  return table(columns, rows, (it) => it.stage);
}
