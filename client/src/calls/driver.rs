//! Drives a pool's leases and calls, for whichever thread has the turn. Nothing here waits.

use std::time::{Duration, Instant};

use kaon_calls::CallQueue;
use kaon_runtime::SPIN_TIME;
use kaon_schema::message::{AgentInfo, Credit, Obstacle, Piece, PieceTaken, Unfit};
use kaon_schema::{Chunk, Envelope, Message, Outcome, Report, Stream, limits};
use rustc_hash::{FxHashMap, FxHashSet};

use super::backlog::{CallEnd, PoolBacklog, QueuedRun};
use super::blobs::{Blob, Blobs};
use super::{CallError, PoolEvent};
use crate::direct::{DirectHolder, ReadySockets};
use crate::executor::OVERDUE;
use crate::{Client, Error, Job};

/// How much of what an executor wrote to stderr may explain why it couldn't start.
const STDERR_TAIL_BYTES: usize = 1024;
/// A chunk's value may have other items' answers ahead of one of the largest size.
const LARGEST_VALUE_BYTES: usize = limits::PAYLOAD_BYTES + 2 * limits::INLINE_BYTES;

/// What has been submitted, on its way to the driver.
#[derive(Default)]
pub(super) struct StagedWork {
    /// The envelopes of calls.
    pub calls: Vec<Vec<u8>>,
    /// The inputs that are too large for those, by their calls' indexes.
    pub large_inputs: Vec<(u64, Blob)>,
    pub runs: Vec<QueuedRun>,
    /// Calls and items.
    pub count: u64,
}

pub(super) struct PoolDriver {
    /// Before the client, so that agents see it leave before an embedded cluster is waited for.
    pub holder: DirectHolder,
    client: Client,
    blobs: Blobs,
    pub staged: StagedWork,
    backlog: PoolBacklog,
    large_inputs: FxHashMap<u64, Blob>,
    large_values: FxHashMap<u64, Vec<u8>>,
    /// Calls and chunks that were asked back from agents, and the calls that have been withdrawn.
    pub wanted_back: FxHashSet<u64>,
    pub withdrawn: FxHashSet<u64>,
    uncredited_bytes: u64,
    stderr_tail: Vec<u8>,
    pub events: Vec<PoolEvent>,
}

impl PoolDriver {
    pub fn new(mut client: Client, job: &Job, blobs: Blobs) -> Result<Self, Error> {
        let submit = client.with_files(job.to_submit_for_calls(client.is_embedded())?);
        let backlog = PoolBacklog::new(submit.policy.retries > 0, submit.policy.max_running == Some(1));
        let mut holder = DirectHolder::open(&mut client.link, submit, client.connector.clone())?;
        // Nobody else can want an embedded cluster's slots, so idle executors stay, and what calls left in them.
        holder.dispatcher.is_cut_off = client.is_embedded();
        Ok(Self {
            holder,
            client,
            blobs,
            staged: StagedWork::default(),
            backlog,
            large_inputs: FxHashMap::default(),
            large_values: FxHashMap::default(),
            wanted_back: FxHashSet::default(),
            withdrawn: FxHashSet::default(),
            uncredited_bytes: 0,
            stderr_tail: Vec::new(),
            events: Vec::new(),
        })
    }

    /// How many calls, chunks and uncut items have no answer yet.
    pub fn unfinished(&self) -> u64 {
        self.holder.dispatcher.held() + self.backlog.waiting()
    }

    /// Whether any call is at an agent, and so is answered on a socket.
    pub fn has_calls_at_agents(&self) -> bool {
        self.holder.dispatcher.depths()[1]
            > self.holder.local.queues().map(|queue| queue.unanswered() as u64).sum()
    }

    pub fn has_answers_in_rings(&self) -> bool {
        self.holder.local.queues().any(CallQueue::has_answers)
    }

    /// Behind a queue, an answer that comes a little later delays nothing, and polling would take a cpu from that queue.
    pub fn is_worth_polling(&self) -> bool {
        let is_short = |queue: &CallQueue| queue.work_left().is_some_and(|time| time < SPIN_TIME);
        self.unfinished() <= self.holder.dispatcher.slots()
            || (!self.has_calls_at_agents() && self.holder.local.queues().all(is_short))
    }

    pub fn add_staged(&mut self) {
        self.staged.count = 0;
        self.backlog.add_calls(&mut self.staged.calls);
        if !self.staged.runs.is_empty() || !self.staged.large_inputs.is_empty() {
            self.backlog.add_runs(&mut self.staged.runs);
            self.large_inputs.extend(self.staged.large_inputs.drain(..));
        }
    }

