//! The end that writes calls and reads answers: a client on the executor's host, or else the agent's shard.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

use super::*;

/// How often taking calls back may lose a race against the executor before it gives up.
const TAKE_BACK_TRIES: u32 = 64;

/// An answer, as it was copied out of the ring.
#[derive(Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct AnswerFrame {
    pub kind: u8,
    pub run_ns: u64,
    pub bytes: Vec<u8>,
}

/// It keeps a `T` for each call that has no answer yet.
#[derive(Serialize, Deserialize)]
pub struct CallerEnd<W, T> {
    words: W,
    calls_end: u64,
    answers_read: u64,
    answer_count: u64,
    /// Each with the position of its frame.
    owed: VecDeque<(u64, T)>,
    has_unpublished: bool,
    is_armed: bool,
}

impl<W: Words, T> CallerEnd<W, T> {
    /// For rings that have had no caller.
    pub fn new(words: W) -> Self {
        Self {
            words,
            calls_end: 0,
            answers_read: 0,
            answer_count: 0,
            owed: VecDeque::new(),
            has_unpublished: false,
            is_armed: false,
        }
    }

    /// How many calls have no answer that was taken.
    pub fn owed(&self) -> usize {
        self.owed.len()
    }

    /// Those calls, in order.
    pub fn owed_calls(&self) -> impl Iterator<Item = &T> {
        self.owed.iter().map(|(_, call)| call)
    }

    /// Whether the executor says that it has lately run on this cpu.
    pub fn is_callee_on(&self, cpu: usize) -> bool {
        self.words.load(CALLEE_CPU, Relaxed) == cpu as u64 + 1
    }

    /// Whether an input of this size can be pushed now.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        let in_use = self.owed.front().map_or(0, |(start, _)| self.calls_end - start);
        in_use + frame_words(bytes as u64) <= capacity(&self.words)
    }

    /// Writes a call, for which there must be room. The executor sees it once it is [published](Self::publish).
    pub fn push(&mut self, index: u64, call: T)
    where
        T: AsRef<[u8]>,
    {
        let (start, input) = (self.calls_end, call.as_ref());
        debug_assert!(self.has_room_for(input.len()));
        self.calls_end =
            Ring::of(&self.words, Direction::Calls).write(start, [input.len() as u64, index], input);
        self.owed.push_back((start, call));
        self.has_unpublished = true;
    }

    /// Shows the executor the new calls, and the room that taken answers have left. Returns whether it must be woken.
    pub fn publish(&mut self) -> bool {
        // An executor that owes nothing needs no room.
        if !self.has_unpublished || self.owed.is_empty() {
            return false;
        }
        self.has_unpublished = false;
        self.words.store(ANSWERS_READ, self.answers_read, Release);
        self.words.store(CALLS_END, self.calls_end, Release);
        self.words.fence();
        self.words.load(CALLEE_PARKED, Relaxed) != 0 && self.words.swap(CALLEE_PARKED, 0) != 0
    }

    /// Whether [`take_answers`](Self::take_answers) would give any.
    pub fn has_answers(&self) -> bool {
        !self.owed.is_empty() && self.words.load(ANSWERS_END, Relaxed) != self.answers_read
    }

    /// Gives each new answer, with its call.
    pub fn take_answers(&mut self, mut take: impl FnMut(T, AnswerFrame)) -> Result<(), CorruptRing> {
        if self.owed.is_empty() {
            return Ok(());
        }
        let (end, ring) = (self.words.load(ANSWERS_END, Acquire), Ring::of(&self.words, Direction::Answers));
        while end != self.answers_read {
            let [head, run_ns] = ring.head(self.answers_read);
            let (length, kind) = (head >> 8, head as u8);
            let unread = end.wrapping_sub(self.answers_read);
            if unread > capacity(&self.words)
                || frame_words(length) > unread.min(max_answer_words(&self.words))
            {
                return Err(CorruptRing);
            }
            let (_, call) = self.owed.pop_front().ok_or(CorruptRing)?;
            let mut bytes = Vec::new();
            ring.read_bytes(self.answers_read, length as usize, &mut bytes);
            self.answers_read += frame_words(length);
            self.answer_count += 1;
            self.has_unpublished = true;
            take(call, AnswerFrame { kind, run_ns, bytes });
        }
        Ok(())
    }

    /// Asks to be woken once there are `count` new answers. Returns whether there are already, so that it mustn't sleep.
    pub fn arm(&mut self, count: u64) -> bool {
        if self.owed.is_empty() {
            return false;
        }
        let wake_at = self.answer_count + count;
        self.is_armed = true;
        self.words.store(WAKE_AT, wake_at, Relaxed);
        self.words.fence();
        let is_due = self.words.load(ANSWER_COUNT, Acquire) >= wake_at;
        let unread = self.words.load(ANSWERS_END, Relaxed).wrapping_sub(self.answers_read);
        unread > 0 && (is_due || is_filling_up(&self.words, unread))
    }

    /// Spares the executor from waking a caller that is awake.
    pub fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.words.store(WAKE_AT, 0, Relaxed);
        }
    }

    /// Takes back the calls that have not started.
    pub fn take_back(&mut self) -> Vec<T> {
        // The executor must never see a claim beyond the end.
        self.words.store(CALLS_END, self.calls_end, Release);
        let mut claimed = self.words.load(CLAIMED, Relaxed);
        for _ in 0..TAKE_BACK_TRIES {
            match self.words.compare_exchange(CLAIMED, claimed, self.calls_end | (claimed & CLOSED)) {
                Ok(_) => return self.split_off_unclaimed(claimed),
                Err(newer) => claimed = newer,
            }
        }
        Vec::new()
    }

    /// As [`take_back`](Self::take_back), and no call starts from now on.
    pub fn close(&mut self) -> Vec<T> {
        let claimed = self.words.swap(CLAIMED, self.calls_end | CLOSED);
        self.split_off_unclaimed(claimed)
    }

    /// The calls that still have no answer. After a close and the last answers, that is at most the one that was running.
    pub fn into_owed(self) -> impl Iterator<Item = T> {
        self.owed.into_iter().map(|(_, call)| call)
    }

    fn split_off_unclaimed(&mut self, claimed: u64) -> Vec<T> {
        let started = self.owed.partition_point(|(start, _)| *start < claimed & !CLOSED);
        self.owed.drain(started..).map(|(_, call)| call).collect()
    }
}
