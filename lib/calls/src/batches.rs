//! An executor that gets its calls on its socket. It has one batch at a time, and answers in order, so what it still owes
//! is always known. Which of those calls it has started is not.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kaon_runtime::saved::{As, Monotonic};
use kaon_schema::Report;
use kaon_schema::message::Task;
use serde::{Deserialize, Serialize};

/// An executor answered for a call that it doesn't have.
#[derive(Debug, thiserror::Error)]
#[error("it answered for a call that it was not given, or out of order")]
pub struct OutOfOrder;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct SentBatch {
    #[serde(with = "As::<Monotonic>")]
    at: Instant,
    calls: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct BatchExecutor {
    /// All but a batch's first keep their input, in case they are declined.
    pub owed: VecDeque<Task>,
    /// Whether the holder has asked for calls back since this batch was sent.
    pub is_asked_back: bool,
    /// Whether it gets no further batch.
    pub is_ending: bool,
    last_batch: Option<SentBatch>,
}

impl BatchExecutor {
    pub fn is_fresh(&self) -> bool {
        self.last_batch.is_none()
    }

    pub fn on_sent(&mut self, batch: &[Task], now: Instant) {
        self.owed.push_back(Task { input: Vec::new(), ..batch[0] });
        self.owed.extend(batch[1..].iter().cloned());
        self.last_batch = Some(SentBatch { at: now, calls: batch.len() });
        self.is_asked_back = false;
    }

    /// Returns the time of each call, if these end the batch.
    pub fn on_answers(&mut self, answers: &[Report], now: Instant) -> Result<Option<Duration>, OutOfOrder> {
        let owed = self.owed.iter().map(|call| (call.index, call.attempt)).take(answers.len());
        if !answers.iter().map(|answer| (answer.index, answer.attempt)).eq(owed) {
            return Err(OutOfOrder);
        }
        self.owed.drain(..answers.len());
        let ended = self.last_batch.filter(|_| self.owed.is_empty() && !answers.is_empty());
        Ok(ended.map(|batch| now.saturating_duration_since(batch.at) / batch.calls as u32))
    }

    /// Takes the last calls of its batch from it.
    pub fn on_declined(&mut self, indexes: &[u64]) -> Result<Vec<Task>, OutOfOrder> {
        let kept = self.owed.len().checked_sub(indexes.len()).ok_or(OutOfOrder)?;
        if !self.owed.range(kept..).map(|call| &call.index).eq(indexes) {
            return Err(OutOfOrder);
        }
        // The first call's input is gone, so only the holder can send that one again.
        self.is_asked_back |= self.last_batch.is_some_and(|batch| batch.calls == indexes.len());
        Ok(self.owed.drain(kept..).collect())
    }
}
