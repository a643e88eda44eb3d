//! Explains why a job that has ended did not succeed, and what to retry.

use std::collections::BTreeSet;

use kaon_client::detached::{Changes, Files, Jobs, Results};
use kaon_client::{Denial, Error, JobId, JobInfo, JobState, Outcome, TaskState};

use crate::failure::Failure;
use crate::output::sink::{Sink, escape_control};

/// How many results of a job or a step are searched for a failure.
const MAX_SEARCHED: usize = 100_000;
/// How many failed steps of a graph are described.
const MAX_STEPS: usize = 8;

pub fn has_failed(info: &JobInfo) -> bool {
    matches!(info.state, JobState::Failed | JobState::Canceled)
}

/// Whether every task that didn't succeed was skipped.
fn was_skipped(info: &JobInfo) -> bool {
    has_failed(info) && info.count(TaskState::Succeeded) + info.count(TaskState::Skipped) == info.tasks()
}

/// The dependencies that caused a job to be skipped.
#[derive(Default)]
struct Blockers {
    /// The failed job at the start of a chain of skipped jobs.
    failed: Option<JobInfo>,
    /// A dependency that has been deleted.
    forgotten: Option<JobId>,
}

impl Blockers {
    fn of(jobs: &mut Jobs, info: &JobInfo) -> Result<Self, Error> {
        let mut blockers = Self::direct(jobs, info)?;
        while let Some(failed) = &blockers.failed
            && let Some(earlier) = Self::direct(jobs, failed)?.failed
        {
            blockers.failed = Some(earlier);
        }
        Ok(blockers)
    }

    fn direct(jobs: &mut Jobs, info: &JobInfo) -> Result<Self, Error> {
        let mut blockers = Self::default();
        if !was_skipped(info) {
            return Ok(blockers);
        }
        let steps = if info.steps > 0 { jobs.steps(info.job)? } else { Vec::new() };
        let mut after =
            BTreeSet::from_iter(steps.iter().chain([info]).flat_map(|it| &it.after).map(|it| it.job));
        for step in &steps {
            after.remove(&step.job);
        }
        for id in after {
            match jobs.status(id) {
                Err(Error::Denied { kind: Denial::NotFound, .. }) => blockers.forgotten = Some(id),
                other => blockers.failed = blockers.failed.or(Some(other?).filter(has_failed)),
            }
        }
        Ok(blockers)
    }
}

/// What to retry, for a job that was skipped because `first` failed.
fn hint(info: &JobInfo, first: &JobInfo) -> String {
    let (JobId(graph), JobInfo { job: JobId(id), user, .. }) = (info.graph, first);
    if graph > 0 && first.graph == info.graph {
        // Other failed steps may block it too.
        format!("`kaon retry {graph}` runs every step that failed again, and then this one")
    } else if *user == info.user {
        format!("it began with job {id}; `kaon retry {id}` runs that again, and then what was skipped for it")
    } else {
        format!("it began with job {id}; have {user} retry that, and then retry this one")
    }
}

fn has_own_failure(info: &JobInfo) -> bool {
    [TaskState::Failed, TaskState::TimedOut, TaskState::Lost].into_iter().any(|state| info.count(state) > 0)
}

/// What `kaon explain` prints for a job that has failed.
pub fn explain(jobs: &mut Jobs, info: &JobInfo) -> Result<String, Failure> {
    let id = info.job.0;
    let mut lines = Vec::new();
    if !info.note.is_empty() {
        lines.push(escape_control(&info.note));
    }
    let graph = (info.steps > 0).then_some(info.job);
    let parts = match graph.filter(|_| has_own_failure(info)) {
        Some(graph) => jobs.steps(graph)?,
        None => vec![info.clone()],
    };
    let mut failed = parts.iter().filter(|part| has_own_failure(part) && part.is_open_to_caller);
    for part in failed.by_ref().take(MAX_STEPS) {
        lines.extend(first_failure(jobs, part, graph)?);
    }
    if failed.next().is_some() {
        lines.push("more steps have failed".into());
    }
    lines.push(match Blockers::of(jobs, info)?.failed {
        Some(first) => format!("  hint: {}", hint(info, &first)),
        None if has_own_failure(info) => {
            format!("  hint: `kaon results {id} --failed` lists the failures, and `kaon retry {id}` runs them again")
        }
        None => format!("  hint: `kaon retry {id}` runs what did not succeed"),
    });
    Ok(lines.join("\n") + "\n")
}

/// Describes the first failed task, with a hint if a limit ended it. `graph` is given if `part` is one of its steps.
fn first_failure(jobs: &mut Jobs, part: &JobInfo, graph: Option<JobId>) -> Result<Option<String>, Error> {
    let (of_step, name) = match graph {
        Some(JobId(graph)) => (format!(" of step {}", part.name), format!("{graph}/{}", part.name)),
        None => (String::new(), part.job.0.to_string()),
    };
    let mut results = Results::of(part.job, None).with_most_unrun(0);
    for _ in 0..MAX_SEARCHED {
        let Some(result) = results.next_without_output(jobs)? else { break };
        let Some(message) = result.message().filter(|_| result.report.attempt > 0) else { continue };
        let words = escape_control(&format!("task {}{of_step}: {message}", result.report.index));
        let flag = match result.report.outcome {
            Outcome::OutOfMemory => "--mem SIZE",
            Outcome::TimedOut => "--timeout TIME",
            _ => return Ok(Some(words)),
        };
        return Ok(Some(format!(
            "{words}\n  hint: to raise that limit, write: kaon retry {} {flag}",
            escape_control(&name)
        )));
    }
    Ok(None)
}

/// Retries a job. If it stays skipped, the changes are still stored, and apply once it runs.
pub fn retry(jobs: &mut Jobs, id: JobId, changes: &Changes, sink: &mut Sink) -> Result<JobInfo, Failure> {
    let before = jobs.status(id)?;
    let missing = if changes.files == Files::Compare { jobs.missing_files(id)? } else { None };
    let (Blockers { failed, forgotten }, info) = (Blockers::of(jobs, &before)?, jobs.retry(id, changes)?);
    if let Some(first) = failed {
        let cause = format!("job {} stays skipped, because job {} did not succeed", id.0, first.job.0);
        return Err(Failure::usage(cause).hint(hint(&info, &first)));
    }
    if let Some(sentence) = missing {
        sink.say(&escape_control(&sentence))?;
    }
    if let Some(JobId(other)) = forgotten {
        sink.say(&format!(
            "job {0} no longer waits for job {other}, which was forgotten and may have failed\n  \
             hint: `kaon cancel {0}` if it needs what that makes",
            id.0
        ))?;
    }
    Ok(info)
}
