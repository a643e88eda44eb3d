//! `kaon drain` and `kaon undrain`.

use std::path::PathBuf;
use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::agents::Agents;
use kaon_client::services::Services;

use crate::cluster::connect::{ClusterFlags, LONG_RECONNECT_TIMEOUT};
use crate::failure::{Failure, status};
use crate::output::sink::Sink;

/// After waiting this long, the command says what the agent still runs.
const QUIET_WAIT: Duration = Duration::from_secs(1);

#[derive(Bpaf)]
pub enum DrainCommand {
    /// Stop giving an agent work: its tasks finish, and its services move
    #[bpaf(command, footer("The agent stays drained across restarts, until you run `kaon undrain AGENT`."))]
    Drain {
        /// Wait until nothing runs on the agent
        #[bpaf(long)]
        wait: bool,
        #[bpaf(external(drain_target))]
        target: DrainTarget,
    },
    /// Let a drained agent take work again
    #[bpaf(command)]
    Undrain(#[bpaf(external(drain_target))] DrainTarget),
}

#[derive(Bpaf)]
pub struct DrainTarget {
    /// The cluster's access file [default: $KAON_ACCESS, else access.toml in the default state directory]
    #[bpaf(long, argument("FILE"))]
    access: Option<PathBuf>,
    /// The agent's name, as `kaon agents` lists it
    #[bpaf(positional("AGENT"))]
    agent: String,
}

pub fn run(command: DrainCommand, sink: &mut Sink) -> Result<u8, Failure> {
    let (DrainCommand::Drain { target, .. } | DrainCommand::Undrain(target)) = &command;
    let (common, name) = (ClusterFlags { access: target.access.clone(), json: false }, &target.agent);
    let mut agents = Agents::from(common.connect("a drain")?);
    let DrainCommand::Drain { wait, .. } = command else {
        agents.undrain(name)?;
        return sink.say(&format!("{name} is undrained")).map(|()| status::SUCCESS);
    };
    agents.drain(name)?;
    if !wait {
        return sink.say(&format!("{name} is draining")).map(|()| status::SUCCESS);
    }
    agents.set_reconnect_timeout(LONG_RECONNECT_TIMEOUT);
    if !agents.wait_until_idle(name, Some(QUIET_WAIT))? {
        sink.say(&format!("{name} is draining, and still has work"))?;
        for service in
            Services::from(common.connect("a drain")?).list()?.iter().filter(|it| !it.note.is_empty())
        {
            sink.say(&format!("service {}: {}", service.name, service.note))?;
        }
        sink.flush()?;
        agents.wait_until_idle(name, None)?;
    }
    sink.say(&format!("{name} is drained, and nothing runs there")).map(|()| status::SUCCESS)
}
