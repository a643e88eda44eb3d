//! The messages about agents: joining the cluster, being listed, and leaving it.

use super::Endpoint;
use crate::pack::{choice, table};
use crate::{AgentId, Resources};

table! {
    /// What an agent can enforce.
    #[derive(Copy)]
    Isolation, IsolationArgs {
        /// Whether it has cgroups.
        limits: bool,
        containers: bool,
    }
}

table! {
    /// An agent asks to enter the cluster. `identity` tells a restart of this agent from another agent with the same name.
    Join, JoinArgs {
        name: String,
        identity: u64,
        incarnation: u64,
        resources: Resources,
        http: String,
        endpoint: Endpoint,
        /// Whether this process has joined before, and so has [`SurvivingTasks`](super::SurvivingTasks).
        has_past: bool,
        isolation: Option<Isolation>,
        /// As `KEY=VALUE`.
        labels: Vec<String>,
        /// Whether it has no detached task, service or service log, and so nothing to report to the store shard.
        can_attach_later: bool,
        /// Whether it keeps attached jobs for a later master, and so knows [`Delivered`](super::Delivered).
        keeps_runs: bool,
    }
}

table! {
    /// Accepts a [`Join`]. `shard` is the agent's home.
    Joined, JoinedArgs {
        agent: AgentId,
        epoch: u32,
        shard: u32,
        heartbeat_us: u64,
        /// The SHA-256, in hex, of each token that may read the agent's HTTP endpoints.
        readers: Vec<String>,
        /// Whether the agent need not attach to the store shard until it gets a lease from there, or retires.
        can_attach_later: bool,
    }
}

table! {
    /// Opens an agent's connection to a shard other than its home.
    Attach, AttachArgs {
        agent: AgentId,
        /// The same value as in the agent's [`Join`]. No other agent knows it.
        identity: u64,
    }
}

table! {
    /// Sent by an agent, and echoed by its home shard.
    Heartbeat, HeartbeatArgs {
        /// From an agent: its host's load average over a minute, in thousandths.
        milli_load: Option<u32>,
    }
}

table! {
    /// Asks for [`Agents`].
    ListAgents, ListAgentsArgs {
        /// The most agents to list. With 0, there is no limit, and the answer has no totals.
        limit: u32,
        /// Leaves out the agents whose names sort before this.
        first_name: String,
        /// Leaves out the agents that have this neither in their name nor in a label.
        search: String,
        /// Leaves out the agents whose state is Up.
        skips_up: bool,
    }
}

table! {
    /// Sums over all agents, whichever of them are listed.
    #[derive(Copy)]
    AgentTotals, AgentTotalsArgs {
        /// With those that are draining.
        up: u32,
        lost: u32,
        /// Of those that are up.
        milli_cpus: u64,
        leased_milli_cpus: u64,
        mem_bytes: u64,
        leased_mem_bytes: u64,
    }
}

choice! {
    /// Whether an agent is in the cluster.
    AgentState {
        /// It is connected, and answers.
        Up,
        /// It hung up, or fell silent.
        Lost,
        /// It is connected, and gets no more work.
        Draining,
    }
}

table! {
    /// One agent, as the master knows it.
    AgentInfo, AgentInfoArgs {
        name: String,
        state: AgentState,
        resources: Resources,
        http: String,
        isolation: Option<Isolation>,
        labels: Vec<String>,
        /// The resources that its leases hold now, not counting revocable leases.
        leased: Resources,
        /// How many leases it has, of any class.
        leases: u32,
        /// With the state Lost: a master that has just started or taken over is still waiting for it.
        is_awaited: bool,
        /// As in its last [`Heartbeat`].
        milli_load: Option<u32>,
    }
}

impl AgentInfo {
    /// Whether the agent runs work or can take some.
    pub fn is_busy(&self) -> bool {
        self.leases > 0 || self.leased != Resources::default()
    }
}

table! {
    /// The agent wants no more work, and will leave when it has none. The master echoes it, and orders no more slots.
    Retire, RetireArgs {
        /// To shard 0: the agent has no work left. The shard echoes this once the store has no task on that agent.
        is_last: bool,
        /// The agent ends its tasks and services now, and waits for no recall.
        is_stopping: bool,
    }
}

table! {
    /// The agent of this name gets no more work, until that is lifted. Answered by [`Done`].
    Drain, DrainArgs {
        agent: String,
        lifts: bool,
    }
}

table! {
    /// Confirms that a requested change has been stored.
    Done, DoneArgs {}
}

table! {
    /// One page of the list of agents.
    Agents, AgentsArgs {
        agents: Vec<AgentInfo>,
        last: bool,
        /// In the last part of the answer to a request with a limit.
        totals: Option<AgentTotals>,
    }
}

table! {
    /// Forgets a lost agent, and its drain. Answered by `Done`.
    RemoveAgent, RemoveAgentArgs {
        name: String,
    }
}
