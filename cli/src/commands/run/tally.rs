//! Counts a run's results, for its exit status, its messages about failed tasks and its summary.

use std::collections::BTreeMap;
use std::time::Duration;

use kaon_client::{Outcome, TaskResult, TaskSpec, TaskState};

use crate::failure::status;
use crate::output::sink::escape_control;

/// How many failed tasks get a line of their own.
const MAX_REMARKS: u64 = 20;
const SHOWN_INPUT_CHARS: usize = 80;
/// Timing the interpreter takes as long as one task, which these keep a small part of the run.
const MIN_TASKS_FOR_ADVICE: u32 = 20;
const MAX_TIME_FOR_ADVICE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct RunTally {
    counts: BTreeMap<TaskState, u64>,
    remarks: u64,
    /// The exit status that stands for the last result.
    last_status: u8,
    pub has_cold_start: bool,
    /// Of the tasks that have exited: how many they are, and their time in all.
    exited: u32,
    run_time: Duration,
}

impl RunTally {
    pub fn add(&mut self, result: &TaskResult) {
        self.add_many(result.state(), 1);
        let report = &result.report;
        self.has_cold_start |= result.cold_start().is_some();
        if report.outcome == Outcome::Exited && self.exited < u32::MAX {
            self.exited += 1;
            self.run_time += Duration::from_micros(report.run_us);
        }
        self.last_status = status::of_report(report);
    }

    pub fn add_many(&mut self, state: TaskState, count: u64) {
        if count > 0 {
            *self.counts.entry(state).or_default() += count;
        }
    }

    pub fn finished(&self) -> u64 {
        self.counts.values().sum()
    }

    pub fn unsuccessful(&self) -> u64 {
        self.finished() - self.counts.get(&TaskState::Succeeded).unwrap_or(&0)
    }

    /// A run with no input flags exits with its command's own status.
    pub fn status(&self, is_bare: bool) -> u8 {
        match self.unsuccessful() {
            0 => status::SUCCESS,
            _ if is_bare && self.last_status != status::SUCCESS => self.last_status,
            _ => status::TASK_FAILED,
        }
    }

    /// A line about a task that failed, unless it was canceled or skipped. A run with no input flags needs none for an
    /// exit code, which it passes on.
    pub fn remark(&mut self, result: &TaskResult, is_bare: bool) -> Option<String> {
        let report = &result.report;
        let has_failed_itself =
            report.attempt > 0 && !matches!(report.outcome, Outcome::Canceled | Outcome::Skipped);
        let message = result.message().filter(|_| has_failed_itself)?;
        if is_bare {
            return (report.outcome != Outcome::Exited).then(|| escape_control(&message));
        }
        self.remarks += 1;
        if self.remarks > MAX_REMARKS {
            return (self.remarks == MAX_REMARKS + 1)
                .then(|| "more tasks failed; --json lists every one".into());
        }
        let input = result.input_words().map(|input| {
            let text = String::from_utf8_lossy(&input);
            let cut = if text.chars().count() > SHOWN_INPUT_CHARS { "…" } else { "" };
            format!(" ({text:.SHOWN_INPUT_CHARS$}{cut})")
        });
        let agent = result.agent.as_ref().map(|agent| format!(" on {agent}"));
        let tries = (report.attempt > 1).then(|| format!(", attempt {}", report.attempt));
        let [input, agent, tries] = [input, agent, tries].map(Option::unwrap_or_default);
        Some(escape_control(&format!("task {}{input}{agent}{tries}: {message}", report.index)))
    }

    /// Says so if the tasks were many and short, and at least half of their time was Python's start-up.
    pub fn advice_on_start_up(&self, spec: &TaskSpec) -> Option<String> {
        let mean = self
            .run_time
            .checked_div(self.exited)
            .filter(|&mean| self.exited >= MIN_TASKS_FOR_ADVICE && mean < MAX_TIME_FOR_ADVICE)?;
        let start = spec.time_python_start(mean).filter(|&start| 2 * start >= mean)?;
        Some(format!(
            "about {} ms of each task's {} ms was Python's start-up\n  hint: add --warm to do that only once",
            start.as_millis(),
            mean.as_millis()
        ))
    }

    pub fn summary(&self, took: Duration) -> String {
        let counts =
            self.counts.iter().map(|(state, count)| format!("{count} {}", state.word().replace('_', " ")));
        let (tasks, seconds) = (self.finished(), took.as_secs_f64());
        let detail =
            if tasks == 0 { String::new() } else { format!(": {}", counts.collect::<Vec<_>>().join(", ")) };
        format!("{tasks} task{} in {seconds:.2} s{detail}", if tasks == 1 { "" } else { "s" })
    }
}
