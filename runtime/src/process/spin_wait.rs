//! Polls for a call or an answer that is about to come, because waking an idle cpu takes longer than a short call.

use std::time::{Duration, Instant};

use super::adaptive_yield::AdaptiveYield;

/// The longest that a waiting thread polls before it sleeps.
pub const SPIN_TIME: Duration = Duration::from_micros(150);
/// About a microsecond.
const POLLS_BETWEEN_YIELDS: u32 = 40;
/// A yield that takes longer than this has let another thread run.
const EMPTY_YIELD_TIME: Duration = Duration::from_nanos(1500);

/// Polls only while its waits are that short, and gives the cpu to whatever else wants it meanwhile.
#[derive(Default)]
pub struct SpinWait {
    /// How many waits in a row were long.
    long_waits: u32,
    /// The start of a wait that polling didn't end.
    sleeping_since: Option<Instant>,
    /// Whether the last yield let another thread run. If that is the peer, it can't answer while this one polls.
    is_sharing_cpu: bool,
    adaptive_yield: AdaptiveYield,
}

/// How much a look for what is awaited costs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PollCost {
    /// A few loads.
    Memory,
    /// About as much as a yield.
    SystemCall,
}

impl SpinWait {
    /// Returns whether `has_come` held in time. If not, sleep, and then call [`Self::on_woken`].
    pub fn spin(&mut self, time: Duration, cost: PollCost, mut has_come: impl FnMut() -> bool) -> bool {
        let mut started = None;
        while self.long_waits < 2 {
            let polls =
                if cost == PollCost::Memory && !self.is_sharing_cpu { POLLS_BETWEEN_YIELDS } else { 1 };
            for _ in 0..polls {
                if has_come() {
                    self.long_waits = 0;
                    return true;
                }
                std::hint::spin_loop();
            }
            let now = Instant::now();
            if now - *started.get_or_insert(now) >= SPIN_TIME.min(time)
                || !self.adaptive_yield.yield_if_cheap(now)
            {
                break;
            }
            self.is_sharing_cpu = now.elapsed() > EMPTY_YIELD_TIME;
        }
        self.sleeping_since = Some(started.unwrap_or_else(Instant::now));
        false
    }

    /// Learns from the length of the wait that has just ended.
    pub fn on_woken(&mut self) {
        if let Some(since) = self.sleeping_since.take() {
            // A wait that sleeps includes the wake-ups that polling would have saved.
            self.long_waits =
                if since.elapsed() < 2 * SPIN_TIME { 0 } else { self.long_waits.saturating_add(1) };
        }
    }
}
