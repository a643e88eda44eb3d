//! An executor's calls: opening their envelopes, and answering them.

use std::time::Duration;

use kaon_calls::{AnswerKind, RingAnswer};
use kaon_runtime::shm::monotonic_ns;
use kaon_schema::message::Retire;
use kaon_schema::{Envelope, limits};

use super::ExecutorError;
use super::agent_link::AgentLink;
use super::chunk::RunningChunk;
use super::rings::CallSource;
use crate::calls::too_large;

/// A call that has been claimed, and has no answer.
struct ClaimedCall {
    index: u64,
    started_ns: u64,
    /// Present if it has several items.
    chunk: Option<RunningChunk>,
}

pub(super) struct ExecutorSession {
    agent: AgentLink,
    /// Absent until the program first asks for a call.
    source: Option<CallSource>,
    call: Option<ClaimedCall>,
    /// Whether the program has a call or an item to answer.
    is_running: bool,
    envelope: Vec<u8>,
    pub is_watched: bool,
    pub is_closed: bool,
}

impl ExecutorSession {
    pub fn open() -> Result<Self, ExecutorError> {
        let agent = AgentLink::dial()?;
        Ok(Self {
            agent,
            source: None,
            call: None,
            is_running: false,
            envelope: Vec::new(),
            is_watched: false,
            is_closed: false,
        })
    }

    pub fn is_in_chunk(&self) -> bool {
        self.chunk().is_some()
    }

    pub fn has_next_item(&self) -> bool {
        self.chunk().is_some_and(RunningChunk::has_next)
    }

    pub fn has_next_call(&mut self) -> bool {
        self.has_next_item() || self.source.as_mut().is_some_and(|source| source.end.can_claim())
    }

    /// How long a call with several items has run, unless it has been found overdue already.
    pub fn chunk_age(&self) -> Option<Duration> {
        let call = self.call.as_ref().filter(|_| self.needs_watching())?;
        Some(Duration::from_nanos(monotonic_ns() - call.started_ns))
    }

    pub fn needs_watching(&self) -> bool {
        self.chunk().is_some_and(|chunk| !chunk.has_sent_partial)
    }

    pub fn next_call(&mut self, input: &mut Vec<u8>) -> Result<(), ExecutorError> {
        assert!(!self.is_running, "a call must be answered before the next is taken");
        loop {
            let error = match self.next_input(input) {
                Err(error @ (ExecutorError::NoBlob(_) | ExecutorError::Exhausted(_)))
                    if self.call.is_some() =>
                {
                    error.to_string()
                }
                Ok(false) => "the call's input is not an envelope".into(),
                Ok(true) => break,
                Err(error) => return Err(error),
            };
            self.finish(AnswerKind::Error, error.as_bytes(), "")?;
        }
        self.is_running = true;
        Ok(())
    }

    /// Returns whether the input is well formed.
    fn next_input(&mut self, input: &mut Vec<u8>) -> Result<bool, ExecutorError> {
        let source = match &mut self.source {
            Some(source) => source,
            unset => {
                let source = unset.insert(CallSource::new(self.agent.ask_for_rings()?));
                self.agent.take_notices()?;
                source
            }
        };
        if let Some(ClaimedCall { chunk: Some(chunk), .. }) = &mut self.call {
            if source.is_timed {
                source.now_ns = monotonic_ns();
            }
            source.set_running(chunk.answered);
            return Ok(chunk.next_input(input));
        }
        let index = source.next(&mut self.agent, input)?;
        let call = self.call.insert(ClaimedCall { index, started_ns: source.now_ns, chunk: None });
        match Envelope::open(std::mem::take(input)) {
            Some(Envelope::Here(bytes)) => *input = bytes,
            Some(Envelope::Apart(blob)) => *input = source.untimed(|| self.agent.fetch(blob))?,
            Some(Envelope::Items(items)) => {
                return Ok(call.chunk.insert(RunningChunk::new(items)).next_input(input));
            }
            None => return Ok(false),
        }
        Ok(true)
    }

    pub fn answer(&mut self, answer: Result<&[u8], &[u8]>) -> Result<(), ExecutorError> {
        let (Ok(value) | Err(value)) = answer;
        if value.len() > limits::PAYLOAD_BYTES {
            return self.answer(Err(too_large("the call's value", value.len()).as_bytes()));
        }
        assert!(std::mem::take(&mut self.is_running), "only a call that was taken is answered");
        if let Some(source) = &mut self.source {
            source.end.count_answered();
        }
        let Some(ClaimedCall { chunk: Some(chunk), .. }) = &mut self.call else {
            return self.finish(
                if answer.is_ok() { AnswerKind::Value } else { AnswerKind::Error },
                value,
                "",
            );
        };
        chunk.answer(value, answer.is_err());
        if chunk.is_over() {
            let answers = std::mem::take(&mut chunk.answers);
            self.finish(AnswerKind::Value, &answers, "")?;
        }
        Ok(())
    }

    /// A chunk ends ahead of an item that is refused, so that the item comes again as the first of a call. A refusal
    /// has the whole chunk sent elsewhere, which must not happen once the client has taken part of it back.
    pub fn refuse(&mut self, reason: &str, error: &[u8]) -> Result<(), ExecutorError> {
        assert!(std::mem::take(&mut self.is_running), "only a call that was taken is refused");
        match &mut self.call {
            Some(ClaimedCall { chunk: Some(chunk), .. }) if chunk.answered > 0 || chunk.has_sent_partial => {
                let answers = std::mem::take(&mut chunk.answers);
                self.finish(AnswerKind::Value, &answers, "")
            }
            _ => self.finish(AnswerKind::Refusal, error, reason),
        }
    }

    fn finish(&mut self, kind: AnswerKind, value: &[u8], reason: &str) -> Result<(), ExecutorError> {
        let (Some(call), Some(source)) = (self.call.take(), &mut self.source) else { return Ok(()) };
        if value.len() <= limits::INLINE_BYTES {
            Envelope::seal_here_into(value, &mut self.envelope);
        } else {
            source.untimed(|| self.agent.send_pieces(call.index, value))?;
            self.envelope = Envelope::seal_apart(value.len() as u64);
        }
        if kind == AnswerKind::Refusal {
            RingAnswer::append_reason(&mut self.envelope, reason);
        }
        source.answer(&mut self.agent, kind, call.started_ns, &self.envelope);
        Ok(())
    }

    pub fn retire(&mut self) {
        self.agent.send(Retire::default());
        self.agent.must_pause = true;
        if let Some(ClaimedCall { chunk: Some(chunk), .. }) = &mut self.call {
            chunk.cut_short();
        }
    }

    pub fn fetch(&mut self, blob: u64) -> Result<Vec<u8>, ExecutorError> {
        match &mut self.source {
            Some(source) if self.call.is_some() => source.untimed(|| self.agent.fetch(blob)),
            _ => self.agent.fetch(blob),
        }
    }

    /// Sends the answers that a chunk has so far, and gives up its items that have not started.
    pub fn cut_chunk_short(&mut self) {
        if let Some(ClaimedCall { index, chunk: Some(chunk), .. }) = &mut self.call {
            chunk.cut_short();
            chunk.has_sent_partial = true;
            self.agent.send_partial(*index, chunk.answers.clone());
        }
    }

    pub fn close(&mut self) {
        self.is_closed = true;
        self.agent.hang_up();
    }

    fn chunk(&self) -> Option<&RunningChunk> {
        self.call.as_ref()?.chunk.as_ref()
    }
}
