//! Warns when `--mem` or `--pids` would not be enforced, because an agent has no cgroups.

use kaon_client::{AgentInfo, AgentState, Constraint, Job};
use kaon_schema::Resources;

use crate::output::sink;

/// What the tasks of a job, or the instances of a service, ask of their agents.
pub struct Requirements {
    pub needs: Resources,
    pub pids: Option<u32>,
    pub on: Vec<Constraint>,
}

impl Requirements {
    pub fn of(job: &Job) -> Self {
        Self { needs: job.needs, pids: job.pids, on: job.on.clone() }
    }

    /// Whether the agent may get some of the work.
    pub fn fits(&self, agent: &AgentInfo) -> bool {
        agent.state == AgentState::Up && agent.resources.covers(self.needs) && agent.meets(&self.on)
    }

    /// Without limits, there is no need to list the agents.
    pub fn has_limits(&self) -> bool {
        self.needs.mem_bytes > 0 || self.pids.is_some()
    }

    /// Whether it asks for nothing beyond the defaults.
    pub fn is_default(&self) -> bool {
        !self.has_limits() && self.on.is_empty() && Job::DEFAULT_NEEDS.covers(self.needs)
    }
}

/// Warns if any of these agents might get some of the work, and can't enforce its limits.
pub fn warn(requirements: &[&Requirements], agents: &[AgentInfo], is_embedded: bool) {
    if let Some(warning) = unenforced(requirements, agents, is_embedded) {
        sink::warn(&warning);
    }
}

fn unenforced(requirements: &[&Requirements], agents: &[AgentInfo], is_embedded: bool) -> Option<String> {
    let has_mem = requirements.iter().any(|required| required.needs.mem_bytes > 0);
    let flags = match (has_mem, requirements.iter().any(|required| required.pids.is_some())) {
        (false, false) => return None,
        (true, false) => "--mem is",
        (false, true) => "--pids is",
        (true, true) => "--mem and --pids are",
    };
    let is_used =
        |agent: &AgentInfo| requirements.iter().any(|required| required.has_limits() && required.fits(agent));
    let lacks = |agent: &&AgentInfo| !agent.isolation.unwrap_or_default().limits && is_used(agent);
    let place = match &Vec::from_iter(agents.iter().filter(lacks))[..] {
        [] => return None,
        _ if is_embedded => "here, for lack of cgroups".into(),
        [agent] => format!("on {}, which has no cgroups", agent.name),
        [agent, others @ ..] => format!("on {} and {} more, which have no cgroups", agent.name, others.len()),
    };
    let hint = "run the agent as root or in a delegated cgroup, and without --isolation none";
    Some(format!("{flags} not enforced {place}\n  hint: {hint}"))
}
