//! Taking agents out of service, and back.

use std::time::{Duration, Instant};

use kaon_schema::message::{Drain, RemoveAgent};

use crate::connection::{ask, wraps_connection};
use crate::{Error, RetryingConnection};

/// The longest pause between two looks at an agent that is waited for.
const POLL_TIME: Duration = Duration::from_millis(200);

/// A cluster's agents. Every method blocks, and survives a restart of the master.
pub struct Agents {
    connection: RetryingConnection,
}

wraps_connection!(Agents);

impl Agents {
    /// Gives an agent no more work, through restarts, until it is undrained. Its running tasks finish, its queued ones
    /// go elsewhere, and its services move.
    pub fn drain(&mut self, name: &str) -> Result<(), Error> {
        ask!(self, Drain { agent: name.into(), lifts: false }, Done).map(drop)
    }

    /// Lets an agent take work again. One that is retiring goes on doing so.
    pub fn undrain(&mut self, name: &str) -> Result<(), Error> {
        ask!(self, Drain { agent: name.into(), lifts: true }, Done).map(drop)
    }

    /// Forgets a lost agent, and its drain if it has one. It may join again.
    pub fn remove(&mut self, name: &str) -> Result<(), Error> {
        self.connection.delete(RemoveAgent { name: name.into() })
    }

    /// Waits until nothing runs on an agent, or it is lost, or the time is up. Returns whether nothing runs there.
    pub fn wait_until_idle(&mut self, name: &str, time: Option<Duration>) -> Result<bool, Error> {
        let started = Instant::now();
        loop {
            let is_idle =
                !self.connection.agents()?.iter().any(|agent| agent.name == name && agent.is_busy());
            if is_idle || time.is_some_and(|time| started.elapsed() >= time) {
                return Ok(is_idle);
            }
            self.connection.pause((started.elapsed() / 4).clamp(POLL_TIME / 100, POLL_TIME))?;
        }
    }
}
