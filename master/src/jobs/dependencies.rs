//! Holds a job's tasks back until what they depend on has succeeded. Nothing here is stored: it follows from the tasks'
//! states and the jobs' ends.
//!
//! A result unblocks tasks as soon as it is decided, since they leave the master only after the same commit. With the lease
//! that lingers from the previous step, one link of a chain costs one commit and one round trip.

use std::collections::BTreeSet;
use std::ops::Range;

use kaon_schema::{JobId, TaskState};
use rangemap::RangeSet;

use super::records::JobRecords;
use crate::store::rows::{JobDescription, StoredDependency};

/// What has happened to a job that others depend on.
pub(crate) enum DependencyEvent {
    /// The tasks at these positions.
    Succeeded(Range<u64>),
    Ended,
}

/// Who depends on whom, and the events that they have yet to hear of.
#[derive(Default)]
pub(crate) struct Dependents {
    /// A job, whether the other depends on it by index, and that other.
    edges: BTreeSet<(JobId, bool, JobId)>,
    pub events: Vec<(JobId, DependencyEvent)>,
}

impl Dependents {
    pub fn add(&mut self, id: JobId, after: &[StoredDependency]) {
        self.edges.extend(after.iter().map(|it| (JobId(it.job), it.by_index, id)));
    }

    pub fn remove(&mut self, id: JobId, after: &[StoredDependency]) {
        for dependency in after {
            self.edges.remove(&(JobId(dependency.job), dependency.by_index, id));
        }
    }

    pub fn of(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.edges.range((id, false, JobId(0))..=(id, true, JobId(u64::MAX))).map(|edge| edge.2)
    }

    pub fn by_index_of(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.edges.range((id, true, JobId(0))..=(id, true, JobId(u64::MAX))).map(|edge| edge.2)
    }
}

/// What a job's blocked tasks wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blocker {
    /// No task is blocked.
    Open,
    WaitsFor(JobId),
    /// This job has ended, and did not succeed.
    BlockedBy(JobId),
}

/// An unfinished job's tasks that may not run yet.
#[derive(Default)]
pub(crate) struct BlockedTasks {
    held: RangeSet<u64>,
    /// The jobs that must succeed as a whole, and have not yet.
    unmet: BTreeSet<JobId>,
    /// Those of them that only have to end.
    any_end: BTreeSet<JobId>,
    /// One of the others that has ended without success.
    failed: Option<JobId>,
    /// The jobs whose task of the same index each task waits for.
    by_index: Vec<JobId>,
}

impl BlockedTasks {
    pub fn new(job: &JobDescription, held: RangeSet<u64>, records: &JobRecords) -> Self {
        let (after, any_end) = (&job.after, job.after_any.iter().copied().map(JobId).collect());
        let jobs = |by_index| after.iter().filter(move |it| it.by_index == by_index).map(|it| JobId(it.job));
        let mut blocked = Self {
            held,
            unmet: jobs(false).collect(),
            any_end,
            failed: None,
            by_index: jobs(true).collect(),
        };
        for id in jobs(false) {
            blocked.review(id, records);
        }
        blocked
    }

    /// Returns the positions that the event unblocks.
    pub fn on_event(&mut self, id: JobId, event: &DependencyEvent, records: &JobRecords) -> Vec<Range<u64>> {
        match event {
            DependencyEvent::Succeeded(range) => self.release(range.clone(), records),
            DependencyEvent::Ended if self.review(id, records) => self.release(0..u64::MAX, records),
            DependencyEvent::Ended => Vec::new(),
        }
    }

    /// Unblocks and returns the tasks in a range that may run now.
    pub fn release(&mut self, range: Range<u64>, records: &JobRecords) -> Vec<Range<u64>> {
        if !self.unmet.is_empty() {
            return Vec::new();
        }
        let cut = |held: &Range<u64>| held.start.max(range.start)..held.end.min(range.end);
        let mut free = Vec::from_iter(self.held.overlapping(&range).map(cut));
        for job in self.by_index.iter().filter_map(|id| records.jobs.get(id)) {
            let runs = free.into_iter().flat_map(|range| job.decided.task_states.within(range));
            free =
                runs.filter(|(_, entry)| entry.state == TaskState::Succeeded).map(|(run, _)| run).collect();
        }
        for range in &free {
            self.held.remove(range.clone());
        }
        free
    }

    /// Returns whether it held the task at this position.
    pub fn remove(&mut self, position: u64) -> bool {
        let was_held = self.held.contains(&position);
        self.held.remove(position..position + 1);
        was_held
    }

    /// The answer is final only once every event has been passed in.
    pub fn blocker(&self, records: &JobRecords) -> Blocker {
        let first = |success| self.by_index.iter().copied().find(|&id| records.success(id) == success);
        match (self.failed, self.unmet.first()) {
            (Some(failed), _) => Blocker::BlockedBy(failed),
            (None, Some(&unmet)) => Blocker::WaitsFor(unmet),
            (None, None) if self.held.is_empty() => Blocker::Open,
            (None, None) => first(None)
                .map(Blocker::WaitsFor)
                .or_else(|| first(Some(false)).map(Blocker::BlockedBy))
                .unwrap_or(Blocker::Open),
        }
    }

    /// Takes note of a job's end. Returns whether this waited for the job, and no longer does.
    fn review(&mut self, id: JobId, records: &JobRecords) -> bool {
        match records.success(id).filter(|_| self.unmet.contains(&id)) {
            Some(true) => return self.unmet.remove(&id),
            Some(false) if self.any_end.contains(&id) => return self.unmet.remove(&id),
            Some(false) => self.failed = Some(id),
            None => {}
        }
        false
    }
}
