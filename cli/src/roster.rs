//! A cluster's agents, for a command that may have just started an embedded one.

use std::time::{Duration, Instant};

use kaon_client::{AgentInfo, Client, Error, Obstacle, Unfit};
use kaon_runtime::GREETING_TIMEOUT;

use crate::failure::Failure;

/// Where no agent comes near, an embedded cluster's either is about to join, or has and doesn't meet `--on`.
pub fn await_embedded(unfit: &Unfit) -> Result<(), Failure> {
    if unfit.reason.obstacle != Obstacle::Label {
        return Ok(());
    }
    Err(Failure::usage("the embedded agent doesn't meet --on")
        .hint("it has this host's name, and no label; drop --on, or use a cluster"))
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
