//! A sequence: many small calls to one function, as in a `map`. Its items travel in *chunks*, and each chunk is one call
//! to the dispatcher. Chunks are sized by the time that the items have taken so far.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use kaon_schema::{Item, limits};
use kaon_values::wire::CallTarget;

use super::{Blob, CallError};
use crate::locked;

/// A chunk is meant to take this long, which makes its own cost about a thousandth.
const CHUNK_TIME: Duration = Duration::from_millis(2);
/// Near the end, chunks get smaller so that all executors finish together, but not smaller than this.
const SHORTEST_CHUNK_TIME: Duration = Duration::from_micros(100);
/// A chunk has at most this many times the items that have been measured.
const GROWTH: u64 = 16;

/// What its items have been like.
#[derive(Default)]
struct SequenceStats {
    measured: u64,
    /// Moving averages for one item.
    item_time: Duration,
    answer_bytes: usize,
    goes_singly: bool,
    is_canceled: bool,
}

/// Names a sequence. Its items are counted from 0, in the order in which they are submitted.
#[derive(Clone)]
pub struct Sequence {
    pub(super) number: u64,
    pub(super) target: CallTarget,
    stats: Arc<Mutex<SequenceStats>>,
}

/// Items of a sequence that have ended. Each item is in one of these, and they come in any order.
#[allow(missing_docs)]
pub struct ItemAnswers {
    pub sequence: u64,
    pub first: u64,
    pub count: u64,
    pub content: ItemContent,
}

/// How they ended.
pub enum ItemContent {
    /// An [`Item`] for each.
    Packed(Vec<u8>),
    /// The same for all of them.
    Alike(Result<Vec<u8>, CallError>),
}

/// Consecutive items of a sequence.
pub(super) struct ItemRun {
    pub sequence: Sequence,
    pub first: u64,
    pub count: u64,
    pub inputs: RunInputs,
}

pub(super) enum RunInputs {
    /// An [`Item`] for each, from this offset on.
    Packed(Vec<u8>, usize),
    /// The input of its only item, which is too large for a chunk.
    Large(Arc<Blob>),
}

impl Sequence {
    pub(super) fn new(number: u64, target: CallTarget) -> Self {
        Self { number, target, stats: Arc::default() }
    }

    /// What its [`ItemAnswers`] have.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub(super) fn is_measured(&self) -> bool {
        locked(&self.stats).measured > 0
    }

    pub(super) fn is_canceled(&self) -> bool {
        locked(&self.stats).is_canceled
    }

    pub(super) fn cancel(&self) {
        locked(&self.stats).is_canceled = true;
    }

    pub(super) fn send_singly(&self) {
        locked(&self.stats).goes_singly = true;
    }

    pub(super) fn observe(&self, count: u64, run_time: Duration, answer_bytes: usize) {
        let mut stats = locked(&self.stats);
        let (each, bytes) = (run_time / count.max(1) as u32, answer_bytes / count.max(1) as usize);
        // The first items also pay for loading their function.
        let is_first = stats.measured <= count;
        stats.item_time = if is_first { each } else { (stats.item_time + each) / 2 };
        stats.answer_bytes = if is_first { bytes } else { stats.answer_bytes.midpoint(bytes) };
        stats.measured += count;
    }

    /// How many items the next chunk should have. `share` is each executor's part of those that are left.
    pub(super) fn chunk_size(&self, share: u64) -> u64 {
        let stats = locked(&self.stats);
        if stats.goes_singly {
            return 1;
        }
        let items_in = |time: Duration| time.div_duration_f64(stats.item_time) as u64;
        let fit_as_answers = limits::INLINE_BYTES * 3 / 4 / stats.answer_bytes.max(1);
        let size = (share / 2).max(items_in(SHORTEST_CHUNK_TIME)).min(items_in(CHUNK_TIME));
        size.min(fit_as_answers as u64).min(stats.measured.saturating_mul(GROWTH)).max(1)
    }
}

impl ItemRun {
    /// Its packed inputs.
    pub fn items(&self) -> &[u8] {
        match &self.inputs {
            RunInputs::Packed(bytes, offset) => &bytes[*offset..],
            RunInputs::Large(_) => &[],
        }
    }

    /// Takes its first items: one at least, and more as far as they fit in a ring's frame.
    pub fn split_front(&mut self, most: u64) -> Self {
        let (mut count, mut length, mut rest) = (0, 0, self.items());
        while count < most
            && let Some(item) = Item::read(&mut rest)
            && (count == 0 || length + Item::HEAD_BYTES + item.bytes.len() <= limits::INLINE_BYTES)
        {
            count += 1;
            length += Item::HEAD_BYTES + item.bytes.len();
        }
        let inputs = match &mut self.inputs {
            RunInputs::Packed(bytes, offset) => {
                *offset += length;
                RunInputs::Packed(bytes[*offset - length..*offset].to_vec(), 0)
            }
            RunInputs::Large(blob) => {
                count = 1;
                RunInputs::Large(blob.clone())
            }
        };
        let front = Self { sequence: self.sequence.clone(), first: self.first, count, inputs };
        self.first += count;
        self.count -= count;
        front
    }

    /// Drops its first items.
    pub fn skip(&mut self, count: u64) {
        let mut rest = if count == self.count { &[] } else { self.items() };
        Item::skip(&mut rest, count as usize);
        let left = rest.len();
        if let RunInputs::Packed(bytes, offset) = &mut self.inputs {
            *offset = bytes.len() - left;
        }
        self.first += count;
        self.count -= count;
    }

    pub fn end_with(&self, answer: Result<Vec<u8>, CallError>) -> ItemAnswers {
        ItemAnswers {
            sequence: self.sequence.number,
            first: self.first,
            count: self.count,
            content: ItemContent::Alike(answer),
        }
    }
}