    /// Withdraws the calls that are still here, and asks for those that wait in a lease.
    pub fn cancel(&mut self, mut calls: FxHashSet<u64>) {
        self.withdraw(&mut calls);
        if !calls.is_empty() {
            self.wanted_back.extend(self.holder.dispatcher.ask_back(&calls, &mut self.holder.actions));
        }
    }

    /// Does the same for the items of the sequences that have been canceled.
    pub fn cancel_items(&mut self) {
        let chunks = self.backlog.drop_canceled(&mut self.events);
        self.cancel(chunks);
    }

    pub fn give_back_leases(&mut self) {
        self.holder.close(&mut self.client.link);
    }

    /// Sends what there is to send, and returns when it next needs a turn.
    pub fn send(&mut self, now: Instant) -> Instant {
        let due = self.step(now);
        let has_news =
            !self.holder.inbox.is_empty() || !self.holder.successes.is_empty() || !self.events.is_empty();
        if has_news { now } else { due }
    }

    /// Reads what is ready, and sends. Returns when it next needs a turn, or why the pool is over.
    pub fn turn(&mut self, ready: &ReadySockets, is_behind: bool, now: Instant) -> Result<Instant, String> {
        self.holder
            .on_ready(ready, &mut self.client.link, now)
            .map_err(|error| Error::Link(error).to_string())?;
        // A chunk's end may put items back, and makes room for the next.
        self.take_successes();
        loop {
            let due = self.step(now);
            let mut has_more_to_send = self.take_successes();
            while let Some(message) = self.holder.inbox.pop_front() {
                has_more_to_send |= matches!(message, Message::Fetch(_) | Message::Piece(_));
                self.on_message(message, now)?;
                has_more_to_send |= self.backlog.waiting() > 0;
            }
            if !is_behind && self.uncredited_bytes > 0 {
                // Only a large debt can have paused the job.
                has_more_to_send |= self.uncredited_bytes >= limits::JOB_WINDOW_BYTES;
                let bytes = std::mem::take(&mut self.uncredited_bytes);
                self.holder.send(Credit { job: self.holder.job(), bytes, horizon: None }.into(), now);
            }
            if !has_more_to_send {
                return Ok(due);
            }
        }
    }

    fn step(&mut self, now: Instant) -> Instant {
        if !self.wanted_back.is_empty() {
            let mut wanted = std::mem::take(&mut self.wanted_back);
            self.withdraw(&mut wanted);
            self.wanted_back = wanted;
        }
        let has_more = self.backlog.feed(&mut self.holder.dispatcher, now);
        let due = self.holder.step(&mut self.client.link, now);
        if has_more && self.holder.dispatcher.is_out_of_tasks() { now } else { due }
    }

    fn withdraw(&mut self, calls: &mut FxHashSet<u64>) {
        let mut withdrawn = FxHashSet::default();
        self.backlog.withdraw(calls, &mut withdrawn);
        if !calls.is_empty() {
            self.holder.dispatcher.withdraw(calls, &mut withdrawn);
        }
        for index in withdrawn {
            self.forget(index);
            if PoolBacklog::is_chunk(index) {
                self.on_end(
                    index,
                    CallEnd { answer: Err(CallError::Canceled), run_time: Duration::ZERO, blamed_item: None },
                );
            } else {
                self.withdrawn.insert(index);
            }
        }
    }

    /// Returns whether there were any.
    fn take_successes(&mut self) -> bool {
        let mut successes = std::mem::take(&mut self.holder.successes);
        let has_any = !successes.is_empty();
        for success in successes.drain(..) {
            let answer = open_value(success.bytes, self.forget(success.index));
            self.on_end(
                success.index,
                CallEnd { answer, run_time: Duration::from_nanos(success.run_ns), blamed_item: None },
            );
        }
        self.holder.successes = successes;
        has_any
    }

    #[inline]
    fn on_end(&mut self, index: u64, end: CallEnd) {
        if PoolBacklog::is_chunk(index) {
            self.backlog.on_chunk_end(index, end, &mut self.events);
        } else {
            self.events.push(PoolEvent::Answer(index, end.answer));
        }
    }

    /// Returns what has come of the call's value in pieces.
    fn forget(&mut self, index: u64) -> Option<Vec<u8>> {
        if self.wanted_back.is_empty() && self.large_inputs.is_empty() && self.large_values.is_empty() {
            return None;
        }
        self.wanted_back.remove(&index);
        self.large_inputs.remove(&index);
        self.large_values.remove(&index)
    }

