// One task: how it ended, where its time went, and what it wrote.

import { action } from "../actions.js";
import { get, getLately } from "../api.js";
import { h } from "../dom.js";
import { duration, inputText, share, size } from "../format.js";
import { getLogs, logCards } from "../logs.js";
import { agentLink, badge, card, figures, heading, link, note, notice, table } from "../parts.js";
import { STAGES, stageName } from "../stages.js";

export async function task(route, job, index) {
  const path = `jobs/${job}/tasks/${index}`;
  const [task, logs] = await Promise.all([get(path), getLogs(route, `${path}/logs`)]);
  const { result } = task;
  const now = task.state === "running" ? getLately(path, { usage: true }) : null;
  const ran = result?.attempts > 0 ? result : null;
  const detail = "It ends, and the job's other tasks go on. A retry of the job runs it again.";
  const cancel = !result && action({ verb: "Cancel", noun: "task", id: index, path: `${path}/cancel`, detail });
  return [
    heading(`Task ${index}`, h("span.id", {}, "of ", link(`#/jobs/${job}`, `job ${job}`)), badge(task.state), cancel),
    notice(result?.message),
    figures([
      ["Agent", agentLink(result?.agent ?? task.agent)],
      ["Attempts", task.attempts],
      ["Exit", result?.signal ?? result?.exit_code ?? "–"],
      ["Run time", duration(ran?.run_us ?? now?.run_us)],
      ["Cpu time", duration(ran?.cpu_us ?? now?.cpu_us)],
      ran ? ["Peak memory", size(ran.max_rss_bytes)] : ["Memory", size(now?.rss_bytes)],
    ]),
    result?.input != null && card("Input", null, h("pre.output", { tabindex: 0 }, inputText(result.input))),
    logCards(route, logs, task.attempts, `kaon logs ${job} ${index}`),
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
  return table(columns, rows, (it) => it.stage, "numbers");
}
