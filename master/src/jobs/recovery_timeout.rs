//! How long a restarted master waits for its agents. It waits for the agent timeout, and then keeps waiting as long as
//! agents keep reconnecting, since the missing ones may be queued behind the others' handshakes.

use std::time::{Duration, Instant};

use kaon_schema::limits;

pub(crate) struct RecoveryTimeout {
    heartbeat: Duration,
    pub next_sweep: Option<Instant>,
    /// Time is counted in sweeps, so a stall of the master doesn't count.
    sweeps: u32,
    /// How many agents were missing at the last sweep.
    awaited: usize,
}

impl RecoveryTimeout {
    pub fn new(heartbeat: Duration) -> Self {
        Self { heartbeat, next_sweep: None, sweeps: 0, awaited: 0 }
    }

    /// Whether it is time to give up on those that are still awaited.
    pub fn runs_out(&mut self, awaited: usize, now: Instant) -> bool {
        if now < *self.next_sweep.get_or_insert(now + self.heartbeat) {
            return false;
        }
        self.next_sweep = Some(now + self.heartbeat);
        self.sweeps += 1;
        std::mem::replace(&mut self.awaited, awaited) == awaited && self.sweeps > limits::MISSED_HEARTBEATS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second in which it gives up, given how many are awaited in each.
    fn end(awaited: impl Fn(u64) -> usize) -> Option<u64> {
        let (mut timeout, start) = (RecoveryTimeout::new(Duration::from_secs(1)), Instant::now());
        (0..100).find(|&second| timeout.runs_out(awaited(second), start + Duration::from_secs(second)))
    }

    #[test]
    fn it_lasts_for_the_timeout_and_then_while_agents_keep_coming_back() {
        assert_eq!(end(|_| 3), Some(5));
        assert_eq!(end(|second| if second < 2 { 3 } else { 1 }), Some(5));
        assert_eq!(end(|second| 50 - second.min(20) as usize), Some(21));
    }
}
