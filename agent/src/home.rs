//! What an agent's first shard does alone: its stay in the cluster, its heartbeats and its ledger.
//!
//! A stay ends when any connection to the master does, and the agent then joins again. A master that is only
//! stalled keeps its connections, so its silence ends nothing. TCP notices a host that is gone, and
//! the dialer's lookouts a leader that has been replaced.

use std::time::{Duration, Instant};

use kaon_schema::message::{Allot, Joined, Recall, Resize, Slack};
use kaon_schema::{AgentId, MilliCpus, Resources, STORE_SHARD, limits};

use crate::ledger::{BadOrder, Ledger};
use crate::mesos::Host;
use crate::shard::{HOME, StayNumber};
use crate::tenure::{Footing, Tenure};

pub(crate) struct Home {
    /// While it is in the cluster: on what terms, and when its next heartbeat is due.
    member: Option<(Joined, Instant)>,
    pub stay: StayNumber,
    pub ledger: Ledger,
    pub tenure: Tenure,
    pub frameworks: Host,
    /// What the master was last told, and the collector.
    told_slack: Slack,
    told_batch: MilliCpus,
}

impl Home {
    pub fn new(incarnation: u64, total: Resources, frameworks: Host) -> Self {
        let (member, stay, told_slack, told_batch) = Default::default();
        Self {
            member,
            stay,
            ledger: Ledger::new(incarnation, total),
            tenure: Tenure::default(),
            frameworks,
            told_slack,
            told_batch,
        }
    }

    /// Returns how long either side may be silent.
    pub fn on_joined(&mut self, joined: Joined, now: Instant) -> Duration {
        let (next_beat, timeout) = (now + interval(&joined), interval(&joined) * limits::MISSED_HEARTBEATS);
        (self.member, self.told_slack) = (Some((joined, next_beat)), Slack::default());
        self.tenure.footing = Footing::TakesOrders;
        timeout
    }

    /// There is none while the master's view is right.
    pub fn take_slack(&mut self) -> Option<Slack> {
        let slack = self.ledger.slack(&self.told_slack);
        (std::mem::replace(&mut self.told_slack, slack.clone()) != slack).then_some(slack)
    }

    /// The same for the collector.
    pub fn take_batch(&mut self) -> Option<MilliCpus> {
        (std::mem::replace(&mut self.told_batch, self.ledger.batch) != self.told_batch)
            .then_some(self.told_batch)
    }

    /// Whether an order only asks for tasks to be ended, in a lease whose last has ended since.
    pub fn is_overtaken(&self, order: &Resize) -> bool {
        order.recall != Recall::Finish && order.slots == 0 && !self.ledger.has(order.lease)
    }

    /// Books an order. Returns which of this agent's `shards` has the lease, and the agent's id.
    pub fn on_resize(&mut self, order: &Resize, shards: u32) -> Result<(u32, AgentId), BadOrder> {
        let (joined, _) = self.member.as_ref().ok_or(BadOrder::Fenced)?;
        let place = match order.holder {
            // A direct client goes wherever it is sent, so claims are spread over the shards.
            _ if order.direct => order.claim.0 as u32,
            // Its leases outlast a stay, and must be found in the same place by a master with other shards.
            STORE_SHARD => HOME,
            holder => HOME + holder.abs_diff(joined.shard),
        };
        self.ledger.on_resize(order, joined.epoch, place % shards)?;
        Ok((place % shards, joined.agent))
    }

    /// Books an order about a bulk lease.
    pub fn on_allot(&mut self, order: &Allot) -> Result<(), BadOrder> {
        let (joined, _) = self.member.as_ref().ok_or(BadOrder::Fenced)?;
        self.ledger.on_allot(order, joined.epoch).map(|()| self.frameworks.on_allot(order))
    }

    /// Ends a stay, if it is the present one. Returns whether it was.
    pub fn leave(&mut self, stay: StayNumber) -> bool {
        let is_present = self.member.take_if(|_| stay == self.stay).is_some();
        if is_present {
            self.stay = StayNumber(stay.0 + 1);
            self.ledger.recall_all();
            self.frameworks.on_gateway_lost();
            self.tenure.footing = Footing::CutOff;
        }
        is_present
    }

    /// Returns whether a heartbeat is to be sent now.
    pub fn take_beat(&mut self, now: Instant) -> bool {
        let due = self.member.as_mut().filter(|(_, next_beat)| *next_beat <= now);
        due.map(|(joined, next_beat)| *next_beat = now + interval(joined)).is_some()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.member.as_ref().map(|&(_, next_beat)| next_beat)
    }
}

fn interval(joined: &Joined) -> Duration {
    Duration::from_micros(joined.heartbeat_us).clamp(Duration::from_millis(1), Duration::from_secs(86_400))
}
