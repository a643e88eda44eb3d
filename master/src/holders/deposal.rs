//! What a leader puts off while it may have been deposed. A peer that leaves it then may have moved to the next leader,
//! with work that must not be ended.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A leader that has been replaced finds out within this time, even if it waits for etcd meanwhile. It then executes itself
/// anew, so whatever it has put off for this long never happens.
pub(crate) const DEPOSAL_TIME: Duration = Duration::from_secs(5);

pub(super) struct DeposalDelay<T>(VecDeque<(Instant, T)>);

impl<T> Default for DeposalDelay<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> DeposalDelay<T> {
    pub fn put_off(&mut self, event: T, now: Instant) {
        self.0.push_back((now + DEPOSAL_TIME, event));
    }

    pub fn take_due(&mut self, now: Instant) -> Option<T> {
        self.next_due().filter(|&due| due <= now)?;
        self.0.pop_front().map(|(_, event)| event)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.front().map(|&(due, _)| due)
    }
}
