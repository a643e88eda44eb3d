//! Taking agents out of service, and back.

use std::time::{Duration, Instant};

use kaon_schema::message::{AgentInfo, AgentState, Drain};

use crate::line::{ask, over_line};
use crate::{Error, Line};

/// The longest pause between two looks at an agent that is waited for.
const POLL_TIME: Duration = Duration::from_millis(200);

/// A cluster's agents. Every method blocks, and rides through a restart of the master.
pub struct Agents {
    line: Line,
}

over_line!(Agents);

impl Agents {
    /// Gives an agent no more work, through restarts, until it is undrained. Its running tasks finish, its queued ones
    /// go elsewhere, and its services move.
    pub fn drain(&mut self, name: &str) -> Result<(), Error> {
        ask!(self, Drain { agent: name.into(), lifts: false }, Done)?;
        // The allocator hears of it a moment after the store.
        self.wait_until(name, Some(POLL_TIME * 25), |agent| agent.state == AgentState::Draining).map(drop)
    }

    /// Lets an agent take work again. One that is retiring goes on doing so.
    pub fn undrain(&mut self, name: &str) -> Result<(), Error> {
        ask!(self, Drain { agent: name.into(), lifts: true }, Done)?;
        self.wait_until(name, Some(POLL_TIME * 5), |agent| agent.state == AgentState::Up).map(drop)
    }

    /// Waits until nothing runs on an agent, or the time is up. Returns whether nothing does.
    pub fn wait_until_idle(&mut self, name: &str, time: Option<Duration>) -> Result<bool, Error> {
        self.wait_until(name, time, |agent| !agent.is_busy())
    }

    /// An agent that is lost is waited for no longer.
    fn wait_until(
        &mut self,
        name: &str,
        time: Option<Duration>,
        holds: fn(&AgentInfo) -> bool,
    ) -> Result<bool, Error> {
        let started = Instant::now();
        loop {
            let agent = self.line.agents()?.into_iter().find(|agent| agent.name == name);
            let has_come = agent
                .is_none_or(|agent| (agent.state == AgentState::Lost && !agent.is_busy()) || holds(&agent));
            if has_come || time.is_some_and(|time| started.elapsed() >= time) {
                return Ok(has_come);
            }
            self.line.rest((started.elapsed() / 4).clamp(POLL_TIME / 100, POLL_TIME))?;
        }
    }
}
