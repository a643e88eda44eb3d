//! How long a master that has started waits for the agents of an earlier start: for the timeout, and then for as long
//! as they keep coming back. Those that are missing may only be queued behind the others' handshakes.

use std::time::{Duration, Instant};

use kaon_schema::limits;

pub(crate) struct Patience {
    heartbeat: Duration,
    pub next_sweep: Option<Instant>,
    /// A master that stalls doesn't count that time.
    sweeps: u32,
    /// As of the last sweep.
    awaited: usize,
}

impl Patience {
    pub fn new(heartbeat: Duration) -> Self {
        Self { heartbeat, next_sweep: None, sweeps: 0, awaited: 0 }
    }

    /// Whether it is time to give up on those that are still awaited.
    pub fn runs_out(&mut self, awaited: usize, now: Instant) -> bool {
        if now < *self.next_sweep.get_or_insert(now + self.heartbeat) {
            return false;
        }
        (self.next_sweep, self.sweeps) = (Some(now + self.heartbeat), self.sweeps + 1);
        std::mem::replace(&mut self.awaited, awaited) == awaited && self.sweeps > limits::MISSED_HEARTBEATS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second in which it gives up, given how many are awaited in each.
    fn end(awaited: impl Fn(u64) -> usize) -> Option<u64> {
        let (mut patience, start) = (Patience::new(Duration::from_secs(1)), Instant::now());
        (0..100).find(|&second| patience.runs_out(awaited(second), start + Duration::from_secs(second)))
    }

    #[test]
    fn it_lasts_for_the_timeout_and_then_while_agents_keep_coming_back() {
        assert_eq!(end(|_| 3), Some(5));
        assert_eq!(end(|second| if second < 2 { 3 } else { 1 }), Some(5));
        assert_eq!(end(|second| 50 - second.min(20) as usize), Some(21));
    }
}
