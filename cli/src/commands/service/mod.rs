//! `kaon service`.

mod flags;
mod list;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::services::{Logs, Service, ServiceInfo, ServiceState, Services, has_settled, obstacle};
use kaon_client::{Error, Stream};

use crate::cluster::connect::{Common, LONG_PATIENCE, common};
use crate::cluster::enforcement::{self, Ask};
use crate::failure::{Failure, status};
use crate::flags::values;
use crate::output::logs::LogPrinter;
use crate::output::sink::{Sink, plain};

const EXAMPLES: &str = "With no command and no image, it resumes a service that was stopped.
 kaon service start web --ports 1 --health-http / --cwd . --shell -- 'exec ./serve $PORT0'";

#[derive(Bpaf)]
pub enum Command {
    /// Start a service, update it, or resume it
    #[bpaf(command, usage("Usage: kaon service start NAME [FLAGS] -- COMMAND [ARGUMENTS]"), footer(EXAMPLES))]
    Start {
        #[bpaf(external(flags::flags), map(Box::new))]
        flags: Box<flags::Flags>,
        #[bpaf(external)]
        change: Change,
        #[bpaf(external)]
        name: String,
    },
    /// Start or update the service that a TOML file, or a Marathon app's JSON, describes
    #[bpaf(command)]
    Apply {
        #[bpaf(external)]
        change: Change,
        /// In TOML, it has `name`, `command`, the flags of `start` as keys, and a [[health]] table for each check
        #[bpaf(positional("FILE"))]
        file: PathBuf,
    },
    /// Set a service's number of instances
    #[bpaf(command)]
    Scale {
        #[bpaf(external)]
        change: Change,
        #[bpaf(external)]
        name: String,
        /// How many to keep running
        #[bpaf(positional::<String>("N"), parse(values::count))]
        instances: u32,
    },
    /// List the services
    #[bpaf(command)]
    List(#[bpaf(external(common))] Common),
    /// Say where a service and each of its instances stand
    #[bpaf(command)]
    Status(#[bpaf(external(common))] Common, #[bpaf(external(name))] String),
    /// Print what a service's instances, or one of them, have written
    #[bpaf(command)]
    Logs {
        /// Go on until the service has stopped
        #[bpaf(short, long)]
        follow: bool,
        #[bpaf(external)]
        common: Common,
        #[bpaf(external)]
        name: String,
        /// An instance's index
        #[bpaf(positional::<String>("INDEX"), parse(values::count), optional)]
        index: Option<u64>,
    },
    /// Replace every instance, a few at a time
    #[bpaf(command)]
    Restart(#[bpaf(external(change))] Change, #[bpaf(external(name))] String),
    /// End every instance, and keep the description
    #[bpaf(command)]
    Stop(#[bpaf(external(change))] Change, #[bpaf(external(name))] String),
    /// Stop a service, and forget it
    #[bpaf(command)]
    Remove(#[bpaf(external(common))] Common, #[bpaf(external(name))] String),
}

fn name() -> impl bpaf::Parser<String> {
    bpaf::positional("NAME").help("The service's name")
}

#[derive(Bpaf)]
pub struct Change {
    /// Return once the change is complete; exit with 1 if an update halts
    #[bpaf(long)]
    wait: bool,
    #[bpaf(external)]
    common: Common,
}

pub fn run(command: Command, task_command: Vec<OsString>, sink: &mut Sink) -> Result<u8, Failure> {
    let text = match command {
        Command::Start { flags, change, name } => {
            let service = flags.into_service(name, task_command)?;
            return change.start(&service, sink);
        }
        Command::Apply { change, file } => {
            let service = Service::read(&file).map_err(|error| Failure::usage(plain(&error.to_string())))?;
            return change.start(&service, sink);
        }
        Command::Scale { change, name, instances } => {
            return change.make(|services| services.scale(&name, instances), sink);
        }
        Command::Restart(change, name) => return change.make(|services| services.restart(&name), sink),
        Command::Stop(change, name) => return change.make(|services| services.stop(&name), sink),
        Command::Logs { follow, common, name, index } => return logs(&common, &name, index, follow, sink),
        Command::List(common) => list::services(&connect(&common)?.list()?, common.json),
        Command::Status(common, name) => list::status(&connect(&common)?.status(&name)?, common.json),
        Command::Remove(common, name) => {
            connect(&common)?.remove(&name)?;
            return sink
                .say(&format!("service {name} is removed, and its instances are ending"))
                .map(|()| status::SUCCESS);
        }
    };
    sink.write(Stream::Stdout, text.as_bytes()).map(|()| status::SUCCESS)
}

fn connect(common: &Common) -> Result<Services, Failure> {
    common.connect("a service").map(Services::from)
}

impl Change {
    fn start(self, service: &Service, sink: &mut Sink) -> Result<u8, Failure> {
        let ask = Ask { needs: service.needs, pids: service.pids, on: service.on.clone() };
        let start = |services: &mut Services| {
            if ask.has_limits() {
                enforcement::warn(&[&ask], &services.agents()?, false);
            }
            services.start(service)
        };
        self.make(start, sink)
    }

    fn make(
        self,
        request: impl FnOnce(&mut Services) -> Result<ServiceInfo, Error>,
        sink: &mut Sink,
    ) -> Result<u8, Failure> {
        let mut services = connect(&self.common)?;
        let mut info = request(&mut services)?;
        sink.say(&outlook(&info))?;
        // An update ends a halt, so this change is none, and the halt is not its failure.
        let was_halted = info.state == ServiceState::Halted;
        let is_done =
            |info: &ServiceInfo| has_settled(info) && (!was_halted || info.running == info.instances);
        if self.wait && !is_done(&info) {
            info = wait(&mut services, &info, is_done, sink)?;
            sink.say(&match info.state {
                ServiceState::Halted if was_halted => {
                    format!("service {} has {} running, of its last good version", info.name, info.running)
                }
                _ => outlook(&info),
            })?;
        }
        if self.common.json {
            sink.write(Stream::Stdout, list::status(&info, true).as_bytes())?;
        }
        Ok(if self.wait && info.state == ServiceState::Halted && !was_halted {
            status::TASK_FAILED
        } else {
            status::SUCCESS
        })
    }
}

/// Where a service stands, and what happens next.
fn outlook(info: &ServiceInfo) -> String {
    let ServiceInfo { name, version, instances, running, .. } = info;
    let count = format!("{instances} instance{}", if *instances == 1 { "" } else { "s" });
    let note = if info.note.is_empty() { String::new() } else { format!(": {}", plain(&info.note)) };
    let watch = format!("`kaon service status {name}` shows how far it is");
    match info.state {
        ServiceState::Deploying if running > instances => {
            format!("service {name} is going down from {running} to {count}{note}; {watch}")
        }
        ServiceState::Deploying => {
            format!("service {name} is starting, with {running} of {count} running{note}; {watch}")
        }
        ServiceState::Updating => format!("service {name} is updating to version {version}{note}; {watch}"),
        ServiceState::Running => format!("service {name} runs version {version}, with {count}"),
        ServiceState::Halted => format!(
            "service {name} has halted its update{note}; {running} of {count} running\n  hint: see `kaon service logs {name}`, and then start, \
             apply or restart it again"
        ),
        ServiceState::Stopped => {
            let state = if has_settled(info) { "is stopped" } else { "is stopping" };
            format!("service {name} {state}; `kaon service start {name}` resumes it")
        }
    }
}

fn wait(
    services: &mut Services,
    ServiceInfo { name, note, .. }: &ServiceInfo,
    is_done: impl Fn(&ServiceInfo) -> bool,
    sink: &mut Sink,
) -> Result<ServiceInfo, Failure> {
    services.set_patience(LONG_PATIENCE);
    let mut told = note.clone();
    loop {
        sink.flush()?;
        let info = services.wait(name, Some(Duration::from_secs(1)))?;
        if is_done(&info) {
            return Ok(info);
        } else if has_settled(&info) {
            std::thread::sleep(Duration::from_millis(50));
        }
        if let Some(obstacle) = obstacle(&info).filter(|obstacle| *obstacle != told) {
            sink.say(&plain(&format!("service {name} waits: {obstacle}")))?;
            told = obstacle;
        }
    }
}

fn logs(
    common: &Common,
    name: &str,
    index: Option<u64>,
    follows: bool,
    sink: &mut Sink,
) -> Result<u8, Failure> {
    let (mut services, mut printer) = (connect(common)?, LogPrinter::of_service(name, common.json));
    if follows {
        services.set_patience(LONG_PATIENCE);
    }
    let mut logs = Logs::open(&mut services, name, index, follows)?;
    while let Some(log) = logs.next(&mut services)? {
        printer.print(log, logs.is_ready(), sink)?;
    }
    Ok(printer.status())
}
