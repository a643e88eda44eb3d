//! The executor's end, which claims calls and writes answers.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::*;

/// It has one call at a time.
pub struct CalleeEnd<W> {
    words: W,
    /// These two are as it last saw them. Reading them again would take a cache line from the caller.
    calls_end: u64,
    answers_read: u64,
    answers_end: u64,
    answer_count: u64,
    items_answered: u64,
}

impl<W: Words> CalleeEnd<W> {
    /// For rings that have had no executor.
    pub fn new(words: W) -> Self {
        Self { words, calls_end: 0, answers_read: 0, answers_end: 0, answer_count: 0, items_answered: 0 }
    }

    /// Whether a call waits, and there is room for its answer. So an executor never has to wait with an answer in hand.
    pub fn can_claim(&mut self) -> bool {
        self.next_position().is_some()
    }

    /// Starts the next call if it [can](Self::can_claim). Returns its index, and puts its input in `input`.
    pub fn claim(&mut self, input: &mut Vec<u8>) -> Result<Option<u64>, CorruptRing> {
        while let Some(position) = self.next_position() {
            let ring = Ring::of(&self.words, Direction::Calls);
            let [length, index] = ring.head(position);
            let is_valid = frame_words(length) <= (self.calls_end - position).min(capacity(&self.words));
            let mut next = position;
            if is_valid {
                ring.read_bytes(position, length as usize, input);
                next += frame_words(length);
            }
            // If the caller has taken the call back, it may have written another over it. Then this fails.
            if self.words.compare_exchange(CLAIMED, position, next).is_ok() {
                return if is_valid { Ok(Some(index)) } else { Err(CorruptRing) };
            }
        }
        Ok(None)
    }

    /// Tells the agent which of the call's items runs, and since when.
    pub fn set_running(&mut self, item: u32, since_ns: u64) {
        self.words.store(RUNNING_SINCE_NS, since_ns, Relaxed);
        self.words.store(RUNNING_ITEM, item.into(), Release);
    }

    /// Tells the caller which cpu this runs on.
    pub fn set_cpu(&mut self, cpu: usize) {
        self.words.store(CALLEE_CPU, cpu as u64 + 1, Relaxed);
    }

    /// Counts a call or an item as answered, for the agent's metrics.
    pub fn count_answered(&mut self) {
        self.items_answered += 1;
        self.words.store(ITEMS_ANSWERED, self.items_answered, Relaxed);
    }

    /// Answers the call that was claimed, with at most a quarter of a ring. Returns whether the caller must be woken.
    pub fn answer(&mut self, kind: u8, run_ns: u64, bytes: &[u8]) -> bool {
        assert!(
            frame_words(bytes.len() as u64) <= max_answer_words(&self.words),
            "a large value goes in pieces"
        );
        let head = [(bytes.len() as u64) << 8 | u64::from(kind), run_ns];
        self.answers_end = Ring::of(&self.words, Direction::Answers).write(self.answers_end, head, bytes);
        self.answer_count += 1;
        self.words.store(RUNNING_SINCE_NS, 0, Relaxed);
        self.words.store(ANSWERS_END, self.answers_end, Release);
        self.words.store(ANSWER_COUNT, self.answer_count, Release);
        self.words.fence();
        let wake_at = self.words.load(WAKE_AT, Relaxed);
        if wake_at == 0 {
            return false;
        }
        let mut is_due = self.answer_count >= wake_at;
        if !is_due && is_filling_up(&self.words, self.unread_words()) {
            self.answers_read = self.words.load(ANSWERS_READ, Acquire);
            is_due = is_filling_up(&self.words, self.unread_words());
        }
        is_due && self.words.swap(WAKE_AT, 0) != 0
    }

    /// Asks to be woken. Returns whether it may sleep, which it mustn't if a call has just come.
    pub fn park(&mut self) -> bool {
        self.words.store(CALLEE_PARKED, 1, Relaxed);
        self.words.fence();
        !self.can_claim()
    }

    /// Spares the caller from waking an executor that is awake.
    pub fn unpark(&mut self) {
        self.words.store(CALLEE_PARKED, 0, Relaxed);
    }

    fn next_position(&mut self) -> Option<u64> {
        let position = self.words.load(CLAIMED, Acquire);
        if position >= self.calls_end {
            self.calls_end = self.words.load(CALLS_END, Acquire) & !CLOSED;
        }
        // A position with `CLOSED` is beyond every end.
        if position >= self.calls_end {
            return None;
        }
        if !self.has_room() {
            self.answers_read = self.words.load(ANSWERS_READ, Acquire);
        }
        self.has_room().then_some(position)
    }

    fn unread_words(&self) -> u64 {
        self.answers_end.wrapping_sub(self.answers_read)
    }

    fn has_room(&self) -> bool {
        self.unread_words() <= capacity(&self.words) - max_answer_words(&self.words)
    }
}
