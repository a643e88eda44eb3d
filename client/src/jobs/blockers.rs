//! Why a job was skipped, and what to retry so that it runs.

use std::collections::BTreeSet;

use super::Jobs;
use crate::{Denial, Error, JobId, JobInfo, JobState, TaskState};

/// The dependencies that caused a job to be skipped. Any other job has none.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Blockers {
    /// The failed job at the start of a chain of skipped jobs.
    pub failed: Option<JobInfo>,
    /// A dependency that has been deleted.
    pub forgotten: Option<JobId>,
}

impl Blockers {
    /// Follows the job's dependencies back to the first that failed.
    pub fn of(jobs: &mut Jobs, info: &JobInfo) -> Result<Self, Error> {
        let mut blockers = Self::direct(jobs, info)?;
        while let Some(failed) = &blockers.failed
            && let Some(earlier) = Self::direct(jobs, failed)?.failed
        {
            blockers.failed = Some(earlier);
        }
        Ok(blockers)
    }

    /// If a retry of the job leaves it skipped: a sentence that says so, and a hint on what to retry instead.
    pub fn why_still_skipped(&self, info: &JobInfo) -> Option<(String, String)> {
        let JobInfo { job: JobId(id), user, graph, .. } = self.failed.as_ref()?;
        let hint = if graph.0 > 0 && *graph == info.graph {
            // Other failed steps may block it too.
            format!("`kaon retry {}` runs every step that failed again, and then this one", graph.0)
        } else if *user == info.user {
            format!(
                "it began with job {id}; `kaon retry {id}` runs that again, and then what was skipped for it"
            )
        } else {
            format!("it began with job {id}; have {user} retry that, and then retry this one")
        };
        Some((format!("job {} stays skipped, because job {id} did not succeed", info.job.0), hint))
    }

    /// If a retry of the job runs it without a dependency that was deleted: a sentence that says so, and a hint.
    pub fn warning_of_forgotten(&self, info: &JobInfo) -> Option<(String, String)> {
        let (JobId(id), JobId(other)) = (info.job, self.forgotten?);
        Some((
            format!("job {id} no longer waits for job {other}, which was forgotten and may have failed"),
            format!("`kaon cancel {id}` if it needs what that makes"),
        ))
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

/// Whether a job has ended, and did not succeed.
pub fn has_failed(info: &JobInfo) -> bool {
    matches!(info.state, JobState::Failed | JobState::Canceled)
}

/// Whether every task that didn't succeed was skipped.
fn was_skipped(info: &JobInfo) -> bool {
    has_failed(info) && info.count(TaskState::Succeeded) + info.count(TaskState::Skipped) == info.tasks()
}
