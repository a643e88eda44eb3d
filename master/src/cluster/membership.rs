//! Decides which agents may join on one shard, and which have stopped sending heartbeats. An agent's name picks the
//! shard that it joins on, so two agents of one name always meet here.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_schema::message::Join;
use kaon_schema::{AgentId, limits};
use rustc_hash::FxHashMap;

use crate::ids::IdCounter;
use crate::mailbox::member::JoinedAgent;

const MAX_ENDPOINT_BYTES: usize = 16 << 10;

/// Why an agent may not join.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum JoinRefusal {
    #[error("another agent is named {0}; give this one its own --name")]
    NameTaken(String),
    #[error("a later start of the agent {0} has joined")]
    Superseded(String),
    #[error("the agent's name, address, labels or resources are out of range")]
    Invalid,
}

pub(crate) struct Admission {
    pub agent: Arc<JoinedAgent>,
    /// The same agent's previous session, which has now ended.
    pub replaces: Option<AgentId>,
}

pub(crate) struct Membership {
    ids: IdCounter,
    /// Each member, and how many sweeps it has been silent for.
    members: FxHashMap<AgentId, (Arc<JoinedAgent>, u32)>,
    by_name: HashMap<String, AgentId>,
    pub heartbeat: Duration,
    next_sweep: Option<Instant>,
}

impl Membership {
    pub fn new(ids: IdCounter, timeout: Duration) -> Self {
        let heartbeat = timeout / limits::MISSED_HEARTBEATS;
        Self { ids, members: FxHashMap::default(), by_name: HashMap::new(), heartbeat, next_sweep: None }
    }

    pub fn admit(&mut self, join: Join, now: Instant) -> Result<Admission, JoinRefusal> {
        let Join { name, identity, incarnation, resources, http, endpoint, labels, .. } = &join;
        let http_is_valid = http.is_empty() || http.parse::<std::net::SocketAddr>().is_ok();
        let endpoint_bytes: usize = endpoint
            .addresses
            .iter()
            .chain([&endpoint.certificate, &endpoint.socket])
            .map(|text| text.len() + 8)
            .sum();
        if !kaon_schema::is_agent_name(name)
            || endpoint_bytes > MAX_ENDPOINT_BYTES
            || !resources.is_valid()
            || resources.named.share().is_some()
            || kaon_schema::check_labels(labels).is_err()
            || !http_is_valid
        {
            return Err(JoinRefusal::Invalid);
        }
        let replaces = match self.by_name.get(name).map(|id| &self.members[id].0) {
            Some(old) if old.identity != *identity => return Err(JoinRefusal::NameTaken(join.name)),
            Some(old) if old.incarnation > *incarnation => return Err(JoinRefusal::Superseded(join.name)),
            old => old.map(|old| old.id),
        };
        if let Some(old) = replaces {
            self.remove(old);
        }
        let id = AgentId(self.ids.take());
        self.by_name.insert(name.clone(), id);
        let member = Arc::new(JoinedAgent::new(id, join));
        self.members.insert(id, (member.clone(), 0));
        self.next_sweep.get_or_insert(now + self.heartbeat);
        Ok(Admission { agent: member, replaces })
    }

    pub fn has(&self, id: AgentId) -> bool {
        self.members.contains_key(&id)
    }

    pub fn on_heard(&mut self, id: AgentId) {
        if let Some((_, silent_sweeps)) = self.members.get_mut(&id) {
            *silent_sweeps = 0;
        }
    }

    pub fn remove(&mut self, id: AgentId) {
        if let Some((member, _)) = self.members.remove(&id) {
            self.by_name.remove(&member.info.name);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_sweep
    }

    /// Returns the agents that have been silent for the timeout. Silence is counted in sweeps and not in time, so a
    /// master that was itself stalled doesn't drop its agents.
    pub fn sweep(&mut self, now: Instant) -> Vec<AgentId> {
        if self.next_sweep.is_none_or(|due| now < due) {
            return Vec::new();
        }
        self.next_sweep = (!self.members.is_empty()).then(|| now + self.heartbeat);
        let overdue = self.members.iter_mut().filter_map(|(&id, (_, silent_sweeps))| {
            *silent_sweeps += 1;
            (*silent_sweeps > limits::MISSED_HEARTBEATS).then_some(id)
        });
        let mut overdue = Vec::from_iter(overdue);
        overdue.sort_unstable();
        overdue
    }
}

#[cfg(test)]
mod tests {
    use kaon_schema::{MilliCpus, Resources};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn join(identity: u64, incarnation: u64) -> Join {
        let resources = Resources::new(MilliCpus(1000), 0);
        Join { name: "node".into(), identity, incarnation, resources, ..Join::default() }
    }

    #[test]
    fn only_a_later_start_of_the_same_agent_takes_over_a_name() {
        let (mut membership, now) = (Membership::new(IdCounter::new(0, 1), 4 * SECOND), Instant::now());
        let first = membership.admit(join(1, 5), now).unwrap().agent.id;
        assert_eq!(membership.admit(join(2, 9), now).err(), Some(JoinRefusal::NameTaken("node".into())));
        assert_eq!(membership.admit(join(1, 4), now).err(), Some(JoinRefusal::Superseded("node".into())));
        assert_eq!(membership.admit(join(1, 6), now).unwrap().replaces, Some(first));
    }

    #[test]
    fn an_agent_is_lost_after_its_own_silence_and_not_the_masters() {
        let (mut membership, start) = (Membership::new(IdCounter::new(0, 1), 4 * SECOND), Instant::now());
        let id = membership.admit(join(1, 1), start).unwrap().agent.id;
        assert_eq!(membership.sweep(start + 600 * SECOND), []);
        membership.on_heard(id);
        for second in 601..=604 {
            assert_eq!(membership.sweep(start + second * SECOND), []);
        }
        assert_eq!(membership.sweep(start + 605 * SECOND), [id]);
    }
}
