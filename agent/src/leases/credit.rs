//! Counts what a lease's holder has yet to acknowledge: bytes of output, or pieces of a call's blobs. No I/O.

use std::time::{Duration, Instant};

use kaon_runtime::saved::{As, Monotonic};
use serde::{Deserialize, Serialize};

/// How long a holder may keep a task or an executor waiting in a slot that was recalled.
pub(super) const HOLDER_TIMEOUT: Duration = Duration::from_secs(5);

/// The sender waits while a window of units or more are unacknowledged.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct HolderCredit<const WINDOW: u64> {
    /// The window, where that isn't `WINDOW`.
    pub other_window: Option<u64>,
    unacknowledged: u64,
    #[serde(with = "As::<Option<Monotonic>>")]
    blocked_since: Option<Instant>,
}

impl<const WINDOW: u64> HolderCredit<WINDOW> {
    pub fn on_sent(&mut self, units: u64, now: Instant) {
        self.unacknowledged = self.unacknowledged.saturating_add(units);
        if self.unacknowledged >= self.other_window.unwrap_or(WINDOW) {
            self.blocked_since.get_or_insert(now);
        }
    }

    pub fn on_acknowledged(&mut self, units: u64) {
        self.unacknowledged = self.unacknowledged.saturating_sub(units);
        if self.unacknowledged < self.other_window.unwrap_or(WINDOW) {
            self.blocked_since = None;
        }
    }

    /// If the sender is blocked, counts its wait from now.
    pub fn restart_wait(&mut self, now: Instant) {
        if let Some(since) = &mut self.blocked_since {
            *since = now;
        }
    }

    pub fn blocked_since(&self) -> Option<Instant> {
        self.blocked_since
    }
}
