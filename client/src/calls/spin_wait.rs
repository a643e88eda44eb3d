//! Polls for an answer that is about to come, because waking an idle cpu takes longer than a short call.

use std::time::{Duration, Instant};

use kaon_runtime::AdaptiveYield;

use crate::direct::{ReadySockets, SocketPoller};

/// The longest that a waiting thread polls before it sleeps.
const SPIN_TIME: Duration = Duration::from_micros(150);

/// Polls only while answers do come that soon, and gives the cpu to whatever else wants it meanwhile.
#[derive(Default)]
pub(super) struct SpinWait {
    /// How many waits in a row were long.
    long_waits: u32,
    adaptive_yield: AdaptiveYield,
}

impl SpinWait {
    pub fn wait(&mut self, poller: &SocketPoller, time: Duration) -> ReadySockets {
        if time.is_zero() {
            return poller.wait(time);
        }
        let started = Instant::now();
        let mut now = started;
        while self.long_waits < 2
            && now - started < SPIN_TIME.min(time)
            && self.adaptive_yield.yield_if_cheap(now)
        {
            let ready = poller.wait(Duration::ZERO);
            if !ready.is_empty() {
                self.long_waits = 0;
                return ready;
            }
            now = Instant::now();
        }
        let ready = poller.wait(time.saturating_sub(now - started));
        // A wait that sleeps includes the wake-ups that polling would have saved.
        self.long_waits =
            if started.elapsed() < 2 * SPIN_TIME { 0 } else { self.long_waits.saturating_add(1) };
        ready
    }
}
