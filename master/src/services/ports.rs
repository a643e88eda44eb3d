//! Which services hold which fixed ports, on which agents. The allocator doesn't know of ports, so a service's claim
//! avoids the agents where its ports are taken.

use std::collections::{BTreeMap, BTreeSet};

use kaon_schema::{AgentId, JobId, LeaseId};

/// Ports, each with its agent.
pub(super) type HeldPorts = BTreeSet<(u32, AgentId)>;

/// An instance holds its ports until its agent says that it has stopped, even if its service has been removed.
#[derive(Default)]
pub(super) struct FixedPorts {
    holders: BTreeSet<(u32, AgentId, JobId)>,
    by_service: BTreeMap<JobId, (String, HeldPorts)>,
    /// The instances of removed services, by lease and index.
    orphans: BTreeMap<(LeaseId, u64), (AgentId, Vec<u32>)>,
    /// Whether any has come free since this was last reset.
    pub has_freed: bool,
}

impl FixedPorts {
    /// Replaces all that a service holds.
    pub fn set(&mut self, service: JobId, name: &str, held: HeldPorts) {
        let (_, old) = self.by_service.remove(&service).unwrap_or_default();
        for &(port, agent) in old.difference(&held) {
            self.has_freed |= self.holders.remove(&(port, agent, service));
        }
        self.holders.extend(held.difference(&old).map(|&(port, agent)| (port, agent, service)));
        if !held.is_empty() {
            self.by_service.insert(service, (name.into(), held));
        }
    }

    pub fn add_orphan(&mut self, lease: LeaseId, index: u64, agent: AgentId, ports: Vec<u32>) {
        if !ports.is_empty() {
            self.orphans.insert((lease, index), (agent, ports));
        }
    }

    pub fn has_orphan_in(&self, lease: LeaseId) -> bool {
        self.orphans.range((lease, 0)..=(lease, u64::MAX)).next().is_some()
    }

    pub fn remove_orphan(&mut self, lease: LeaseId, index: u64) {
        self.has_freed |= self.orphans.remove(&(lease, index)).is_some();
    }

    pub fn on_agent_lost(&mut self, agent: AgentId) {
        self.orphans.retain(|_, (its_agent, _)| *its_agent != agent);
    }

    /// The agents where anything but this service holds one of these ports. Each comes with such a port, and the name
    /// of the service that holds it, unless that was removed.
    pub fn taken(&self, ports: &[u32], service: JobId) -> BTreeMap<AgentId, (u32, Option<&str>)> {
        let mut taken = BTreeMap::new();
        for &port in ports {
            let orphans = self.orphans.values().filter(|(_, held)| held.contains(&port));
            taken.extend(orphans.map(|&(agent, _)| (agent, (port, None))));
            let holders = self.holders.range((port, AgentId(0), JobId(0))..(port + 1, AgentId(0), JobId(0)));
            for &(_, agent, holder) in holders.filter(|it| it.2 != service) {
                taken.insert(agent, (port, Some(&*self.by_service[&holder].0)));
            }
        }
        taken
    }
}
