//! An agent's membership in the cluster, which its primary shard keeps.
//!
//! A session lasts from joining until any connection to the master ends, and the agent then joins again. A stalled
//! master keeps its connections, so silence ends nothing. TCP notices a host that is gone, and the dialer a leader that
//! has been replaced. Only the dialer does I/O.

mod dialer;
pub(crate) mod ledger;
pub(crate) mod retirement;
mod shutdown;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_runtime::saved::{As, Monotonic};
use kaon_schema::message::{Joined, Readers, Recall, Resize, ResizeBulk, Slack};
use kaon_schema::{AgentId, MilliCpus, Resources, STORE_SHARD, limits};
use serde::{Deserialize, Serialize};

pub use self::dialer::DialRequest;
pub(crate) use self::dialer::{Dialer, MasterEndpoint};
use self::ledger::{BadOrder, Ledger};
use self::retirement::{MasterStatus, Retirement};
pub(crate) use self::shutdown::ShardShutdown;
use crate::mailbox::{PRIMARY_SHARD, SessionNumber};

/// What an agent has only while it is in the cluster.
#[derive(Serialize, Deserialize)]
struct JoinedState {
    /// The connection on which it joined.
    conn: ConnId,
    joined: Joined,
    #[serde(with = "As::<Monotonic>")]
    next_heartbeat: Instant,
}

/// It lasts from one session to the next.
#[derive(Serialize, Deserialize)]
pub(crate) struct AgentSession {
    membership: Option<JoinedState>,
    number: SessionNumber,
    pub ledger: Ledger,
    pub retirement: Retirement,
    /// How tasks reach the master, in the form of their variable.
    pub master_endpoint: String,
    /// The fingerprints of the tokens that may read the agent's HTTP pages.
    pub readers: BTreeSet<String>,
    /// What the master was last told.
    told_slack: Slack,
    /// What the usage collector was last told.
    told_batch_cpus: MilliCpus,
}

impl AgentSession {
    pub fn new(incarnation: u64, total: Resources) -> Self {
        Self {
            membership: None,
            number: SessionNumber::default(),
            ledger: Ledger::new(incarnation, total),
            retirement: Retirement::default(),
            master_endpoint: String::new(),
            readers: BTreeSet::new(),
            told_slack: Slack::default(),
            told_batch_cpus: MilliCpus(0),
        }
    }

    /// The connection on which the agent joined, and on which orders come.
    pub fn conn(&self) -> Option<ConnId> {
        self.membership.as_ref().map(|membership| membership.conn)
    }

    /// The agent's id in this session.
    pub fn agent(&self) -> Option<AgentId> {
        self.membership.as_ref().map(|membership| membership.joined.agent)
    }

    /// What the master answered when the agent joined.
    pub fn joined(&self) -> Option<&Joined> {
        self.membership.as_ref().map(|membership| &membership.joined)
    }

    /// A change to who may read the agent's HTTP pages.
    pub fn on_readers(&mut self, Readers { added, removed }: Readers) {
        self.readers.retain(|it| !removed.contains(it));
        self.readers.extend(added);
    }

    /// Returns how long either side may be silent.
    pub fn on_joined(&mut self, mut joined: Joined, conn: ConnId, now: Instant) -> Duration {
        self.readers = std::mem::take(&mut joined.readers).into_iter().collect();
        let interval = heartbeat_interval(&joined);
        self.membership = Some(JoinedState { conn, joined, next_heartbeat: now + interval });
        self.told_slack = Slack::default();
        self.retirement.master_status = MasterStatus::TakesOrders;
        interval * limits::MISSED_HEARTBEATS
    }

    /// Ends the session of that number, if it is the present one. Returns the number of the next.
    pub fn end(&mut self, number: SessionNumber) -> Option<SessionNumber> {
        self.membership.take_if(|_| number == self.number)?;
        self.number = SessionNumber(number.0 + 1);
        self.ledger.recall_all();
        self.retirement.master_status = MasterStatus::Disconnected;
        Some(self.number)
    }

    /// What the master has to be told of spare resources, if its view is out of date.
    pub fn take_slack(&mut self) -> Option<Slack> {
        let slack = self.ledger.slack(&self.told_slack);
        if slack == self.told_slack {
            return None;
        }
        self.told_slack = slack.clone();
        Some(slack)
    }

    /// The cpus of batch leases, if the usage collector's figure is out of date.
    pub fn take_batch_cpus(&mut self) -> Option<MilliCpus> {
        let cpus = self.ledger.batch_cpus;
        (std::mem::replace(&mut self.told_batch_cpus, cpus) != cpus).then_some(cpus)
    }

    /// Whether an order only asks to kill the tasks of a lease that has ended meanwhile.
    pub fn is_obsolete(&self, order: &Resize) -> bool {
        order.recall != Recall::Finish && order.slots == 0 && !self.ledger.has(order.lease)
    }

    /// Records an order. Returns which of this agent's `shards` has the lease, and the agent's id.
    pub fn on_resize(&mut self, order: &Resize, shards: u32) -> Result<(u32, AgentId), BadOrder> {
        let joined = &self.membership.as_ref().ok_or(BadOrder::Fenced)?.joined;
        let place = match order.holder {
            // A direct client connects wherever it is sent, so clients are spread over the shards.
            _ if order.direct => order.affinity,
            // These leases outlast a session, and a master with another number of shards must find them here again.
            STORE_SHARD => PRIMARY_SHARD,
            holder => PRIMARY_SHARD + holder.abs_diff(joined.shard),
        };
        self.ledger.on_resize(order, joined.epoch, place % shards)?;
        Ok((place % shards, joined.agent))
    }

    /// Records an order about a bulk lease.
    pub fn on_resize_bulk(&mut self, order: &ResizeBulk) -> Result<(), BadOrder> {
        let epoch = self.membership.as_ref().ok_or(BadOrder::Fenced)?.joined.epoch;
        self.ledger.on_resize_bulk(order, epoch)
    }

    /// Returns where to send a heartbeat, if one is due.
    pub fn take_heartbeat(&mut self, now: Instant) -> Option<ConnId> {
        let membership = self.membership.as_mut().filter(|it| it.next_heartbeat <= now)?;
        membership.next_heartbeat = now + heartbeat_interval(&membership.joined);
        Some(membership.conn)
    }

    pub fn next_heartbeat(&self) -> Option<Instant> {
        self.membership.as_ref().map(|membership| membership.next_heartbeat)
    }
}

fn heartbeat_interval(joined: &Joined) -> Duration {
    Duration::from_micros(joined.heartbeat_us).clamp(Duration::from_millis(1), Duration::from_secs(86_400))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_event_of_a_former_session_does_not_end_the_next() {
        let mut session = AgentSession::new(1, Resources::NONE);
        session.on_joined(Joined::default(), ConnId(1), Instant::now());
        assert_eq!(session.end(SessionNumber(0)), Some(SessionNumber(1)));
        assert_eq!(session.on_resize(&Resize::default(), 1), Err(BadOrder::Fenced));
        session.on_joined(Joined::default(), ConnId(2), Instant::now());
        assert_eq!((session.end(SessionNumber(0)), session.conn()), (None, Some(ConnId(2))));
    }
}
