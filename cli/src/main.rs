//! The `kaon` command.

mod agent;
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
mod values;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use bpaf::{Bpaf, ParseFailure};

use crate::failure::{Failure, status};
use crate::sink::Sink;

/// A cluster scheduler for very short tasks.
///
///
/// Try it with nothing set up: kaon run --count 1000 -- echo hello world
#[derive(Bpaf)]
#[bpaf(options, version, fallback_to_usage)]
enum Command {
    /// Run tasks and print their output
    #[bpaf(command, usage("Usage: kaon run [FLAGS] -- COMMAND [ARGUMENTS]"), footer(run::EXAMPLES))]
    Run(#[bpaf(external(run::args), map(Box::new))] Box<run::Args>),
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
    if words.first().is_some_and(|word| word == "help") {
        words.remove(0);
        words.push("--help".into());
    }
    // bpaf takes a negative number for a flag.
    let is_negative = |word: &OsString| matches!(word.as_encoded_bytes(), [b'-', b'0'..=b'9', ..]);
    let is_bare_flag = |word: &OsString| {
        word.to_str().is_some_and(|it| it.len() > 2 && it.starts_with("--") && !it.contains('='))
    };
    while let Some(at) = words.windows(2).position(|pair| is_bare_flag(&pair[0]) && is_negative(&pair[1])) {
        let value = words.remove(at + 1);
        words[at].extend(["=".as_ref(), value.as_os_str()]);
    }
    match command().run_inner(bpaf::Args::from(&words[..]).set_name("kaon")) {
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
            if let Some(failure) = misplaced(&words) {
                return Err(failure);
            }
            let failure = Failure::usage(with_flag(format!("{complaint:0$}", usize::from(u16::MAX)), &words));
            Err(failure.hint(match verb_with_command(&words) {
                Some(verb) if dashes.is_none() => {
                    format!("put the command after --, as in: kaon {verb} -- echo hello")
                }
                Some("run" | "submit") if words.iter().any(|word| word == "-P" || word == "-k") => {
                    "the -P of xargs is -j here, and the -k of parallel is --keep-order".into()
                }
                _ => "add --help to see what this command takes".into(),
            }))
        }
        Err(ParseFailure::Stdout(help, _)) => {
            let text = format!("{help:WIDTH$}");
            // Scripts and packagers expect a program's name before its version.
            let text =
                text.strip_prefix("Version: ").map_or(text.clone(), |version| format!("kaon {version}"));
            let _ = write!(std::io::stdout(), "{text}");
            Ok(status::SUCCESS)
        }
        Err(ParseFailure::Completion(_)) => Ok(status::SUCCESS),
    }
}

/// How the words begin, if a task's command follows them.
fn verb_with_command(words: &[OsString]) -> Option<&'static str> {
    match words {
        [verb, ..] if verb == "run" => Some("run"),
        [verb, ..] if verb == "submit" => Some("submit"),
        [noun, verb, ..] if noun == "service" && verb == "start" => Some("service start NAME"),
        _ => None,
    }
}

/// For a word that belongs elsewhere, bpaf would suggest a flag that only looks like it.
fn misplaced(words: &[OsString]) -> Option<Failure> {
    let verb = verb_with_command(words)?;
    let words = Vec::from_iter(words.iter().map(|word| word.to_string_lossy()));
    // Without `--`, later words may be the flags of a task's command.
    let is_value = |at: usize| words[at].starts_with('-') || words[at - 1].starts_with('-');
    let start = verb.split(' ').count();
    let end = (start..words.len()).find(|&at| !is_value(at)).map_or(words.len(), |at| at + 1);
    (start..end).find_map(|at| {
        let word = words[at].split('=').next()?;
        let cure: String = match (verb, word) {
            (_, "--gpu" | "--gpus" | "--gres") => "ask for GPUs as in --resource gpu=1".into(),
            ("submit", "--joblog" | "--resume") => {
                "only `kaon run` takes it; the master keeps a submitted job's results, for `kaon results` and `kaon retry`".into()
            }
            ("submit", "--keep-order" | "--tag" | "--direct" | "--local" | "--trace") => "only `kaon run` takes it".into(),
            ("service start NAME", "--count" | "--array" | "--each-agent" | "-j") => "a service has --instances".into(),
            ("service start NAME", "--clean-env") => "a service inherits no variables anyway".into(),
            ("service start NAME", "--send") => "a service takes its files from an --image, or from its agents' disks".into(),
            ("service start NAME", "--timeout" | "--retries" | "--max-failures" | "--at-most-once") => {
                "a service is restarted for ever; see --backoff and the --health flags".into()
            }
            ("service start NAME", "--priority" | "--exclusive" | "--after") => "only `kaon run` and `kaon submit` take it".into(),
            ("run", "--file") => "a graph goes to `kaon submit --file`; for a task on each line, use --lines".into(),
            ("run" | "submit", _) if word.ends_with(".toml") && !is_value(at) => {
                format!("for a graph, write: kaon submit --file {word}")
            }
            _ => return None,
        };
        Some(Failure::usage(format!("`{word}` is not expected here")).hint(cure))
    })
}

/// bpaf quotes a value that it can't parse, and doesn't say whose it is.
fn with_flag(complaint: String, words: &[OsString]) -> String {
    let Some((value, cure)) =
        complaint.strip_prefix("couldn't parse `").and_then(|rest| rest.rsplit_once("`: "))
    else {
        return complaint;
    };
    let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
    let mut flags =
        words.iter().enumerate().filter(|(_, word)| word.starts_with('-')).filter_map(|(at, word)| {
            let joined = word.strip_suffix(value).filter(|flag| flag.ends_with('=') || flag.len() == 2);
            words.get(at + 1).filter(|next| *next == value).map(|_| &**word).or(joined)
        });
    match (flags.next(), flags.next()) {
        (Some(flag), None) => format!("{} can't be `{value}`: {cure}", flag.trim_end_matches('=')),
        _ => complaint.clone(),
    }
}
