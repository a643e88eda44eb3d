//! What an agent's first shard does alone: its stay in the cluster, its heartbeats and its ledger.
//!
//! A stay ends when any connection to the master does. Its tasks run elsewhere from then on, so they are killed
//! here, and the agent joins again once all are gone.

use std::time::{Duration, Instant};

use kaon_schema::message::{Joined, Resize};
use kaon_schema::{AgentId, Resources, limits};

use crate::ledger::{BadOrder, Ledger};
use crate::shard::{HOME, Stay};

enum State {
    Joining,
    Member { joined: Joined, next_beat: Instant, unanswered: u32 },
    Clearing,
}

/// What is due.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    Beat,
    /// The master has been silent for so long that it has given this agent up, or will.
    Leave,
    Rejoin,
}

pub(crate) struct Home {
    state: State,
    pub stay: Stay,
    pub ledger: Ledger,
}

impl Home {
    pub fn new(incarnation: u64, total: Resources) -> Self {
        Self { state: State::Joining, stay: Stay::default(), ledger: Ledger::new(incarnation, total) }
    }

    pub fn on_joined(&mut self, joined: Joined, now: Instant) {
        self.state = State::Member { next_beat: now + interval(&joined), joined, unanswered: 0 };
    }

    pub fn on_heard(&mut self) {
        if let State::Member { unanswered, .. } = &mut self.state {
            *unanswered = 0;
        }
    }

    /// Books an order. Returns which of this agent's `shards` has the lease, and the agent's id.
    pub fn on_resize(&mut self, order: &Resize, shards: u32) -> Result<(u32, AgentId), BadOrder> {
        let State::Member { joined, .. } = &self.state else { return Err(BadOrder::Fenced) };
        self.ledger.on_resize(order, joined.epoch)?;
        // A direct client goes wherever it is sent, so claims are spread over the shards.
        let place =
            if order.direct { order.claim.0 as u32 } else { HOME + order.holder.abs_diff(joined.shard) };
        Ok((place % shards, joined.agent))
    }

    /// Ends a stay, if it is the present one. Returns whether it was.
    pub fn leave(&mut self, stay: Stay) -> bool {
        let is_present = stay == self.stay && matches!(self.state, State::Member { .. });
        if is_present {
            (self.state, self.stay) = (State::Clearing, Stay(stay.0 + 1));
            self.ledger.recall_all();
        }
        is_present
    }

    /// Silence is counted in beats and not in time, so an agent that was itself stalled blames nobody.
    pub fn take_duty(&mut self, now: Instant) -> Option<Duty> {
        match &mut self.state {
            State::Member { joined, next_beat, unanswered } if *next_beat <= now => {
                (*next_beat, *unanswered) = (now + interval(joined), *unanswered + 1);
                Some(if *unanswered > limits::MISSED_HEARTBEATS { Duty::Leave } else { Duty::Beat })
            }
            State::Clearing if self.ledger.is_empty() => {
                self.state = State::Joining;
                Some(Duty::Rejoin)
            }
            _ => None,
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        match self.state {
            State::Member { next_beat, .. } => Some(next_beat),
            _ => None,
        }
    }
}

fn interval(joined: &Joined) -> Duration {
    Duration::from_micros(joined.heartbeat_us).clamp(Duration::from_millis(1), Duration::from_secs(86_400))
}

#[cfg(test)]
mod tests {
    use kaon_schema::message::Freed;
    use kaon_schema::{LeaseId, MilliCpus};

    use super::*;

    #[test]
    fn an_unanswered_agent_leaves_and_rejoins_only_once_its_tasks_are_gone() {
        let cpu = Resources { milli_cpus: MilliCpus(1000), mem_bytes: 0 };
        let (mut home, start) = (Home::new(0, cpu), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        home.on_joined(Joined { heartbeat_us: 1_000_000, ..Joined::default() }, start);
        home.on_resize(&Resize { slot: cpu, slots: 1, ..Resize::default() }, 1).unwrap();
        for second in 601..=604 {
            assert_eq!(home.take_duty(at(second)), Some(Duty::Beat));
        }
        assert_eq!(home.take_duty(at(605)), Some(Duty::Leave));
        assert!(home.leave(Stay(0)) && !home.leave(Stay(0)));
        assert_eq!(home.take_duty(at(606)), None);
        home.ledger.on_freed(&Freed { lease: LeaseId(0), slots: 1 });
        assert_eq!(home.take_duty(at(606)), Some(Duty::Rejoin));
    }
}
