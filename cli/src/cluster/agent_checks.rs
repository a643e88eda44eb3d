//! Whether a cluster has the agents that a command needs. An embedded one may have only just started.

use std::time::{Duration, Instant};

use kaon_client::{AgentInfo, AgentState, Client, Constraint, Error, Job, Obstacle, Unfit};
use kaon_runtime::GREETING_TIMEOUT;

use crate::failure::Failure;
use crate::output::sink;

/// For `--each-agent`, which has no task unless an agent is up and meets `--on`. It names those that are left out.
pub fn check_each(agents: &[AgentInfo], on: &[Constraint], unmet: Failure) -> Result<(), Failure> {
    Job::agents_left_out(agents, on).iter().for_each(|sentence| sink::warn(&sink::plain(sentence)));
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

/// Where no agent comes near, an embedded cluster's either is about to join, or has and doesn't meet `--on`.
pub fn await_embedded(unfit: &Unfit) -> Result<(), Failure> {
    if unfit.reason.obstacle == Obstacle::Label { Err(unmet_by_embedded()) } else { Ok(()) }
}

/// An embedded cluster answers before its agent has joined.
pub fn joined(client: &mut Client) -> Result<Vec<AgentInfo>, Error> {
    let deadline = Instant::now() + GREETING_TIMEOUT;
    loop {
        let agents = client.agents()?;
        if !agents.is_empty() || !client.is_embedded() || Instant::now() >= deadline {
            return Ok(agents);
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}
