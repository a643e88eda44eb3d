//! The `kaon` command.

mod agent;
mod agent_table;
mod agents;
mod bench;
mod completions;
mod config;
mod daemon;
mod doctor;
mod drain;
mod dry_run;
mod embedded;
mod enforcement;
mod etcd;
mod failure;
mod help;
mod images;
mod jobs;
mod logs;
mod man;
mod master;
mod request;
mod run;
mod services;
mod sink;
mod table;
mod tag;
mod task_flags;
mod tokens;
mod trace;
mod usage;
mod values;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use bpaf::{Bpaf, ParseFailure, Parser};

use crate::failure::{Failure, status};
use crate::sink::Sink;
use crate::usage::{explain, verb_with_command};

/// A cluster scheduler for very short tasks.
///
///
/// Try it with nothing set up: kaon run --count 1000 -- echo hello world
#[derive(Bpaf)]
#[bpaf(options, version, fallback_to_usage)]
enum Command {
    Run(#[bpaf(external(run_command))] Box<run::Args>),
    Jobs(#[bpaf(external(jobs::command))] jobs::Command),
    /// Measure and compare commands, on cores of their own
    #[bpaf(command, usage("Usage: kaon bench [FLAGS] 'COMMAND'..."), footer(bench::EXAMPLES))]
    Bench(#[bpaf(external(bench::args))] bench::Args),
    /// Keep commands running: start, scale, update and stop services
    #[bpaf(command, fallback_to_usage)]
    Service(#[bpaf(external(services::command))] services::Command),
    /// Import, list and remove container images
    #[bpaf(command, fallback_to_usage)]
    Image(#[bpaf(external(images::command))] images::Command),
    /// Make, change, list and revoke users' tokens
    #[bpaf(command, fallback_to_usage)]
    Token(#[bpaf(external(tokens::command))] tokens::Command),
    /// List a cluster's agents
    #[bpaf(command)]
    Agents(#[bpaf(external(agents::args))] agents::Args),
    Drain(#[bpaf(external(drain::command))] drain::Command),
    /// Start a cluster's master
    #[bpaf(command, usage("Usage: kaon master [FLAGS]"))]
    Master(#[bpaf(external(master::args), map(Box::new))] Box<master::Args>),
    /// Start an agent, which runs a cluster's tasks on this host
    #[bpaf(command, usage("Usage: kaon agent [FLAGS]"))]
    Agent(#[bpaf(external(agent::args))] agent::Args),
    /// Move a cluster's state into etcd, and back it up
    #[bpaf(command, fallback_to_usage)]
    Etcd(#[bpaf(external(etcd::command))] etcd::Command),
    /// Check this host and its cluster, and say how to cure what is wrong
    #[bpaf(command)]
    Doctor(#[bpaf(external(request::common))] request::Common),
    /// Print the script that makes a shell complete kaon's commands and flags
    #[bpaf(command, footer(completions::EXAMPLES))]
    Completions(#[bpaf(external(completions::args))] completions::Args),
    /// Write a manual page for each command
    #[bpaf(command)]
    Man(#[bpaf(external(man::args))] man::Args),
}

fn run_command() -> impl Parser<Box<run::Args>> {
    let options = run::args().map(Box::new).to_options().descr("Run tasks and print their output");
    options.usage("Usage: kaon run [FLAGS] -- COMMAND [ARGUMENTS]").footer(run::EXAMPLES).command("run")
}

fn main() -> ExitCode {
    let mut words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    let outcome = match words.next().as_deref() {
        Some(kaon_agent::launcher::SUBCOMMAND) => agent::launch(),
        Some(kaon_agent::fetcher::SUBCOMMAND) => {
            kaon_agent::fetcher::run().map(|()| status::SUCCESS).map_err(Failure::usage)
        }
        Some(kaon_client::embedded::SUBCOMMAND) => embedded::serve(words.next()),
        Some(kaon_bench::runner::SUBCOMMAND) => bench::serve(words.next()),
        Some(completions::SUBCOMMAND) => completions::answer(&command()),
        _ => follow_arguments(),
    };
    ExitCode::from(outcome.unwrap_or_else(|failure| failure.or_its_cause().report()))
}

fn follow_arguments() -> Result<u8, Failure> {
    const WIDTH: usize = 100;
    let mut words: Vec<OsString> = std::env::args_os().skip(1).collect();
    // The task's command is cut off first. Otherwise the value of a misspelt flag is blamed for being one.
    let dashes = words.iter().position(|word| word == "--").filter(|_| verb_with_command(&words).is_some());
    let task_command = dashes.map(|at| words.drain(at..).skip(1).collect()).unwrap_or_default();
    // bpaf takes a negative number for a flag.
    let is_negative = |word: &OsString| matches!(word.as_encoded_bytes(), [b'-', b'0'..=b'9', ..]);
    let is_bare_flag = |word: &OsString| {
        word.to_str().is_some_and(|it| it.len() > 2 && it.starts_with("--") && !it.contains('='))
    };
    while let Some(at) = words.windows(2).position(|pair| is_bare_flag(&pair[0]) && is_negative(&pair[1])) {
        let value = words.remove(at + 1);
        words[at].extend(["=".as_ref(), value.as_os_str()]);
    }
    if words.first().is_some_and(|word| word == "bench") {
        bench::complete_switch(&mut words);
    }
    // Making every other command's parser would cost each run a millisecond.
    let is_run = words.first().is_some_and(|word| word == "run");
    let parser = if is_run { run_command().map(Command::Run).to_options() } else { command() };
    help::make_flag(&mut words, &parser);
    match parser.run_inner(bpaf::Args::from(&words[..]).set_name("kaon")) {
        Ok(Command::Run(args)) => run::run(*args, task_command),
        Ok(Command::Jobs(command)) => Sink::with(|sink| jobs::run(command, task_command, sink)),
        Ok(Command::Bench(args)) => Sink::with(|sink| bench::run(args, sink)),
        Ok(Command::Service(command)) => Sink::with(|sink| services::run(command, task_command, sink)),
        Ok(Command::Image(command)) => Sink::with(|sink| images::run(command, sink)),
        Ok(Command::Token(command)) => Sink::with(|sink| tokens::run(command, sink)),
        Ok(Command::Agents(args)) => agents::list(args),
        Ok(Command::Drain(command)) => Sink::with(|sink| drain::run(command, sink)),
        Ok(Command::Master(args)) => master::serve(*args),
        Ok(Command::Agent(args)) => agent::serve(args),
        Ok(Command::Etcd(command)) => Sink::with(|sink| etcd::run(command, sink)),
        Ok(Command::Doctor(args)) => Sink::with(|sink| doctor::run(args, sink)),
        Ok(Command::Completions(args)) => completions::print_script(args),
        Ok(Command::Man(args)) => man::write(args, &command()),
        Err(ParseFailure::Stderr(complaint)) => {
            Err(explain(format!("{complaint:0$}", usize::from(u16::MAX)), &words, dashes.is_some()))
        }
        Err(ParseFailure::Stdout(page, _)) => {
            help::check_commands(&words, &parser)?;
            let text = format!("{page:WIDTH$}");
            // Scripts and packagers expect a program's name before its version.
            let text =
                text.strip_prefix("Version: ").map_or(text.clone(), |version| format!("kaon {version}"));
            let _ = write!(std::io::stdout(), "{text}");
            Ok(status::SUCCESS)
        }
        Err(ParseFailure::Completion(_)) => Ok(status::SUCCESS),
    }
}
