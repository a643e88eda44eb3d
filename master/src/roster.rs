//! Each shard's own copy of the cluster's agents.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kaon_schema::message::{AgentInfo, AgentState, Endpoint};
use kaon_schema::{AgentId, Constraint, MilliCpus, Resources};
use rustc_hash::FxHashMap;

/// How many lost agents are still listed.
const MOST_LOST: usize = 1024;

/// An agent that has joined.
pub(crate) struct Member {
    pub id: AgentId,
    pub identity: u64,
    pub incarnation: u64,
    pub info: AgentInfo,
    pub endpoint: Endpoint,
    pub has_past: bool,
    /// Its leases' cpus and memory, which the allocator writes. They are only shown.
    pub leased: [AtomicU64; 2],
}

impl Member {
    pub fn set_leased(&self, leased: Resources) {
        self.leased[0].store(leased.milli_cpus.0, Ordering::Relaxed);
        self.leased[1].store(leased.mem_bytes, Ordering::Relaxed);
    }

    fn current_info(&self) -> AgentInfo {
        let [milli_cpus, mem_bytes] = self.leased.each_ref().map(|it| it.load(Ordering::Relaxed));
        AgentInfo { leased: Resources { milli_cpus: MilliCpus(milli_cpus), mem_bytes }, ..self.info.clone() }
    }
}

#[derive(Default)]
pub(crate) struct Roster {
    up: FxHashMap<AgentId, Arc<Member>>,
    lost: VecDeque<Arc<Member>>,
    /// How many agents are up, by size. Clusters have few sizes.
    sizes: BTreeMap<Resources, usize>,
}

impl Roster {
    pub fn add(&mut self, member: Arc<Member>) {
        self.lost.retain(|lost| lost.info.name != member.info.name);
        *self.sizes.entry(member.info.resources).or_default() += 1;
        self.up.insert(member.id, member);
    }

    pub fn remove(&mut self, id: AgentId) {
        let Some(member) = self.up.remove(&id) else { return };
        self.sizes.entry(member.info.resources).and_modify(|count| *count -= 1);
        self.sizes.retain(|_, count| *count > 0);
        if self.lost.len() == MOST_LOST {
            self.lost.pop_front();
        }
        self.lost.push_back(member);
    }

    /// An agent that is up.
    pub fn get(&self, id: AgentId) -> Option<&Member> {
        self.up.get(&id).map(Arc::as_ref)
    }

    /// The same, by its name.
    pub fn named(&self, name: &str) -> Option<AgentId> {
        self.members().find(|member| member.info.name == name).map(|member| member.id)
    }

    /// Those that are up, in no order.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.up.values().map(Arc::as_ref)
    }

    pub fn name(&self, id: AgentId) -> &str {
        let member = self.up.get(&id).or_else(|| self.lost.iter().rfind(|lost| lost.id == id));
        member.map_or("", |member| &member.info.name)
    }

    /// How many agents are large enough for a task, and meet its conditions.
    pub fn fitting(&self, needs: Resources, on: &[Constraint]) -> usize {
        if !on.is_empty() {
            return self.members().filter(|it| it.info.resources.covers(needs) && it.info.meets(on)).count();
        }
        self.sizes.iter().filter(|(size, _)| size.covers(needs)).map(|(_, count)| count).sum()
    }

    /// Of the agents that meet a task's conditions, the one that lacks the least of what it needs.
    pub fn nearest(&self, needs: Resources, on: &[Constraint]) -> Option<AgentInfo> {
        let lack = |info: &&AgentInfo| ((needs - info.resources).dominant_share(needs), info.name.clone());
        self.up.values().map(|member| &member.info).filter(|info| info.meets(on)).min_by_key(lack).cloned()
    }

    /// Why no agent can run a `thing` with these needs, if none can.
    pub fn why_unfit(&self, thing: &str, needs: Resources, on: &[Constraint]) -> Option<String> {
        (self.fitting(needs, on) == 0).then(|| match self.nearest(needs, on) {
            Some(AgentInfo { name, resources, .. }) => {
                format!("each {thing} asks for {needs}, and the largest agent, {name}, has {resources}")
            }
            None if !on.is_empty() => {
                "no agent that is up meets --on; `kaon agents` lists their labels".into()
            }
            None => "no agent is up; start one with `kaon agent`".into(),
        })
    }

    /// By name.
    pub fn list(&self) -> Vec<AgentInfo> {
        let lost = self.lost.iter().map(|lost| AgentInfo { state: AgentState::Lost, ..lost.info.clone() });
        let mut agents: Vec<_> = self.up.values().map(|member| member.current_info()).chain(lost).collect();
        agents.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        agents
    }
}
