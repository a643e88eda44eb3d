//! An executor that shares a pair of rings with the queue, and whether it is getting on with its calls.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kaon_runtime::saved::{As, Monotonic};
use kaon_runtime::shm::{CallerEnd, CorruptRing, SharedMemory};
use kaon_schema::message::Task;
use serde::{Deserialize, Serialize};

use crate::answer::{AnswerKind, RingAnswer};

/// A task in a ring, which keeps its input in case it is taken back.
#[derive(Serialize, Deserialize)]
struct RingCall(Task);

impl AsRef<[u8]> for RingCall {
    fn as_ref(&self) -> &[u8] {
        &self.0.input
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RingHealth {
    /// It has answered nothing yet, and gets one call at a time.
    Fresh,
    Working,
    /// Its running call turned out slow, and it gets no other until that ends.
    Stalled,
    /// It wrote what can't be, and gets no more calls.
    Corrupt,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RingExecutor {
    pub number: u64,
    pub health: RingHealth,
    end: CallerEnd<RingCall>,
    /// When it last answered, or got a call while it had none.
    #[serde(with = "As::<Monotonic>")]
    pub progress_at: Instant,
    /// Whether it is being killed to cancel its call. It gets no other.
    pub is_killed: bool,
}

impl RingExecutor {
    pub fn new(number: u64, memory: SharedMemory, now: Instant) -> Self {
        Self {
            number,
            health: RingHealth::Fresh,
            end: CallerEnd::new(memory),
            progress_at: now,
            is_killed: false,
        }
    }

    pub fn owed(&self) -> usize {
        self.end.owed()
    }

    pub fn has_call(&self, index: u64) -> bool {
        self.end.owed_calls().any(|call| call.0.index == index)
    }

    pub fn is_idle(&self) -> bool {
        self.owed() == 0 && !self.is_killed && self.health != RingHealth::Corrupt
    }

    pub fn is_on(&self, cpu: Option<usize>) -> bool {
        cpu.is_some_and(|cpu| self.end.is_callee_on(cpu))
    }

    pub fn has_answers(&self) -> bool {
        self.health != RingHealth::Corrupt && self.end.has_answers()
    }

    /// Moves calls into the ring until it has `depth` of them.
    pub fn fill(&mut self, waiting: &mut VecDeque<Task>, depth: usize, now: Instant) {
        let depth = match self.health {
            _ if self.is_killed => 0,
            RingHealth::Fresh | RingHealth::Stalled => depth.min(1),
            RingHealth::Working => depth,
            RingHealth::Corrupt => 0,
        };
        if self.owed() == 0 {
            self.progress_at = now;
        }
        while self.owed() < depth
            && waiting.front().is_some_and(|call| self.end.has_room_for(call.input.len()))
            && let Some(call) = waiting.pop_front()
        {
            self.end.push(call.index, RingCall(call));
        }
    }

    /// Returns whether the executor must be woken.
    pub fn publish(&mut self) -> bool {
        self.end.publish()
    }

    /// Adds its new answers to `answers`, and returns their mean time if there are any.
    pub fn collect(
        &mut self,
        answers: &mut Vec<RingAnswer>,
        now: Instant,
    ) -> Result<Option<Duration>, CorruptRing> {
        if !self.has_answers() {
            return Ok(None);
        }
        let (before, mut total_ns) = (answers.len(), 0u64);
        self.progress_at = now;
        // It stays so if the ring can't be read.
        self.health = RingHealth::Corrupt;
        self.end.take_answers(|RingCall(Task { index, attempt, .. }), frame| {
            total_ns = total_ns.saturating_add(frame.run_ns);
            let kind = AnswerKind::from_byte(frame.kind);
            answers.push(RingAnswer { index, attempt, kind, run_ns: frame.run_ns, bytes: frame.bytes });
        })?;
        self.health = RingHealth::Working;
        Ok(total_ns.checked_div((answers.len() - before) as u64).map(Duration::from_nanos))
    }

    /// Moves the calls that have not started to the front of `waiting`.
    pub fn take_back(&mut self, waiting: &mut VecDeque<Task>) {
        put_back(self.end.take_back(), waiting);
    }

    /// Closes the rings, takes the last answers, and gives the calls that were started and have none.
    pub fn finish(
        mut self,
        waiting: &mut VecDeque<Task>,
        answers: &mut Vec<RingAnswer>,
        now: Instant,
    ) -> Vec<Task> {
        put_back(self.end.close(), waiting);
        // If the ring is corrupt, the calls that were started are blamed below.
        let _ = self.collect(answers, now);
        self.end.into_owed().map(|RingCall(call)| call).collect()
    }

    /// As [`CallerEnd::arm`].
    pub fn arm(&mut self, count: usize) -> bool {
        self.health != RingHealth::Corrupt && self.end.arm(count as u64)
    }

    pub fn disarm(&mut self) {
        self.end.disarm();
    }
}

fn put_back(calls: Vec<RingCall>, waiting: &mut VecDeque<Task>) {
    for RingCall(call) in calls.into_iter().rev() {
        waiting.push_front(call);
    }
}
