//! Why a job that has ended did not succeed, and what to retry.

use std::collections::BTreeSet;

use kaon_client::detached::{Changes, Jobs, Results};
use kaon_client::{Denial, Error, JobId, JobInfo, JobState, Outcome, TaskState};

use crate::failure::Failure;
use crate::sink::{Sink, plain};

/// How many results are searched for a failure.
const MOST_SEARCHED: usize = 100_000;

pub fn has_failed(info: &JobInfo) -> bool {
    matches!(info.state, JobState::Failed | JobState::Canceled)
}

/// Whether all that didn't succeed of it was skipped.
fn was_skipped(info: &JobInfo) -> bool {
    has_failed(info) && info.count(TaskState::Succeeded) + info.count(TaskState::Skipped) == info.tasks()
}

/// What a job was skipped for.
#[derive(Default)]
struct Blockers {
    /// The start of a chain of skipped jobs.
    failed: Option<JobInfo>,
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
        steps.iter().for_each(|step| _ = after.remove(&step.job));
        for id in after {
            match jobs.status(id) {
                Err(Error::Denied { kind: Denial::NotFound, .. }) => blockers.forgotten = Some(id),
                other => blockers.failed = blockers.failed.or(Some(other?).filter(has_failed)),
            }
        }
        Ok(blockers)
    }
}

fn cure(info: &JobInfo, JobInfo { job: JobId(first), user, .. }: &JobInfo) -> String {
    match *user == info.user {
        true => format!("`kaon retry {first}` runs that again, and then what was skipped for it"),
        false => format!("have {user} retry job {first}, and then retry this one"),
    }
}

/// The lines that `explain` has for a job that has failed.
pub fn explain(jobs: &mut Jobs, info: &JobInfo) -> Result<String, Failure> {
    let mut lines = Vec::from_iter((!info.note.is_empty()).then(|| plain(&info.note)));
    let (id, mut results) = (info.job.0, Results::of(info.job, None));
    let has_own_failure =
        [TaskState::Failed, TaskState::TimedOut, TaskState::Lost].map(|it| info.count(it)) != [0; 3];
    let mut raised = None;
    for _ in (0..MOST_SEARCHED).take_while(|_| has_own_failure && info.is_open_to_caller) {
        let Some(result) = results.next_without_output(jobs)? else { break };
        if let Some(message) = result.message().filter(|_| result.report.attempt > 0) {
            let step = result.step.as_deref().map(|step| format!(" of step {step}")).unwrap_or_default();
            lines.push(plain(&format!("task {}{step}: {message}", result.report.index)));
            let step = result.step.as_deref().map(|step| format!("/{step}")).unwrap_or_default();
            raised = match result.report.outcome {
                Outcome::OutOfMemory => Some(plain(&format!("{id}{step} --mem SIZE"))),
                Outcome::TimedOut => Some(plain(&format!("{id}{step} --timeout TIME"))),
                _ => None,
            };
            break;
        }
    }
    lines.push(match Blockers::of(jobs, info)?.failed {
        Some(first) => format!("  hint: it began with job {}; {}", first.job.0, cure(info, &first)),
        None if has_own_failure => {
            format!("  hint: `kaon results {id} --failed` lists the failures, and `kaon retry {id}` runs them again")
        }
        None => format!("  hint: `kaon retry {id}` runs what did not succeed"),
    });
    lines.extend(raised.map(|words| format!("  hint: to raise that limit, write: kaon retry {words}")));
    Ok(lines.join("\n") + "\n")
}

/// The changes are stored even if the job stays skipped, and hold once it runs.
pub fn retry(jobs: &mut Jobs, id: JobId, changes: &Changes, sink: &mut Sink) -> Result<JobInfo, Failure> {
    let before = jobs.status(id)?;
    let (Blockers { failed, forgotten }, info) = (Blockers::of(jobs, &before)?, jobs.retry(id, changes)?);
    if let Some(first) = failed {
        let cause = format!("job {} stays skipped, because job {} did not succeed", id.0, first.job.0);
        return Err(Failure::usage(cause).hint(cure(&info, &first)));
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
