//! Staying awake after work. Waking an idle core takes longer than all else that happens to a message.

use std::time::{Duration, Instant};

use super::adaptive_yield::AdaptiveYield;

/// Longer than the shortest process lives, so a core is still awake when that process's result comes.
const POLL_TIME: Duration = Duration::from_millis(2);

/// Says whether a thread should look for more work at once, or sleep.
pub struct BusyPoll {
    owns_core: bool,
    until: Option<Instant>,
    adaptive_yield: AdaptiveYield,
}

impl BusyPoll {
    /// A thread that doesn't own its core never polls.
    pub fn new(owns_core: bool) -> Self {
        Self { owns_core, until: None, adaptive_yield: AdaptiveYield::default() }
    }

    /// Starts the time of polling again.
    pub fn on_work(&mut self, now: Instant) {
        self.until = self.owns_core.then(|| now + POLL_TIME);
    }

    /// Whether to look for work without sleeping.
    pub fn is_polling(&self) -> bool {
        self.until.is_some()
    }

    /// Call after a look that found nothing. Whatever else wants the core runs first, and ends the polling if it is busy.
    pub fn on_idle(&mut self, now: Instant) {
        self.until = self.until.filter(|&until| now < until && self.adaptive_yield.yield_if_cheap(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owned_core_polls_and_only_for_a_while_after_work() {
        for owns_core in [false, true] {
            let (mut busy_poll, now) = (BusyPoll::new(owns_core), Instant::now());
            assert!(!busy_poll.is_polling());
            busy_poll.on_work(now);
            assert_eq!(busy_poll.is_polling(), owns_core);
            busy_poll.on_idle(now + POLL_TIME);
            assert!(!busy_poll.is_polling());
        }
    }
}
