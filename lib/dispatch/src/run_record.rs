//! What an attached job's client remembers, so that a later master can go on with the job. No I/O.
//!
//! Tasks are issued in order. So the record is a place in the job's indexes, and the tasks before it that have no result.

use std::collections::VecDeque;

use kaon_schema::message::{Checkpoint, Input, Inputs, Resumption, RunRequest, Submit, TaskRecord};
use kaon_schema::{Chunk, JobId, Range, Report, Stream, limits};

use crate::ByIndex;

/// A task that is known to have been issued, and has no result.
struct OpenTask {
    record: TaskRecord,
    /// How much the attempt has sent of its stdout, its stderr and its returned files.
    received: [u64; 3],
}

impl OpenTask {
    fn new(record: TaskRecord) -> Self {
        Self { record, received: [0; 3] }
    }
}

/// The client's record of one job.
pub struct RunRecord {
    /// Without its ranges.
    submit: Submit,
    progress: Resumption,
    /// The indexes after the first `progress.issued`.
    rest: VecDeque<Range>,
    open: ByIndex<OpenTask>,
    /// Whether the present attempt has read some of the job's stdin.
    has_stdin_reader: bool,
}

/// The inputs of a streamed job, as far as they were sent.
pub struct SentInputs<'a> {
    /// How many were sent.
    pub count: u64,
    /// Whether the last was among them.
    pub has_ended: bool,
    /// Gives that of a task which has no result.
    pub input_of: &'a dyn Fn(u64) -> Input,
}

impl RunRecord {
    /// For a job that is about to be submitted to the master of this epoch.
    pub fn new(submit: &Submit, epoch: u32) -> Self {
        let mut submit = submit.clone();
        let mut rest = VecDeque::from(std::mem::take(&mut submit.ranges));
        if submit.streamed && rest.is_empty() {
            rest.push_back(Range::upto(limits::TASKS));
        }
        rest.retain(|range| range.count > 0);
        Self {
            submit,
            progress: Resumption { epoch, ..Resumption::default() },
            rest,
            open: ByIndex::default(),
            has_stdin_reader: false,
        }
    }

    /// Records the job's id.
    pub fn on_accepted(&mut self, job: JobId) {
        self.progress.job = job;
    }

    /// Records a task's result.
    #[inline]
    pub fn on_result(&mut self, report: &Report) {
        self.progress.failures += u64::from(!report.succeeded());
        if self.rest.front().is_some_and(|range| range.first == report.index) {
            self.issue_next();
        } else if self.open.remove(&report.index).is_none() {
            self.issue_up_to(report.index);
            self.open.remove(&report.index);
        }
    }

    /// Returns whether the output is new. An agent sends to a later master what it doesn't know to have arrived.
    pub fn on_output(&mut self, chunk: &Chunk) -> bool {
        let Some(task) = self.task(chunk.index) else { return true };
        // A retry's output comes only after its record, unless the job is canceled.
        if task.record.attempt != chunk.attempt {
            return true;
        }
        task.record.has_started = true;
        let part = if chunk.is_of_files { 2 } else { usize::from(chunk.stream == Stream::Stderr) };
        let end = chunk.offset + chunk.bytes.len() as u64;
        let is_new = chunk.offset >= task.received[part];
        task.received[part] = task.received[part].max(end);
        is_new
    }

    /// Records how much of its stdin the job's one task has read.
    pub fn on_stdin_read(&mut self, bytes: u64) {
        self.progress.stdin_bytes = self.progress.stdin_bytes.max(bytes);
        self.has_stdin_reader |= bytes > 0;
    }

    /// Returns the answer, if one is due.
    pub fn on_checkpoint(&mut self, checkpoint: Checkpoint) -> Option<Checkpoint> {
        for record in checkpoint.tasks {
            let Some(task) = self.task(record.index) else { continue };
            if task.record.attempt == record.attempt {
                task.record.lease = record.lease;
            } else {
                *task = OpenTask::new(record);
                self.has_stdin_reader = false;
            }
        }
        if !checkpoint.last {
            return None;
        }
        self.progress.epoch = checkpoint.epoch;
        Some(Checkpoint { job: checkpoint.job, last: true, ..Checkpoint::default() })
    }

    /// What has a later master go on with the job.
    pub fn resume(&mut self, horizon: Option<u64>) -> Submit {
        if self.has_stdin_reader {
            let first = self.rest.front().map(|range| range.first).or(self.open.keys().next().copied());
            if let Some(task) = first.and_then(|index| self.task(index)) {
                task.record.has_started = true;
            }
        }
        let resumption = Some(self.progress.clone());
        Submit { ranges: self.rest.iter().copied().collect(), horizon, resumption, ..self.submit.clone() }
    }

    /// What follows [`Self::resume`] once the job is accepted: the inputs that were not issued, and then the tasks that were.
    pub fn unfinished_tasks(&self, inputs: Option<SentInputs<'_>>) -> Vec<RunRequest> {
        let (job, mut requests) = (self.progress.job, Vec::new());
        if let Some(SentInputs { count, has_ended, input_of }) = &inputs {
            let unissued = count.saturating_sub(self.progress.issued) as usize;
            let (mut batch, mut bytes) = (Vec::new(), 0);
            for input in self.rest.iter().copied().flatten().take(unissued).map(input_of) {
                if bytes >= limits::BATCH_BYTES {
                    requests.push(Inputs { job, inputs: std::mem::take(&mut batch), last: false }.into());
                    bytes = 0;
                }
                bytes += input.bytes.len() + input.refusal.len() + limits::RESULT_BYTES as usize;
                batch.push(input);
            }
            requests.push(Inputs { job, inputs: batch, last: *has_ended }.into());
        }
        let input_of = |index| inputs.as_ref().map(|it| (it.input_of)(index).bytes).unwrap_or_default();
        let mut tasks = Vec::from_iter(
            self.open
                .values()
                .map(|task| TaskRecord { input: input_of(task.record.index), ..task.record.clone() }),
        );
        tasks.sort_unstable_by_key(|task| task.index);
        requests.extend(Checkpoint::pages(job, 0, tasks).into_iter().map(RunRequest::from));
        requests
    }

    /// Absent for a task that has its result.
    fn task(&mut self, index: u64) -> Option<&mut OpenTask> {
        if !self.open.contains_key(&index) {
            self.issue_up_to(index);
        }
        self.open.get_mut(&index)
    }

    fn issue_up_to(&mut self, index: u64) {
        if !self.rest.iter().any(|range| range.contains(index)) {
            return;
        }
        while let Some(next) = self.issue_next() {
            self.open
                .insert(next, OpenTask::new(TaskRecord { index: next, attempt: 1, ..TaskRecord::default() }));
            if next == index {
                return;
            }
        }
    }

    #[inline]
    fn issue_next(&mut self) -> Option<u64> {
        let range = self.rest.front_mut()?;
        let index = range.next();
        if range.count == 0 {
            self.rest.pop_front();
        }
        self.progress.issued += 1;
        index
    }
}
