//! Holds a job's tasks back until what they depend on has succeeded. Nothing of this is stored: it follows from the
//! marks and the ends of the jobs.

use std::collections::BTreeSet;
use std::ops::Range;

use kaon_schema::{JobId, TaskState};
use rangemap::RangeSet;

use super::records::Records;
use crate::store::rows::After;

/// What has happened to a job that others depend on.
pub(crate) enum Event {
    /// The tasks at these positions.
    Succeeded(Range<u64>),
    Ended,
}

/// Who depends on whom, and the events that they have yet to hear of.
#[derive(Default)]
pub(crate) struct Dependents {
    /// A job, whether the other depends on it by index, and that other.
    edges: BTreeSet<(JobId, bool, JobId)>,
    pub events: Vec<(JobId, Event)>,
}

impl Dependents {
    pub fn add(&mut self, id: JobId, after: &[After]) {
        self.edges.extend(after.iter().map(|it| (JobId(it.job), it.by_index, id)));
    }

    pub fn remove(&mut self, id: JobId, after: &[After]) {
        after.iter().for_each(|it| _ = self.edges.remove(&(JobId(it.job), it.by_index, id)));
    }

    pub fn of(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.edges.range((id, false, JobId(0))..=(id, true, JobId(u64::MAX))).map(|edge| edge.2)
    }

    pub fn by_index_of(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.edges.range((id, true, JobId(0))..=(id, true, JobId(u64::MAX))).map(|edge| edge.2)
    }
}

/// Where the tasks behind a gate stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// There are none.
    Open,
    WaitsFor(JobId),
    /// This job has ended, and did not succeed.
    BlockedBy(JobId),
}

/// An unfinished job's tasks that may not run yet.
#[derive(Default)]
pub(crate) struct Gate {
    held: RangeSet<u64>,
    /// The jobs that have yet to succeed whole, and one of them that has failed to.
    unmet: BTreeSet<JobId>,
    failed: Option<JobId>,
    by_index: Vec<JobId>,
}

impl Gate {
    pub fn new(after: &[After], held: RangeSet<u64>, records: &Records) -> Self {
        let jobs = |by_index| after.iter().filter(move |it| it.by_index == by_index).map(|it| JobId(it.job));
        let mut gate =
            Self { held, unmet: jobs(false).collect(), failed: None, by_index: jobs(true).collect() };
        jobs(false).for_each(|id| _ = gate.review(id, records));
        gate
    }

    /// Gives the positions that the event lets through.
    pub fn on_event(&mut self, id: JobId, event: &Event, records: &Records) -> Vec<Range<u64>> {
        match event {
            Event::Succeeded(range) => self.release(range.clone(), records),
            Event::Ended if self.review(id, records) => self.release(0..u64::MAX, records),
            Event::Ended => Vec::new(),
        }
    }

    /// Lets through what may run of a range.
    pub fn release(&mut self, range: Range<u64>, records: &Records) -> Vec<Range<u64>> {
        if !self.unmet.is_empty() {
            return Vec::new();
        }
        let cut = |held: &Range<u64>| held.start.max(range.start)..held.end.min(range.end);
        let mut free = Vec::from_iter(self.held.overlapping(&range).map(cut));
        for job in self.by_index.iter().filter_map(|id| records.jobs.get(id)) {
            let runs = free.into_iter().flat_map(|range| job.decided.marks.within(range));
            free = runs.filter(|(_, mark)| mark.state == TaskState::Succeeded).map(|(run, _)| run).collect();
        }
        free.iter().for_each(|range| self.held.remove(range.clone()));
        free
    }

    /// It is final only once the gate has heard every event.
    pub fn verdict(&self, records: &Records) -> Verdict {
        let first = |success| self.by_index.iter().copied().find(|&id| records.success(id) == success);
        match (self.failed, self.unmet.first()) {
            (Some(failed), _) => Verdict::BlockedBy(failed),
            (None, Some(&unmet)) => Verdict::WaitsFor(unmet),
            (None, None) if self.held.is_empty() => Verdict::Open,
            (None, None) => first(None)
                .map(Verdict::WaitsFor)
                .or_else(|| first(Some(false)).map(Verdict::BlockedBy))
                .unwrap_or(Verdict::Open),
        }
    }

    /// Returns whether the job was awaited, and has succeeded.
    fn review(&mut self, id: JobId, records: &Records) -> bool {
        match records.success(id).filter(|_| self.unmet.contains(&id)) {
            Some(true) => return self.unmet.remove(&id),
            Some(false) => self.failed = Some(id),
            None => {}
        }
        false
    }
}
