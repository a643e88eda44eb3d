//! A cluster's agents, for a command that may have just started an embedded one.

use std::time::{Duration, Instant};

use kaon_client::{AgentInfo, Client, Constraint, Error};
use kaon_runtime::GREETING_TIMEOUT;

use crate::failure::Failure;

/// No other agent will ever join an embedded cluster.
pub fn check_embedded(client: &mut Client, on: &[Constraint]) -> Result<(), Failure> {
    if on.is_empty() || !client.is_embedded() || joined(client)?.iter().any(|agent| agent.meets(on)) {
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
