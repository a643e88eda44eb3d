//! Words why a pool's executors can't start.

use kaon_schema::message::{Obstacle, Unfit};
use kaon_schema::{Outcome, Resources};

const TAIL_BYTES: usize = 1024;

/// The last that any executor wrote to stderr. One that couldn't start has usually said why.
#[derive(Default)]
pub(super) struct StderrTail(Vec<u8>);

impl StderrTail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    /// Adds the last line to the message of a failure to start.
    pub fn explain(&self, outcome: Outcome, message: String) -> String {
        match String::from_utf8_lossy(&self.0).trim_end().lines().last() {
            Some(line) if outcome == Outcome::SpawnFailed => format!("{message}: {line}"),
            _ => message,
        }
    }
}

/// Gives none if the agent is only about to join.
pub(super) fn unfit_for_embedded_agent(unfit: &Unfit, slot: Resources) -> Option<String> {
    match &unfit.nearest {
        Some(agent) => Some(format!(
            "each executor asks for {slot}, and the embedded agent has {}; ask for less",
            agent.resources
        )),
        None if unfit.reason.obstacle == Obstacle::Label => {
            Some("the embedded agent doesn't meet `on`; drop that, or use a cluster".into())
        }
        None => None,
    }
}
