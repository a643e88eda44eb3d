//! Letting a process that was just sent a message run ahead of this thread's own housekeeping.

use std::time::{Duration, Instant};

/// Longer than any message or short task takes, and shorter than the turn that a busy process gets.
const TOO_LONG: Duration = Duration::from_micros(1500);
const PAUSE: Duration = Duration::from_millis(100);

/// Yields the cpu, where that is cheap. On a host that is full of busy tasks it isn't, so then it pauses.
#[derive(Default)]
pub struct AdaptiveYield {
    paused_until: Option<Instant>,
}

impl AdaptiveYield {
    /// Lets whatever waits for this cpu go first. `now` may be a little behind. Returns whether that is cheap.
    pub fn yield_if_cheap(&mut self, now: Instant) -> bool {
        if self.paused_until.is_none_or(|until| until <= now) {
            std::thread::yield_now();
            self.paused_until = (now.elapsed() > TOO_LONG).then(|| now + PAUSE);
        }
        self.paused_until.is_none()
    }
}
