//! Checks that a cluster has agents for `--on` and `--each-agent`.

use kaon_client::{AgentInfo, AgentState, Constraint, Job, Obstacle, Unfit};

use crate::failure::Failure;
use crate::output::sink;

/// For `--each-agent`: fails unless some agent is up and meets `--on`, and warns of the agents that are left out.
/// `unmet` is the error for when none meets `--on`.
pub fn check_each_agent(agents: &[AgentInfo], on: &[Constraint], unmet: Failure) -> Result<(), Failure> {
    for sentence in Job::agents_left_out(agents, on) {
        sink::warn(&sink::escape_control(&sentence));
    }
    let present = || agents.iter().filter(|agent| agent.state != AgentState::Lost);
    match present().filter(|agent| agent.meets(on)).min_by_key(|agent| agent.state != AgentState::Up) {
        Some(AgentInfo { state: AgentState::Up, .. }) => Ok(()),
        Some(AgentInfo { name, .. }) => {
            let cause = format!("every agent that could run it is draining, such as {name}");
            Err(Failure::cluster(cause).hint(format!("`kaon undrain {name}`")))
        }
        None if present().next().is_some() => Err(unmet),
        None => Err(Failure::cluster("no agent is up").hint("start one with `kaon agent`")),
    }
}

pub fn unmet(status: u8) -> Failure {
    Failure::new(status, "no agent that is up meets --on").hint("`kaon agents` lists their labels")
}

pub fn unmet_by_embedded() -> Failure {
    Failure::usage("the embedded agent doesn't meet --on")
        .hint("it has this host's name, and no label; drop --on, or use a cluster")
}

/// For a job that no agent of an embedded cluster fits. It fails if the agent doesn't meet `--on`. Otherwise the agent
/// has yet to join.
pub fn check_embedded_labels(unfit: &Unfit) -> Result<(), Failure> {
    if unfit.reason.obstacle == Obstacle::Label { Err(unmet_by_embedded()) } else { Ok(()) }
}
