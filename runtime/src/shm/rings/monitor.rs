//! What the agent reads of the rings: which call runs, for its timeout, and how many were answered.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use serde::{Deserialize, Serialize};

use super::*;

/// A call that runs, as its executor describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunningCall {
    claimed: u64,
    /// Which of its items runs, if it has several.
    pub item: u32,
    /// When that began.
    pub since_ns: u64,
}

/// It is on no call's path.
#[derive(Serialize, Deserialize)]
pub struct RingMonitor<W>(W);

impl<W: Words> RingMonitor<W> {
    #[allow(missing_docs)]
    pub fn new(words: W) -> Self {
        Self(words)
    }

    /// The time is read last, so it is never that of an earlier call or item.
    pub fn running(&self) -> Option<RunningCall> {
        let claimed = self.0.load(CLAIMED, Acquire);
        let item = self.0.load(RUNNING_ITEM, Acquire) as u32;
        let since_ns = self.0.load(RUNNING_SINCE_NS, Relaxed);
        (since_ns != 0).then_some(RunningCall { claimed, item, since_ns })
    }

    /// The item that was started last.
    pub fn last_item(&self) -> u32 {
        self.0.load(RUNNING_ITEM, Relaxed) as u32
    }

    /// Lets no further call start, unless one has since `call`. If this succeeds, killing the executor harms no other
    /// call. A chunk may still start its next item.
    pub fn close_if_running(&self, call: RunningCall) -> bool {
        self.0.compare_exchange(CLAIMED, call.claimed, call.claimed | CLOSED).is_ok()
    }

    /// How many calls and items the executor says that it has answered.
    pub fn items_answered(&self) -> u64 {
        self.0.load(ITEMS_ANSWERED, Relaxed)
    }
}
