//! Tells a user whose limits would go unenforced.

use kaon_client::{AgentInfo, AgentState, Constraint, Job};
use kaon_schema::Resources;

use crate::output::sink;

/// What the tasks of a job, or the instances of a service, ask of their agents.
pub struct Ask {
    pub needs: Resources,
    pub pids: Option<u32>,
    pub on: Vec<Constraint>,
}

impl Ask {
    pub fn of(job: &Job) -> Self {
        Self { needs: job.needs, pids: job.pids, on: job.on.clone() }
    }

    /// Whether the agent may get some of the work.
    pub fn fits(&self, agent: &AgentInfo) -> bool {
        agent.state == AgentState::Up && agent.resources.covers(self.needs) && agent.meets(&self.on)
    }

    /// One with none needs no listing of agents.
    pub fn has_limits(&self) -> bool {
        self.needs.mem_bytes > 0 || self.pids.is_some()
    }

    /// Whether it asks for nothing beyond the defaults.
    pub fn is_modest(&self) -> bool {
        !self.has_limits() && self.on.is_empty() && Job::DEFAULT_NEEDS.covers(self.needs)
    }
}

/// Says so if one of these agents might get some of the work, and not enforce its limits.
pub fn warn(asks: &[&Ask], agents: &[AgentInfo], is_embedded: bool) {
    unenforced(asks, agents, is_embedded).inspect(|words| sink::warn(words));
}

fn unenforced(asks: &[&Ask], agents: &[AgentInfo], is_embedded: bool) -> Option<String> {
    let has_mem = asks.iter().any(|ask| ask.needs.mem_bytes > 0);
    let flags = match (has_mem, asks.iter().any(|ask| ask.pids.is_some())) {
        (false, false) => return None,
        (true, false) => "--mem is",
        (false, true) => "--pids is",
        (true, true) => "--mem and --pids are",
    };
    let is_used = |agent: &AgentInfo| asks.iter().any(|ask| ask.has_limits() && ask.fits(agent));
    let lacks = |agent: &&AgentInfo| !agent.isolation.unwrap_or_default().limits && is_used(agent);
    let place = match &Vec::from_iter(agents.iter().filter(lacks))[..] {
        [] => return None,
        _ if is_embedded => "here, for lack of cgroups".into(),
        [agent] => format!("on {}, which has no cgroups", agent.name),
        [agent, others @ ..] => format!("on {} and {} more, which have no cgroups", agent.name, others.len()),
    };
    let cure = "an agent has them as root or in a delegated cgroup, unless it has --isolation none";
    Some(format!("{flags} not enforced {place}\n  hint: {cure}"))
}
