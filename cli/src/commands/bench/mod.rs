//! `kaon bench`: times commands and compares them.
//!
//! The flags make one comparison for each combination of parameters ([`plans`]). Each comparison is a task with whole
//! cores to itself ([`collect`]). That task is the [`runner`], which returns raw measurements. The [`report`] computes
//! the statistics and prints them.

mod args;
mod collect;
mod plans;
mod report;
pub mod runner;
mod shell;
mod template;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use kaon_client::Stream;

pub use self::args::{BenchArgs, EXAMPLES, bench_args};
use self::report::baseline::Baseline;
use self::report::format::place;
use self::report::{BenchReport, export, terminal};
pub use self::shell::fill_bare_shell_flag;
use crate::failure::{Failure, status};
use crate::output::sink::{Sink, escape_control};

pub fn run(args: BenchArgs, sink: &mut Sink) -> Result<u8, Failure> {
    // Ctrl-C exits at once. That cancels the jobs, and there is no partial result worth printing.
    let always = Arc::new(AtomicBool::new(true));
    signal_hook::flag::register_conditional_shutdown(libc::SIGINT, status::INTERRUPTED.into(), always)
        .map_err(Failure::cluster)?;
    args.check()?;
    let comparisons = plans::comparisons(&args)?;
    let baseline =
        args.regression.baseline.as_deref().map(|path| Baseline::load(path, &comparisons)).transpose()?;
    let outcomes = collect::measure(&args.place, &comparisons)?;
    let report = BenchReport::new(&comparisons, outcomes, baseline.as_ref(), args.regression.fail_above);

    let exported = args.exports.write(&report);
    let text = if args.exports.json { export::json(&report) } else { terminal::text(&report) };
    sink.write(Stream::Stdout, text.as_bytes())?;
    for failure in &report.failures {
        let lines: Vec<String> =
            failure.message.lines().map(|line| escape_control(&line.replace('\t', "    "))).collect();
        let place = escape_control(&place(failure.agent.as_deref(), &failure.parameters));
        sink.say(&format!("the benchmark{place} stopped: {}", lines.join("\n  ")))?;
    }
    let mut status = status::SUCCESS;
    for entry in &report.results {
        if let Some(ratio) = entry.ratio.as_ref().filter(|ratio| ratio.regression) {
            let place = place(Some(&entry.agent), &entry.parameters);
            sink.say(&escape_control(&format!(
                "regression{place}: `{}` {}",
                entry.command,
                ratio.sentence()
            )))?;
            status = status::REGRESSION;
        }
    }
    if let Some(refusal) = report.refusal {
        exported.or_else(|failure| sink.say(failure.message()))?;
        return Err(refusal);
    }
    exported.map(|()| if report.failures.is_empty() { status } else { status::TASK_FAILED })
}

/// The hidden subcommand that takes one comparison's measurements, as a task on an agent.
pub fn run_runner(plan: Option<String>) -> Result<u8, Failure> {
    let failed = |cause: &dyn std::fmt::Display| Failure::new(status::TASK_FAILED, cause);
    let record = runner::run(&plan.unwrap_or_default()).map_err(|error| failed(&error))?;
    let json = serde_json::to_vec(&record).map_err(|error| failed(&error))?;
    Sink::with(|sink| sink.write(Stream::Stdout, &json)).map(|()| status::SUCCESS)
}
