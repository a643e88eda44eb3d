//! The state that all frameworks share.

use std::collections::BTreeMap;
use std::time::Instant;

use kaon_master::ShardState;
use kaon_mesos::MesosTaskState;
use kaon_runtime::Io;
use kaon_schema::AgentId;

use crate::agents::OfferedAgents;

#[derive(Default)]
pub(crate) struct SharedState {
    pub agents: OfferedAgents,
    /// How many tasks have ended in each state.
    pub ended: BTreeMap<MesosTaskState, u64>,
}

impl SharedState {
    pub fn context<'a>(&'a mut self, shard: &'a mut ShardState) -> FrameworkContext<'a> {
        let (now, time) = (shard.now, shard.now_us() as f64 / 1e6);
        FrameworkContext { agents: &mut self.agents, ended: &mut self.ended, shard, now, time }
    }
}

/// The shared state and the shard's, lent to a framework while it handles one event.
pub(crate) struct FrameworkContext<'a> {
    pub agents: &'a mut OfferedAgents,
    pub ended: &'a mut BTreeMap<MesosTaskState, u64>,
    pub shard: &'a mut ShardState,
    pub now: Instant,
    /// `now`, in seconds since 1970.
    pub time: f64,
}

impl FrameworkContext<'_> {
    /// How many bytes are on their way to an agent.
    pub fn backlog(&self, agent: AgentId, io: &Io) -> usize {
        let unsent = self.shard.agent_conns.get(&agent).map_or(0, |&conn| io.backlog(conn));
        unsent + self.agents.all.get(&agent).map_or(0, |agent| agent.order_bytes)
    }
}
