//! The subcommands, with a module for each. This one parses the command line and calls the right module.

mod agent;
mod agents;
mod bench;
mod completions;
mod doctor;
mod drain;
mod embedded;
mod etcd;
mod exec;
mod image;
mod java_driver;
mod jobs;
mod man;
mod master;
mod ps;
mod run;
mod service;
mod token;
mod usage;

use std::ffi::OsString;
use std::io::Write;

use bpaf::{Bpaf, ParseFailure, Parser};

use crate::cluster::connect::{ClusterFlags, cluster_flags};
use crate::failure::{Failure, status};
use crate::flags::errors::{explain, is_exec, verb_with_command};
use crate::flags::help;
use crate::output::sink::{self, Sink};

/// The width that `--help` wraps at.
const HELP_WIDTH: usize = 100;

/// A cluster scheduler for very short tasks.
///
///
/// Try it, with nothing to set up: kaon run --count 1000 -- echo hello world
#[derive(Bpaf)]
#[bpaf(options, version, fallback_to_usage)]
enum CliCommand {
    Run(#[bpaf(external(run_command))] Box<run::RunArgs>),
    Jobs(#[bpaf(external(jobs::job_command))] jobs::JobCommand),
    /// List all that holds resources or waits for them: jobs, runs, pools, services and frameworks
    #[bpaf(command)]
    Ps(#[bpaf(external(ps::ps_args))] ps::PsArgs),
    /// Show the cpu time that was leased, by user, agent or day
    #[bpaf(command)]
    Usage(#[bpaf(external(usage::usage_args))] usage::UsageArgs),
    /// Run a command inside a running task of a submitted job
    #[bpaf(command, usage("Usage: kaon exec JOB INDEX -- COMMAND [ARGUMENTS]"), footer(exec::DETAILS))]
    Exec(#[bpaf(external(exec::job_exec_args))] exec::JobExecArgs),
    /// Benchmark and compare commands on dedicated cores
    #[bpaf(command, usage("Usage: kaon bench [FLAGS] 'COMMAND'..."), footer(bench::EXAMPLES))]
    Bench(#[bpaf(external(bench::bench_args))] bench::BenchArgs),
    /// Manage long-running services
    #[bpaf(command, fallback_to_usage)]
    Service(#[bpaf(external(service::service_command))] service::ServiceCommand),
    /// Import, list and remove container images
    #[bpaf(command, fallback_to_usage)]
    Image(#[bpaf(external(image::image_command))] image::ImageCommand),
    /// Create, update, list and revoke users' tokens
    #[bpaf(command, fallback_to_usage)]
    Token(#[bpaf(external(token::token_command))] token::TokenCommand),
    /// Show your token's name, role and limits
    #[bpaf(command)]
    Whoami(#[bpaf(external(cluster_flags))] ClusterFlags),
    /// List a cluster's agents, or remove a lost one
    #[bpaf(command)]
    Agents(#[bpaf(external(agents::agents_command))] agents::AgentsCommand),
    Drain(#[bpaf(external(drain::drain_command))] drain::DrainCommand),
    /// Start a cluster's master
    #[bpaf(command, usage("Usage: kaon master [FLAGS]"))]
    Master(#[bpaf(external(master::master_args), map(Box::new))] Box<master::MasterArgs>),
    /// Start an agent, which runs a cluster's tasks on this host
    #[bpaf(command, usage("Usage: kaon agent [FLAGS]"))]
    Agent(#[bpaf(external(agent::agent_args))] agent::AgentArgs),
    /// Import a cluster's state into etcd, or back it up
    #[bpaf(command, fallback_to_usage)]
    Etcd(#[bpaf(external(etcd::etcd_command))] etcd::EtcdCommand),
    /// Check this host and its cluster for problems, and suggest fixes
    #[bpaf(command)]
    Doctor(#[bpaf(external(cluster_flags))] ClusterFlags),
    /// Write the jar that lets Spark 3 and other Java frameworks for Mesos run without libmesos
    #[bpaf(command("java-driver"), footer(java_driver::EXAMPLES))]
    JavaDriver(#[bpaf(external(java_driver::java_driver_args))] java_driver::JavaDriverArgs),
    /// Print a shell's completion script
    #[bpaf(command, footer(completions::EXAMPLES))]
    Completions(#[bpaf(external(completions::completions_args))] completions::CompletionsArgs),
    /// Write a manual page for each command
    #[bpaf(command)]
    Man(#[bpaf(external(man::man_args))] man::ManArgs),
}

fn run_command() -> impl Parser<Box<run::RunArgs>> {
    let options = run::run_args().map(Box::new).to_options().descr("Run tasks and print their output");
    options
        .usage("Usage: kaon run [FLAGS] [--] COMMAND [ARGUMENTS] [::: INPUTS]")
        .footer(run::EXAMPLES)
        .command("run")
}

/// Runs what the command line asks for, and returns the exit status.
pub fn execute() -> Result<u8, Failure> {
    let mut words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    // kaon starts itself with these hidden subcommands. They skip the parser, and so are not in `--help`.
    match words.next().as_deref() {
        Some(kaon_agent::launcher::SUBCOMMAND) => agent::run_launcher(),
        Some(crate::daemon::successor::SUBCOMMAND) => agent::try_reload(),
        Some(kaon_mesos_agent::fetcher::SUBCOMMAND) => {
            kaon_mesos_agent::fetcher::run().map(|()| status::SUCCESS).map_err(Failure::usage)
        }
        Some(kaon_mesos_agent::app_sandbox::SUBCOMMAND) => {
            kaon_mesos_agent::app_sandbox::run(words.next()).map(|()| status::SUCCESS).map_err(Failure::usage)
        }
        Some(kaon_client::embedded::SUBCOMMAND) => embedded::serve(words.next()),
        Some(bench::runner::SUBCOMMAND) => bench::run_runner(words.next()),
        Some(man::REFERENCE_SUBCOMMAND) => sink::print(&man::reference(&cli_command())),
        Some(completions::SUBCOMMAND) => completions::answer(&cli_command()),
        _ => parse_and_run(std::env::args_os().skip(1).collect()),
    }
}

fn parse_and_run(mut words: Vec<OsString>) -> Result<u8, Failure> {
    let mut task_command = take_task_command(&mut words);
    if words.first().is_some_and(|word| word == "bench") {
        join_negative_values(&mut words);
        bench::normalize(&mut words)?;
    }
    // Building the parsers of all the other commands would add a millisecond to every `kaon run`.
    let is_run = words.first().is_some_and(|word| word == "run");
    let parser = if is_run { run_command().map(CliCommand::Run).to_options() } else { cli_command() };
    help::rewrite_help_command(&mut words, &parser);
    if task_command.is_none() && matches!(verb_with_command(&words), Some("run" | "submit")) {
        let asked = [words[0].clone(), "--help".into()];
        let help = || match parser.run_inner(&asked[..]) {
            Err(ParseFailure::Stdout(page, _)) => format!("{page:HELP_WIDTH$}"),
            _ => String::new(),
        };
        task_command = crate::flags::command::take(&mut words, help)?;
    }
    join_negative_values(&mut words);
    match parser.run_inner(bpaf::Args::from(&words[..]).set_name("kaon")) {
        Ok(parsed) => dispatch(parsed, task_command.unwrap_or_default()),
        Err(ParseFailure::Stderr(message)) => {
            Err(explain(help::unwrapped(&message), &words, task_command.is_some()))
        }
        Err(ParseFailure::Stdout(page, _)) => {
            help::check_commands(&words, &parser)?;
            let text = format!("{page:HELP_WIDTH$}");
            // Scripts and packagers expect a program's name before its version.
            let _ = match text.strip_prefix("Version: ") {
                Some(version) => write!(std::io::stdout(), "kaon {version}"),
                None => write!(std::io::stdout(), "{text}"),
            };
            Ok(status::SUCCESS)
        }
        Err(ParseFailure::Completion(_)) => Ok(status::SUCCESS),
    }
}

fn dispatch(parsed: CliCommand, task_command: Vec<OsString>) -> Result<u8, Failure> {
    match parsed {
        CliCommand::Run(args) => run::run(*args, task_command).map_err(Failure::offer_local),
        CliCommand::Jobs(command) => Sink::with(|sink| jobs::run(command, task_command, sink)),
        CliCommand::Exec(args) => Sink::with(|sink| exec::in_task(args, task_command, sink)),
        CliCommand::Bench(args) => Sink::with(|sink| bench::run(args, sink)).map_err(Failure::offer_local),
        CliCommand::Service(command) => Sink::with(|sink| service::run(command, task_command, sink)),
        CliCommand::Image(command) => Sink::with(|sink| image::run(command, sink)),
        CliCommand::Token(command) => Sink::with(|sink| token::run(command, sink)),
        CliCommand::Ps(args) => Sink::with(|sink| ps::run(args, sink)),
        CliCommand::Usage(args) => Sink::with(|sink| usage::run(args, sink)),
        CliCommand::Whoami(args) => Sink::with(|sink| token::whoami(&args, sink)),
        CliCommand::Agents(command) => Sink::with(|sink| agents::run(command, sink)),
        CliCommand::Drain(command) => Sink::with(|sink| drain::run(command, sink)),
        CliCommand::Master(args) => master::serve(*args),
        CliCommand::Agent(args) => agent::serve(args),
        CliCommand::Etcd(command) => Sink::with(|sink| etcd::run(command, sink)),
        CliCommand::Doctor(args) => Sink::with(|sink| doctor::run(args, sink)),
        CliCommand::JavaDriver(args) => java_driver::write(args),
        CliCommand::Completions(args) => completions::print_script(args),
        CliCommand::Man(args) => man::write(args, &cli_command()),
    }
}

/// Removes `--` and the task's command after it. If bpaf saw that command, it would mistake the value of a misspelt flag
/// for its start, and report the wrong error.
fn take_task_command(words: &mut Vec<OsString>) -> Option<Vec<OsString>> {
    if !is_exec(words) {
        verb_with_command(words)?;
    }
    let dashes = words.iter().position(|word| word == "--")?;
    Some(words.drain(dashes..).skip(1).collect())
}

/// Rewrites `--priority -1` as `--priority=-1`, because bpaf takes a negative number for a flag.
fn join_negative_values(words: &mut Vec<OsString>) {
    // `-0` is the short form of `--null`.
    let is_negative = |word: &OsString| {
        matches!(word.as_encoded_bytes(), [b'-', b'1'..=b'9', ..] | [b'-', b'0', b'.' | b'0'..=b'9', ..])
    };
    let is_bare_flag = |word: &OsString| {
        word.to_str().is_some_and(|it| it.len() > 2 && it.starts_with("--") && !it.contains('='))
    };
    while let Some(at) = words.windows(2).position(|pair| is_bare_flag(&pair[0]) && is_negative(&pair[1])) {
        let value = words.remove(at + 1);
        words[at].extend(["=".as_ref(), value.as_os_str()]);
    }
}
