//! Drives a pool's leases and calls, for whichever thread has the turn. Nothing here waits.

use std::time::Instant;

use kaon_schema::message::{AgentInfo, Credit, Obstacle, Piece, PieceTaken, Unfit};
use kaon_schema::{Chunk, Envelope, Message, Outcome, Report, Stream, limits};
use rustc_hash::{FxHashMap, FxHashSet};

use super::blobs::{Blob, Blobs};
use super::{CallError, PoolEvent};
use crate::direct::{DirectHolder, ReadySockets};
use crate::{Client, Error, Job};

/// How much of what an executor wrote to stderr may explain why it couldn't start.
const STDERR_TAIL_BYTES: usize = 1024;

/// A call on its way to the dispatcher: its envelope, and its input if that is too large for one.
pub(super) type StagedCall = (Vec<u8>, Option<Blob>);

pub(super) struct PoolDriver {
    /// Before the client, so that agents see it leave before an embedded cluster is waited for.
    pub holder: DirectHolder,
    client: Client,
    blobs: Blobs,
    pub staged: Vec<StagedCall>,
    next_index: u64,
    /// Calls that have no answer yet.
    pub unfinished: u64,
    large_inputs: FxHashMap<u64, Blob>,
    large_values: FxHashMap<u64, Vec<u8>>,
    /// Calls that were asked back from agents, and those that have been withdrawn.
    pub wanted_back: FxHashSet<u64>,
    pub withdrawn: FxHashSet<u64>,
    uncredited_bytes: u64,
    stderr_tail: Vec<u8>,
    pub events: Vec<PoolEvent>,
}

impl PoolDriver {
    pub fn new(mut client: Client, job: &Job, blobs: Blobs) -> Result<Self, Error> {
        let submit = client.with_files(job.to_submit_for_calls(client.is_embedded())?);
        let mut holder = DirectHolder::open(&mut client.link, submit, client.connector.clone())?;
        // Nobody else can want an embedded cluster's slots, so idle executors stay, and what calls left in them.
        holder.dispatcher.is_cut_off = client.is_embedded();
        Ok(Self {
            holder,
            client,
            blobs,
            staged: Vec::new(),
            next_index: 0,
            unfinished: 0,
            large_inputs: FxHashMap::default(),
            large_values: FxHashMap::default(),
            wanted_back: FxHashSet::default(),
            withdrawn: FxHashSet::default(),
            uncredited_bytes: 0,
            stderr_tail: Vec::new(),
            events: Vec::new(),
        })
    }

    pub fn add_staged(&mut self, now: Instant) {
        for (envelope, blob) in self.staged.drain(..) {
            if let Some(blob) = blob {
                self.large_inputs.insert(self.next_index, blob);
            }
            self.holder.dispatcher.on_call(envelope, now);
            self.next_index += 1;
            self.unfinished += 1;
        }
    }

    /// Withdraws the calls that are still here, and asks for those that wait at an agent.
    pub fn cancel(&mut self, mut calls: FxHashSet<u64>) {
        self.withdraw(&mut calls);
        self.wanted_back.extend(self.holder.dispatcher.ask_back(&calls, &mut self.holder.actions));
    }

    pub fn give_back_leases(&mut self) {
        self.holder.close(&mut self.client.link);
    }

    /// Sends what there is to send, and returns when it next needs a turn.
    pub fn send(&mut self, now: Instant) -> Instant {
        let due = self.holder.step(&mut self.client.link, now);
        if self.holder.inbox.is_empty() { due } else { now }
    }

    /// Reads what is ready, and sends. Returns when it next needs a turn, or why the pool is over.
    pub fn turn(&mut self, ready: &ReadySockets, is_behind: bool, now: Instant) -> Result<Instant, String> {
        self.holder
            .on_ready(ready, &mut self.client.link, now)
            .map_err(|error| Error::Link(error).to_string())?;
        if !self.wanted_back.is_empty() {
            let mut wanted = std::mem::take(&mut self.wanted_back);
            self.withdraw(&mut wanted);
            self.wanted_back = wanted;
        }
        loop {
            let mut has_more_to_send = false;
            let due = self.holder.step(&mut self.client.link, now);
            while let Some(message) = self.holder.inbox.pop_front() {
                has_more_to_send |= matches!(message, Message::Fetch(_) | Message::Piece(_));
                self.on_message(message, now)?;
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

    fn withdraw(&mut self, calls: &mut FxHashSet<u64>) {
        let mut withdrawn = FxHashSet::default();
        self.holder.dispatcher.withdraw(calls, &mut withdrawn);
        for index in withdrawn {
            self.forget(index);
            self.withdrawn.insert(index);
        }
    }

    /// Returns what has come of the call's value in pieces.
    fn forget(&mut self, index: u64) -> Option<Vec<u8>> {
        self.unfinished -= 1;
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
                self.on_piece(piece);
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
        let answer = match (outcome, Envelope::open(report.value)) {
            (Outcome::Exited, envelope) => {
                let value = match envelope {
                    Some(Envelope::Here(bytes)) => Some(bytes),
                    Some(Envelope::Apart(size)) => pieces.filter(|bytes| bytes.len() as u64 == size),
                    None => None,
                };
                match value {
                    Some(bytes) if succeeded => Ok(bytes),
                    Some(bytes) => Err(CallError::Failed(bytes)),
                    None => {
                        Err(CallError::Broke("its value is malformed, or there is no memory for it".into()))
                    }
                }
            }
            (Outcome::TimedOut, _) => Err(CallError::TimedOut),
            (outcome, _) => Err(CallError::Broke(self.explain(outcome, report.message).into())),
        };
        self.events.push(PoolEvent::Answer(report.index, answer));
    }

    fn on_piece(&mut self, Piece { index, offset, total, bytes, .. }: Piece) {
        let total = total.unwrap_or(0).min(limits::PAYLOAD_BYTES as u64) as usize;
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
