//! A summary of all of a job's results, in bounded memory. Each request adds the results that have come since the
//! last.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use kaon_client::detached::{Jobs, Results};
use kaon_client::trace::Trace;
use kaon_client::{Error, JobId, JobInfo, TaskResult, TaskState};
use serde_json::{Value, json};

use crate::result_index::{ResultIndex, Slice};
use crate::timeline::SampledTimeline;

const MAX_SUMMARIES: usize = 8;
/// The first failures are kept whole, since a few may be spread over many slices. Later ones are read again.
const KEPT_FAILURES: usize = 1000;
const KEPT_FAILURE_BYTES: usize = 2 << 20;
/// A task's page asks for its result every second.
const KEPT_LOOKUPS: usize = 8;
/// How long one request reads results, before it answers with those that it has read.
const READING_TIME: Duration = Duration::from_millis(25);

/// A job and its round of retries. A retry replaces results that were already counted, so it needs a new summary.
type SummaryKey = (JobId, u32);

/// The most recently used summaries, with the newest at the back.
#[derive(Default)]
pub struct SummaryCache(Mutex<VecDeque<(SummaryKey, Arc<Mutex<JobSummary>>)>>);

impl SummaryCache {
    /// Passes a job's summary to `view`. Summaries are shared between users, so the caller must first check that this
    /// user may read the job.
    pub fn with<T>(&self, info: &JobInfo, view: impl FnOnce(&mut JobSummary) -> T) -> T {
        let summary = self.find((info.job, info.round));
        view(&mut summary.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn find(&self, key: SummaryKey) -> Arc<Mutex<JobSummary>> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let found = kept.iter().position(|(other, _)| *other == key).and_then(|at| kept.remove(at));
        let summary =
            found.map_or_else(|| Arc::new(Mutex::new(JobSummary::new(key))), |(_, summary)| summary);
        if kept.len() == MAX_SUMMARIES {
            kept.pop_front();
        }
        kept.push_back((key, summary.clone()));
        summary
    }
}

pub struct JobSummary {
    job: JobId,
    round: u32,
    results: Results,
    read: u64,
    is_caught_up: bool,
    trace: Trace,
    timeline: SampledTimeline,
    reasons: BTreeMap<&'static str, u64>,
    index: ResultIndex,
    first_failures: Vec<TaskResult>,
    failure_bytes: usize,
    looked_up: VecDeque<TaskResult>,
}

impl JobSummary {
    fn new((job, round): SummaryKey) -> Self {
        Self {
            job,
            round,
            results: Results::of(job, None).with_most_unrun(0),
            read: 0,
            is_caught_up: false,
            trace: Trace::default(),
            timeline: SampledTimeline::default(),
            reasons: BTreeMap::new(),
            index: ResultIndex::default(),
            first_failures: Vec::new(),
            failure_bytes: 0,
            looked_up: VecDeque::new(),
        }
    }

    /// A page of the tasks that failed, timed out or were lost, and whether more may follow.
    pub fn failures(
        &mut self,
        jobs: &mut Jobs,
        start: usize,
        limit: usize,
    ) -> Result<(Vec<TaskResult>, bool), Error> {
        if self.index.failures() <= start.saturating_add(limit) {
            self.advance(jobs)?;
        }
        let mut found = Vec::from_iter(self.first_failures.iter().skip(start).take(limit).cloned());
        for slice in self.index.slices_with_failures(start + found.len()) {
            if found.len() == limit {
                break;
            }
            let mut number = slice.failures_before;
            self.visit(jobs, slice, |result| {
                if is_failure(&result) {
                    if number >= start + found.len() {
                        found.push(result);
                    }
                    number += 1;
                }
                found.len() < limit
            })?;
        }
        let has_more = start + found.len() < self.index.failures() || !self.is_caught_up;
        Ok((found, has_more))
    }

    /// The result of a task that has ended.
    pub fn result(&mut self, jobs: &mut Jobs, index: u64) -> Result<Option<TaskResult>, Error> {
        let is_wanted = |result: &TaskResult| result.report.index == index;
        if let Some(kept) = self.looked_up.iter().chain(&self.first_failures).find(|it| is_wanted(it)) {
            return Ok(Some(kept.clone()));
        }
        let mut found = None;
        for slice in self.index.slices_around(index) {
            self.visit(jobs, slice, |result| {
                found = Some(result).filter(is_wanted);
                found.is_none()
            })?;
            if found.is_some() {
                break;
            }
        }
        if found.is_none() {
            let mut unread = Results::from_cursor(self.job, self.results.cursor()).with_index(index);
            found = unread.next_without_output(jobs)?;
        }
        self.looked_up.truncate(KEPT_LOOKUPS - 1);
        if let Some(found) = &found {
            self.looked_up.push_front(found.clone());
        }
        Ok(found)
    }

    pub fn to_json(&self) -> Value {
        let (mut read, mut reasons) = (self.read, self.reasons.clone());
        for (outcome, count) in self.results.omitted() {
            read += count;
            *reasons.entry(TaskResult::reason_for(outcome)).or_default() += count;
        }
        json!({
            "job": self.job.0, "round": self.round, "read": read, "caught_up": self.is_caught_up, "reasons": reasons,
            "trace": self.trace.to_json(), "timeline": self.timeline.to_json(),
        })
    }

    /// Reads on for a moment. It stops only between two of the master's pages.
    pub fn advance(&mut self, jobs: &mut Jobs) -> Result<(), Error> {
        let started = Instant::now();
        self.is_caught_up = false;
        self.results.wait(jobs, Duration::ZERO)?;
        loop {
            let (cursor, is_first_of_page) = (self.results.cursor(), !self.results.has_queued());
            let Some(result) = self.results.next_without_output(jobs)? else {
                self.is_caught_up = true;
                return Ok(());
            };
            let bytes = result.report.window_bytes() as usize + result.input.as_ref().map_or(0, Vec::len);
            let slice = Slice::of_one(cursor, result.report.index, bytes, is_failure(&result));
            self.index.add(slice, is_first_of_page);
            self.add(result, bytes);
            if !self.results.has_queued() && !self.results.is_caught_up() && started.elapsed() >= READING_TIME
            {
                return Ok(());
            }
        }
    }

    fn add(&mut self, result: TaskResult, bytes: usize) {
        self.read += 1;
        self.trace.add(&result);
        self.timeline.add(&result);
        let Some(reason) = result.reason() else { return };
        *self.reasons.entry(reason).or_default() += 1;
        let has_room = self.first_failures.len() < KEPT_FAILURES && self.failure_bytes < KEPT_FAILURE_BYTES;
        if has_room && is_failure(&result) {
            self.failure_bytes += bytes;
            self.first_failures.push(result);
        }
    }

    /// Reads a slice's results again, until `visit` returns false.
    fn visit(
        &self,
        jobs: &mut Jobs,
        slice: &Slice,
        mut visit: impl FnMut(TaskResult) -> bool,
    ) -> Result<(), Error> {
        let mut results = Results::from_cursor(self.job, slice.start).with_most_unrun(0);
        for _ in 0..slice.results {
            if !results.next_without_output(jobs)?.is_some_and(&mut visit) {
                break;
            }
        }
        Ok(())
    }
}

fn is_failure(result: &TaskResult) -> bool {
    matches!(result.state(), TaskState::Failed | TaskState::TimedOut | TaskState::Lost)
}
