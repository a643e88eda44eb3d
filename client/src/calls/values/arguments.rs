//! The large arguments of unfinished calls. Equal ones are stored once, and their memory is counted.

use std::hash::{BuildHasher, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Value;
use super::handles::ValueHandle;
use crate::locked;

/// A fingerprint reads this many places of this size. Hashing all the bytes would take as long as storing them.
const SAMPLES: usize = 64;
const SAMPLE_BYTES: usize = 32;
/// How many different values with one fingerprint are remembered.
const CANDIDATES: usize = 3;

#[derive(Default)]
pub(crate) struct LargeArguments {
    by_fingerprint: Mutex<FxHashMap<u64, Vec<Weak<ValueHandle>>>>,
    bytes: AtomicU64,
}

impl LargeArguments {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// A value that is alive and has exactly these bytes.
    pub fn find(&self, bytes: &[u8]) -> Option<Value> {
        let candidates = locked(&self.by_fingerprint).get(&fingerprint(bytes)).cloned()?;
        let mut alive = candidates.iter().rev().filter_map(Weak::upgrade);
        alive.find(|handle| handle.bytes() == Some(bytes)).map(Value)
    }

    pub(super) fn add(&self, bytes: &[u8], handle: Weak<ValueHandle>) {
        self.bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        let mut by_fingerprint = locked(&self.by_fingerprint);
        if by_fingerprint.len() == by_fingerprint.capacity() {
            by_fingerprint.retain(|_, candidates| candidates.iter().any(|handle| handle.strong_count() > 0));
            // Otherwise a table that stays nearly full would be searched at every addition.
            let live = by_fingerprint.len();
            by_fingerprint.reserve(live);
        }
        let candidates = by_fingerprint.entry(fingerprint(bytes)).or_default();
        candidates.retain(|handle| handle.strong_count() > 0);
        candidates.drain(..(candidates.len() + 1).saturating_sub(CANDIDATES));
        candidates.push(handle);
    }

    pub(super) fn on_dropped(&self, size: usize) {
        self.bytes.fetch_sub(size as u64, Ordering::Relaxed);
    }
}

fn fingerprint(bytes: &[u8]) -> u64 {
    let mut hasher = FxBuildHasher.build_hasher();
    hasher.write_usize(bytes.len());
    for piece in bytes.chunks(bytes.len().div_ceil(SAMPLES).max(1)) {
        hasher.write(&piece[..piece.len().min(SAMPLE_BYTES)]);
    }
    hasher.write(&bytes[bytes.len().saturating_sub(SAMPLE_BYTES)..]);
    hasher.finish()
}
