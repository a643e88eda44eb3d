//! A summary of all of a job's results, in bounded memory. Each request adds the results that have come since the
//! last.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use kaon_client::detached::{Jobs, Results};
use kaon_client::trace::Trace;
use kaon_client::{Error, JobId, JobInfo, TaskResult, TaskState, json};
use serde_json::{Value, json};

use crate::reply::ApiError;
use crate::timeline::SampledTimeline;

/// How much of each stream comes with a result in a list.
pub const PREVIEW_BYTES: usize = 1024;
const MAX_SUMMARIES: usize = 8;
const MAX_FAILURES: usize = 1000;
/// An input can be large, so fewer failures are kept once theirs add up to this.
const FAILURE_INPUT_BYTES: usize = 1 << 20;
/// How long one request reads results, before it answers with those that it has read.
const READING_TIME: Duration = Duration::from_millis(200);

/// A job and its round of retries. A retry replaces results that were already counted, so it needs a new summary.
type SummaryKey = (JobId, u32);

/// The most recently used summaries, with the newest at the back.
#[derive(Default)]
pub struct SummaryCache(Mutex<VecDeque<(SummaryKey, Arc<Mutex<JobSummary>>)>>);

impl SummaryCache {
    /// Brings a job's summary up to date, and passes it to `view`. Summaries are shared between users, so the caller
    /// must first check that this user may read the job.
    pub fn read(
        &self,
        jobs: &mut Jobs,
        info: &JobInfo,
        view: impl FnOnce(&JobSummary) -> Result<Value, ApiError>,
    ) -> Result<Value, ApiError> {
        let summary = self.find((info.job, info.round));
        let mut summary = summary.lock().unwrap_or_else(PoisonError::into_inner);
        summary.advance(jobs)?;
        view(&summary)
    }

    fn find(&self, key: SummaryKey) -> Arc<Mutex<JobSummary>> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let found = kept.iter().position(|(other, _)| *other == key).and_then(|at| kept.remove(at));
        let summary =
            found.map_or_else(|| Arc::new(Mutex::new(JobSummary::new(key.0))), |(_, summary)| summary);
        if kept.len() == MAX_SUMMARIES {
            kept.pop_front();
        }
        kept.push_back((key, summary.clone()));
        summary
    }
}

pub struct JobSummary {
    job: JobId,
    results: Results,
    read: u64,
    is_caught_up: bool,
    trace: Trace,
    timeline: SampledTimeline,
    reasons: BTreeMap<&'static str, u64>,
    failures: Vec<Value>,
    failure_input_bytes: usize,
}

impl JobSummary {
    fn new(job: JobId) -> Self {
        Self {
            job,
            results: Results::of(job, None).with_most_unrun(0),
            read: 0,
            is_caught_up: false,
            trace: Trace::default(),
            timeline: SampledTimeline::default(),
            reasons: BTreeMap::new(),
            failures: Vec::new(),
            failure_input_bytes: 0,
        }
    }

    /// The first tasks that failed, timed out or were lost.
    pub fn failures(&self) -> &[Value] {
        &self.failures
    }

    pub fn to_json(&self) -> Value {
        let (mut read, mut reasons) = (self.read, self.reasons.clone());
        for (outcome, count) in self.results.omitted() {
            read += count;
            *reasons.entry(TaskResult::reason_for(outcome)).or_default() += count;
        }
        json!({
            "job": self.job.0, "read": read, "caught_up": self.is_caught_up, "reasons": reasons,
            "trace": self.trace.to_json(), "timeline": self.timeline.to_json(),
        })
    }

    fn advance(&mut self, jobs: &mut Jobs) -> Result<(), Error> {
        let started = Instant::now();
        self.results.wait(jobs, Duration::ZERO)?;
        self.is_caught_up = false;
        while !self.is_caught_up && (self.results.has_queued() || started.elapsed() < READING_TIME) {
            match self.results.next_without_output(jobs)? {
                Some(result) => self.add(&result),
                None => self.is_caught_up = true,
            }
        }
        Ok(())
    }

    fn add(&mut self, result: &TaskResult) {
        self.read += 1;
        self.trace.add(result);
        self.timeline.add(result);
        let Some(reason) = result.reason() else { return };
        *self.reasons.entry(reason).or_default() += 1;
        let has_room = self.failures.len() < MAX_FAILURES && self.failure_input_bytes < FAILURE_INPUT_BYTES;
        if has_room && !matches!(result.state(), TaskState::Canceled | TaskState::Skipped) {
            self.failure_input_bytes += result.input.as_ref().map_or(0, Vec::len);
            self.failures.push(json::preview(result, PREVIEW_BYTES));
        }
    }
}
