//! Adds the jobs that have not ended to a list of all work. A graph is one row, which sums up its steps.

use std::collections::BTreeSet;
use std::ops::Bound;

use kaon_schema::message::{WorkInfo, WorkKind};
use kaon_schema::{AgentId, JobId, TaskState};

use super::view::{JOBS_PER_SEARCH, JobView};
use crate::jobs::job::DetachedJob;
use crate::work::{self, WorkQuery};

impl<'a> JobView<'a> {
    pub fn add_work(self, query: &mut WorkQuery) {
        if !query.wants_kind(WorkKind::Job) {
            return;
        }
        if !query.ids().is_empty() {
            // A step can be named too.
            for id in query.ids().to_vec() {
                self.add_job(id, query);
            }
            return;
        }
        let with_graph = |id| self.records.jobs.get(&id).and_then(DetachedJob::graph).unwrap_or(id);
        let on_agent =
            query.agent().map(|it| BTreeSet::from_iter(self.dispatchers.detached_on(it).map(with_graph)));
        let candidates = on_agent.as_ref().unwrap_or(&self.records.open);
        let (mut rows, mut cost) = (0, 0);
        for &id in candidates.range((Bound::Excluded(query.after()), Bound::Unbounded)) {
            let added = self.add_job(id, query);
            rows += usize::from(added.is_some());
            cost += 1 + added.map_or(0, |job| job.steps.len());
            if rows == query.limit() || cost >= JOBS_PER_SEARCH {
                return query.stop_at(id);
            }
        }
    }

    fn row(self, id: JobId, job: &DetachedJob, agent: Option<AgentId>) -> WorkInfo {
        let description = &job.description;
        let mut info = WorkInfo {
            id,
            kind: WorkKind::Job,
            user: description.owner.0.clone(),
            name: description.name.clone(),
            command: description.command.clone(),
            since_us: description.submitted_us,
            is_canceled: job.decided.job_state.is_canceled,
            ..WorkInfo::default()
        };
        // A dispatcher doesn't know of the tasks that wait for other jobs, or for their agents after a restart.
        let (mut running, mut waiting) = (0, 0u64);
        for &part in job.steps.iter().chain([&id]) {
            if let Some(dispatcher) =
                self.loaders.all.get(&part).and_then(|it| self.dispatchers.dispatcher(it.claim?))
            {
                work::add_slots(&mut info, dispatcher, agent);
            }
            let counts = self.counts(part);
            running += counts[TaskState::Running as usize];
            waiting = waiting.saturating_add(counts[TaskState::Waiting as usize]);
        }
        if agent.is_some() { info } else { WorkInfo { running, waiting, ..info } }
    }

    /// Returns the job, if the query wants it.
    fn add_job(self, id: JobId, query: &mut WorkQuery) -> Option<&'a DetachedJob> {
        let (job, _) = self.records.stored(id)?;
        if job.decided.job_state.end.is_some() || !query.wants(id, WorkKind::Job, &job.description.owner.0) {
            return None;
        }
        query.add(self.row(id, job, query.agent()).into());
        Some(job)
    }
}
