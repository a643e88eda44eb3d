//! The `kaon` command.

mod agent;
mod agents;
mod daemon;
mod embedded;
mod failure;
mod master;
mod run;
mod sink;
mod values;

use std::io::Write;
use std::process::ExitCode;

use bpaf::{Bpaf, ParseFailure};

use crate::failure::{Failure, status};

/// A cluster scheduler for very short tasks.
///
///
/// Try it with nothing set up: kaon run --count 1000 -- echo hello world
#[derive(Bpaf)]
#[bpaf(options, version, fallback_to_usage)]
enum Command {
    /// Run tasks and print their output
    #[bpaf(command, footer(run::EXAMPLES))]
    Run(#[bpaf(external(run::args))] run::Args),
    /// List a cluster's agents
    #[bpaf(command)]
    Agents(#[bpaf(external(agents::args))] agents::Args),
    /// Start a cluster's master
    #[bpaf(command)]
    Master(#[bpaf(external(master::args))] master::Args),
    /// Start an agent, which runs a cluster's tasks on this host
    #[bpaf(command)]
    Agent(#[bpaf(external(agent::args))] agent::Args),
}

fn main() -> ExitCode {
    let mut words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    let outcome = match words.next().as_deref() {
        Some(kaon_agent::launcher::SUBCOMMAND) => agent::launch(words.next().unwrap_or_default()),
        Some(kaon_client::embedded::SUBCOMMAND) => embedded::serve(words.next()),
        _ => follow_arguments(),
    };
    ExitCode::from(outcome.unwrap_or_else(|failure| failure.report()))
}

fn follow_arguments() -> Result<u8, Failure> {
    const WIDTH: usize = 100;
    match command().run_inner(bpaf::Args::current_args()) {
        Ok(Command::Run(args)) => run::run(args),
        Ok(Command::Agents(args)) => agents::list(args),
        Ok(Command::Master(args)) => master::serve(args),
        Ok(Command::Agent(args)) => agent::serve(args),
        Err(ParseFailure::Stderr(complaint)) => {
            Err(Failure::usage(format!("{complaint:0$}", usize::from(u16::MAX)))
                .hint("--help lists what each command takes"))
        }
        Err(ParseFailure::Stdout(help, _)) => {
            let _ = write!(std::io::stdout(), "{help:WIDTH$}");
            Ok(status::SUCCESS)
        }
        Err(ParseFailure::Completion(_)) => Ok(status::SUCCESS),
    }
}