    fn on_message(&mut self, message: Message, now: Instant) -> Result<(), String> {
        match message {
            Message::Results(results) => {
                for report in results.reports {
                    self.on_report(report);
                }
            }
            Message::JobOutput(output) => self.on_output(output.chunk),
            Message::Fetch(fetch) => self.holder.send(self.blobs.answer(fetch).into(), now),
            Message::Piece(piece) => {
                self.holder.send(PieceTaken { lease: piece.lease, executor: piece.executor }.into(), now);
                if self.holder.dispatcher.has_task(piece.lease, piece.index) {
                    self.on_piece(piece);
                }
            }
            Message::Partial(partial) => {
                self.backlog.on_partial(partial.index, partial.value, OVERDUE, &mut self.events)
            }
            Message::Notice(notice) => self.events.push(PoolEvent::Notice(notice.message)),
            Message::Unfit(unfit) => self.on_unfit(unfit)?,
            Message::JobEnd(end) => {
                return Err(format!("the pool has stopped: {}", self.explain(end.rest, end.message)));
            }
            _ => {}
        }
        Ok(())
    }

    fn on_report(&mut self, report: Report) {
        self.uncredited_bytes += report.window_bytes();
        let (pieces, succeeded) = (self.forget(report.index), report.succeeded());
        // Only an executor that refuses a call gives a value with a failure to start.
        let outcome = if report.value.is_empty() { report.outcome } else { Outcome::Exited };
        let answer = match outcome {
            Outcome::Exited if succeeded => open_value(report.value, pieces),
            Outcome::Exited => {
                open_value(report.value, pieces).and_then(|error| Err(CallError::Failed(error)))
            }
            Outcome::TimedOut => Err(CallError::TimedOut),
            outcome => Err(CallError::Broke(self.explain(outcome, report.message).into())),
        };
        let blamed_item = matches!(outcome, Outcome::Crashed | Outcome::TimedOut).then_some(report.item);
        self.on_end(
            report.index,
            CallEnd { answer, run_time: Duration::from_micros(report.run_us), blamed_item },
        );
    }

    fn on_piece(&mut self, Piece { index, offset, total, bytes, .. }: Piece) {
        let total = total.unwrap_or(0).min(LARGEST_VALUE_BYTES as u64) as usize;
        let value = self.large_values.entry(index).or_default();
        if offset == 0 {
            value.clear();
        }
        let fits = value.len() as u64 == offset && value.len() + bytes.len() <= total;
        if fits && value.try_reserve_exact(total - value.len()).is_ok() {
            value.extend_from_slice(&bytes);
        }
    }

    fn on_output(&mut self, chunk: Chunk) {
        self.uncredited_bytes += chunk.window_bytes();
        if chunk.stream == Stream::Stderr {
            self.stderr_tail.extend(&chunk.bytes[chunk.bytes.len().saturating_sub(STDERR_TAIL_BYTES)..]);
            self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(STDERR_TAIL_BYTES));
        }
        self.events.push(PoolEvent::Output(chunk));
    }

    fn on_unfit(&mut self, Unfit { nearest, reason, .. }: Unfit) -> Result<(), String> {
        if !self.client.is_embedded() {
            self.events.push(PoolEvent::Notice(format!("calls wait, because {}", reason.message)));
            return Ok(());
        }
        match nearest {
            Some(AgentInfo { resources, .. }) => Err(format!(
                "each executor asks for {}, and the embedded agent has {resources}; ask for less",
                self.holder.dispatcher.slot()
            )),
            None if reason.obstacle == Obstacle::Label => {
                Err("the embedded agent doesn't meet `on`; drop that, or use a cluster".into())
            }
            // Its agent is about to join.
            None => Ok(()),
        }
    }

    /// An executor that couldn't start has usually said why.
    fn explain(&self, outcome: Outcome, message: String) -> String {
        match String::from_utf8_lossy(&self.stderr_tail).trim_end().lines().last() {
            Some(line) if outcome == Outcome::SpawnFailed => format!("{message}: {line}"),
            _ => message,
        }
    }
}

/// `pieces` is what has come of the value apart from its envelope.
#[inline]
fn open_value(envelope: Vec<u8>, pieces: Option<Vec<u8>>) -> Result<Vec<u8>, CallError> {
    let value = match Envelope::open(envelope) {
        Some(Envelope::Here(bytes)) => Some(bytes),
        Some(Envelope::Apart(size)) => pieces.filter(|bytes| bytes.len() as u64 == size),
        Some(Envelope::Items(_)) | None => None,
    };
    value.ok_or_else(|| CallError::Broke("its value is malformed, or there is no memory for it".into()))
}
