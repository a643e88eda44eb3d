//! Describes jobs to clients.

use kaon_schema::message::{Denied, JobInfo};
use kaon_schema::{JobId, TaskState};

use super::explain;
use crate::cluster::agent_table::AgentTable;
use crate::holders::dispatchers::Dispatchers;
use crate::jobs::job::CountsByState;
use crate::jobs::loader::TaskLoaders;
use crate::jobs::no_job;
use crate::jobs::records::JobRecords;
use crate::journal::Journal;

/// How many jobs one request looks at, whether or not it lists them.
pub(super) const JOBS_PER_SEARCH: usize = 8192;
/// Counting this many of a graph's steps takes about as long as listing one job.
pub(super) const STEPS_PER_JOB: usize = 8;

/// The state that a job's description is made from.
#[derive(Clone, Copy)]
pub(crate) struct JobView<'a> {
    pub records: &'a JobRecords,
    pub loaders: &'a TaskLoaders,
    pub dispatchers: &'a Dispatchers,
    pub journal: &'a Journal,
    pub agents: &'a AgentTable,
}

impl JobView<'_> {
    pub fn info(self, id: JobId) -> Result<JobInfo, Denied> {
        let (job, _) = self.records.stored(id).ok_or_else(|| no_job(id))?;
        let mut counts = CountsByState::default();
        for &part in job.steps.iter().chain([&id]) {
            for (sum, count) in counts.iter_mut().zip(self.counts(part)) {
                *sum = sum.saturating_add(count);
            }
        }
        let mut info = job.info(id, counts);
        if info.ended_us.is_none() {
            info.note = explain::note(self, id).unwrap_or_default();
        }
        Ok(info)
    }

    /// Counts a job's own tasks by state. A task that is queued on an agent counts as waiting.
    pub(super) fn counts(self, id: JobId) -> CountsByState {
        let mut counts = self.records.stored(id).map(|(_, stored)| stored.counts()).unwrap_or_default();
        let dispatcher =
            self.loaders.all.get(&id).and_then(|loader| self.dispatchers.dispatcher(loader.claim?));
        let queued = dispatcher.map_or(0, |it| it.queued()).min(counts[TaskState::Running as usize]);
        counts[TaskState::Running as usize] -= queued;
        counts[TaskState::Waiting as usize] += queued;
        counts
    }
}
