//! An executor's half of the protocol: batches of calls in, their answers out, and pieces both ways.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kaon_runtime::{Link, LinkError};
use kaon_schema::message::{Endpoint, Fetch, Piece, Ready, Reports, Retire, Returned, Task};
use kaon_schema::{ClaimId, Envelope, LeaseId, Message, Outcome, Report, limits};

use super::ExecutorError;
use crate::calls::too_large;

pub(super) struct ExecutorSession {
    link: Link,
    lease: LeaseId,
    claim: ClaimId,
    number: u64,
    /// When the last batch came.
    batch_came: Option<Instant>,
    /// The calls of this batch that have not started.
    waiting: VecDeque<Task>,
    /// The index and attempt of the one that runs.
    running: Option<(u64, u32)>,
    /// When the last call ended, or the batch came.
    since: Instant,
    answers: Vec<Report>,
    answer_bytes: u64,
    pub is_watched: bool,
    pub is_closed: bool,
}

impl ExecutorSession {
    pub fn open() -> Result<Self, ExecutorError> {
        let input = std::env::var("KAON_INPUT").unwrap_or_default();
        let parse = || {
            let [socket, uid, shard, lease, number, token] = *input.split(' ').take(6).collect::<Vec<_>>()
            else {
                return None;
            };
            let endpoint = Endpoint { socket: socket.into(), uid: uid.parse().ok()?, ..Endpoint::default() };
            Some((endpoint, shard.parse().ok()?, LeaseId(lease.parse().ok()?), number.parse().ok()?, token))
        };
        let (endpoint, shard, lease, number, token) = parse().ok_or(ExecutorError::NoAgent)?;
        Ok(Self {
            link: kaon_runtime::dial(&endpoint, shard, token).map_err(Box::new)?,
            lease,
            claim: ClaimId::default(),
            number,
            batch_came: None,
            waiting: VecDeque::new(),
            running: None,
            since: Instant::now(),
            answers: Vec::new(),
            answer_bytes: 0,
            is_watched: false,
            is_closed: false,
        })
    }

    pub fn batch_age(&self) -> Duration {
        self.batch_came.map_or(Duration::MAX, |came| came.elapsed())
    }

