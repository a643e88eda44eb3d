//! A pair of rings between a caller and an executor: one of calls, and one of answers, which come in the same order.
//!
//! A position counts words from the start, and never wraps. A frame is two words and then its bytes, padded to a word.
//!
//! The executor copies a call out, and then *claims* it, by moving [`CLAIMED`] past it with a compare-and-swap. The
//! caller takes calls back by moving the same word to the end. So each call either runs or comes back, and after a crash
//! the one that was claimed and has no answer is to blame.
//!
//! Each side says in the header when it sleeps, and the other then wakes it by some other means, such as a socket.
//!
//! Neither side trusts the other. Each keeps its own positions, checks those that it reads, and copies a frame before
//! it looks at it. This folder depends only on serde, so that `tests/loom` can check its memory ordering.

mod callee;
mod caller;
mod monitor;

use std::sync::atomic::Ordering::{self, Relaxed};

pub use self::callee::CalleeEnd;
pub use self::caller::{AnswerFrame, CallerEnd};
pub use self::monitor::{RingMonitor, RunningCall};

/// Words that different processes write lie this far apart, since some cpus fetch cache lines in pairs.
const LINE: usize = 16;

// The caller writes these.
const CALLS_END: usize = 0;
const ANSWERS_READ: usize = 1;
// The executor writes these.
const ANSWERS_END: usize = LINE;
const ANSWER_COUNT: usize = LINE + 1;
/// The position of the first call that may still be started, perhaps with [`CLOSED`].
const CLAIMED: usize = 2 * LINE;
// The executor writes these for the agent. The first is 0 while no call's time is running.
const RUNNING_SINCE_NS: usize = 2 * LINE + 1;
const RUNNING_ITEM: usize = 2 * LINE + 2;
const ITEMS_ANSWERED: usize = 2 * LINE + 3;
/// Not 0 while the executor sleeps.
const CALLEE_PARKED: usize = 3 * LINE;
/// The cpu that the executor has lately run on, plus one. It is only a hint.
const CALLEE_CPU: usize = 3 * LINE + 1;
/// While the caller sleeps, the answer count at which it wants to be woken. Otherwise 0.
const WAKE_AT: usize = 4 * LINE;
pub(super) const HEADER_WORDS: usize = 5 * LINE;

/// In [`CLAIMED`]: no further call may be started.
const CLOSED: u64 = 1 << 63;
const FRAME_HEAD_WORDS: u64 = 2;

/// Memory that is shared as atomic words: a header, and then two rings whose size is a power of two.
#[allow(missing_docs)]
pub trait Words {
    fn count(&self) -> usize;
    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, value: u64, order: Ordering);
    /// It acquires and releases, as does the next.
    fn swap(&self, at: usize, value: u64) -> u64;
    fn compare_exchange(&self, at: usize, old: u64, new: u64) -> Result<u64, u64>;
    /// It is sequentially consistent.
    fn fence(&self);
}

/// The peer wrote a position or a length that can't be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CorruptRing;

#[derive(Clone, Copy)]
enum Direction {
    Calls,
    Answers,
}

/// One of the two rings.
struct Ring<'a, W> {
    words: &'a W,
    start: usize,
}

impl<'a, W: Words> Ring<'a, W> {
    fn of(words: &'a W, direction: Direction) -> Self {
        let start = match direction {
            Direction::Calls => HEADER_WORDS,
            Direction::Answers => HEADER_WORDS + capacity(words) as usize,
        };
        Self { words, start }
    }

    fn place(&self, position: u64) -> usize {
        self.start + (position & (capacity(self.words) - 1)) as usize
    }

    fn head(&self, position: u64) -> [u64; 2] {
        [0, 1].map(|word| self.words.load(self.place(position.wrapping_add(word)), Relaxed))
    }

    /// Replaces `out` with the bytes of the frame at `position`.
    fn read_bytes(&self, position: u64, length: usize, out: &mut Vec<u8>) {
        out.clear();
        out.resize(length.next_multiple_of(8), 0);
        for (offset, word) in (FRAME_HEAD_WORDS..).zip(out.as_chunks_mut().0) {
            *word = self.words.load(self.place(position.wrapping_add(offset)), Relaxed).to_le_bytes();
        }
        out.truncate(length);
    }

    /// Returns the position after the frame.
    fn write(&self, mut position: u64, head: [u64; 2], bytes: &[u8]) -> u64 {
        let mut append = |word| {
            self.words.store(self.place(position), word, Relaxed);
            position += 1;
        };
        append(head[0]);
        append(head[1]);
        let (whole, rest) = bytes.as_chunks();
        for word in whole {
            append(u64::from_le_bytes(*word));
        }
        if !rest.is_empty() {
            append(rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
        position
    }
}

/// The words in each ring.
fn capacity(words: &impl Words) -> u64 {
    (words.count() - HEADER_WORDS) as u64 / 2
}

/// The words of the largest answer's frame.
fn max_answer_words(words: &impl Words) -> u64 {
    capacity(words) / 4
}

/// Whether so much is unread that the executor may soon have to wait for room.
fn is_filling_up(words: &impl Words, unread_words: u64) -> bool {
    unread_words > capacity(words) / 2
}

#[inline]
fn frame_words(bytes: u64) -> u64 {
    FRAME_HEAD_WORDS + bytes.div_ceil(8)
}
