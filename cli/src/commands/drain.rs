//! `kaon drain` and `kaon undrain`.

use std::path::PathBuf;
use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::agents::Agents;
use kaon_client::services::Services;

use crate::cluster::connect::{Common, LONG_PATIENCE};
use crate::failure::{Failure, status};
use crate::output::sink::Sink;

/// A wait that is worth a word on what it is for.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);

#[derive(Bpaf)]
pub enum Command {
    /// Give an agent no more work: its tasks finish and its services move
    #[bpaf(command, footer("It stays drained through restarts, until `kaon undrain AGENT`."))]
    Drain {
        /// Return only once nothing runs there
        #[bpaf(long)]
        wait: bool,
        #[bpaf(external)]
        target: Target,
    },
    /// Let a drained agent take work again
    #[bpaf(command)]
    Undrain(#[bpaf(external(target))] Target),
}

#[derive(Bpaf)]
pub struct Target {
    /// The cluster's access file [default: $KAON_ACCESS, else the one in the default state directory]
    #[bpaf(long, argument("FILE"))]
    access: Option<PathBuf>,
    /// Its name, as `kaon agents` lists it
    #[bpaf(positional("AGENT"))]
    agent: String,
}

pub fn run(command: Command, sink: &mut Sink) -> Result<u8, Failure> {
    let (Command::Drain { target, .. } | Command::Undrain(target)) = &command;
    let (common, name) = (Common { access: target.access.clone(), json: false }, &target.agent);
    let mut agents = Agents::from(common.connect("a drain")?);
    let Command::Drain { wait, .. } = command else {
        agents.undrain(name)?;
        return sink.say(&format!("{name} is undrained")).map(|()| status::SUCCESS);
    };
    agents.drain(name)?;
    if !wait {
        return sink.say(&format!("{name} is draining")).map(|()| status::SUCCESS);
    }
    agents.set_patience(LONG_PATIENCE);
    if !agents.wait_until_idle(name, Some(NOTABLE_WAIT))? {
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