    pub fn has_next_call(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether the running call holds up others.
    pub fn has_company(&self) -> bool {
        self.has_next_call() || !self.answers.is_empty()
    }

    pub fn next_call(&mut self) -> Result<Vec<u8>, ExecutorError> {
        assert!(self.running.is_none(), "a call must be answered before the next is taken");
        loop {
            let Some(Task { index, attempt, input }) = self.waiting.pop_front() else {
                self.receive_batch()?;
                continue;
            };
            self.running = Some((index, attempt));
            let error = match Envelope::open(input) {
                Some(Envelope::Here(input)) => return Ok(input),
                Some(Envelope::Apart(blob)) => match self.fetch(blob) {
                    Err(error @ (ExecutorError::NoBlob(_) | ExecutorError::Exhausted(_))) => {
                        error.to_string()
                    }
                    fetched => return fetched,
                },
                None => "the call's input is not an envelope".into(),
            };
            self.answer(Err(error.as_bytes()))?;
        }
    }

    pub fn answer(&mut self, answer: Result<&[u8], &[u8]>) -> Result<(), ExecutorError> {
        let (Ok(value) | Err(value)) = answer;
        if value.len() > limits::PAYLOAD_BYTES {
            return self.answer(Err(too_large("the call's value", value.len()).as_bytes()));
        }
        self.report(value, Report { exit_code: Some(answer.is_err().into()), ..Report::default() })
    }

    pub fn refuse(&mut self, reason: &str, error: &[u8]) -> Result<(), ExecutorError> {
        self.report(
            error,
            Report { outcome: Outcome::SpawnFailed, message: reason.into(), ..Report::default() },
        )
    }

    pub fn retire(&mut self) {
        self.link.send(Retire::default());
        self.shed();
    }

    fn report(&mut self, value: &[u8], report: Report) -> Result<(), ExecutorError> {
        let (index, attempt) = self.running.take().expect("only a call that was taken is answered");
        let now = Instant::now();
        let run_us = (now - std::mem::replace(&mut self.since, now)).as_micros() as u64;
        let value = if value.len() <= limits::INLINE_BYTES {
            Envelope::seal_here(value)
        } else {
            self.send_pieces(index, value)?;
            Envelope::seal_apart(value.len() as u64)
        };
        let report = Report { index, attempt, run_us, value, ..report };
        self.answer_bytes += report.window_bytes();
        self.answers.push(report);
        if self.waiting.is_empty() || self.answer_bytes >= limits::BATCH_BYTES as u64 {
            self.send_answers();
        }
        Ok(())
    }

    pub fn fetch(&mut self, blob: u64) -> Result<Vec<u8>, ExecutorError> {
        let (lease, executor) = (self.lease, self.number);
        let (mut whole, mut asked, mut awaited) = (Vec::new(), limits::PIECE_BYTES, 1);
        let mut failure = None;
        self.link.send(Fetch { lease, executor, blob, offset: 0 });
        while awaited > 0 {
            let piece = match self.link.receive(None)? {
                Message::Piece(piece) => piece,
                other => return Err(LinkError::Unexpected(other.name()).into()),
            };
            awaited -= 1;
            let total = piece.total.map(|total| (total as usize).min(limits::PAYLOAD_BYTES));
            let room = total.ok_or(ExecutorError::NoBlob(blob)).and_then(|total| {
                let reserved = whole.try_reserve_exact(total.saturating_sub(whole.len()));
                reserved.map_err(|error| ExecutorError::Exhausted(error.into()))
            });
            failure = failure.or(room.err());
            if failure.is_some() {
                continue;
            }
            whole.extend_from_slice(&piece.bytes);
            while awaited < limits::PIECE_WINDOW && Some(asked) < total {
                self.shed();
                self.link.send(Fetch { lease, executor, blob, offset: asked as u64 });
                asked += limits::PIECE_BYTES;
                awaited += 1;
            }
        }
        failure.map_or(Ok(whole), Err)
    }

    /// Sends the answers that it has, and gives back the calls that have not started.
    pub fn shed(&mut self) {
        if !self.waiting.is_empty() {
            let indexes = self.waiting.drain(..).map(|call| call.index).collect();
            self.link.send(Returned { lease: self.lease, claim: self.claim, indexes });
        }
        self.send_answers();
    }

    pub fn close(&mut self) {
        self.shed();
        self.is_closed = true;
        self.link.hang_up();
    }

    fn receive_batch(&mut self) -> Result<(), LinkError> {
        if self.batch_came.is_none() {
            self.link.send(Ready::default());
        }
        match self.link.receive(None)? {
            Message::Tasks(batch) => (self.claim, self.waiting) = (batch.claim, batch.tasks.into()),
            other => return Err(LinkError::Unexpected(other.name())),
        }
        self.since = Instant::now();
        self.batch_came = Some(self.since);
        Ok(())
    }

    fn send_answers(&mut self) {
        if !self.answers.is_empty() {
            self.answer_bytes = 0;
            self.link.send(Reports {
                lease: self.lease,
                claim: self.claim,
                reports: std::mem::take(&mut self.answers),
                durable: false,
            });
        }
        self.link.drain(None);
    }

    fn send_pieces(&mut self, index: u64, value: &[u8]) -> Result<(), LinkError> {
        let (lease, executor, total) = (self.lease, self.number, value.len() as u64);
        let mut pieces = (0..).step_by(limits::PIECE_BYTES).zip(value.chunks(limits::PIECE_BYTES));
        let mut untaken = 0;
        loop {
            for (offset, bytes) in pieces.by_ref().take(limits::PIECE_WINDOW - untaken) {
                self.link.send(Piece {
                    lease,
                    executor,
                    index,
                    offset,
                    total: Some(total),
                    bytes: bytes.to_vec(),
                });
                untaken += 1;
            }
            if untaken == 0 {
                return Ok(());
            }
            match self.link.receive(None)? {
                Message::PieceTaken(_) => untaken -= 1,
                other => return Err(LinkError::Unexpected(other.name())),
            }
        }
    }
}
