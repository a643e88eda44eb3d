//! `kaon bench`.

mod args;
mod baseline;
mod collect;
mod export;
mod plans;
mod report;
pub mod runner;
mod shell;
mod template;
mod terminal;
mod units;
mod warnings;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use kaon_client::Stream;

pub use self::args::{Args, EXAMPLES, args};
use self::baseline::Baseline;
use self::report::Report;
pub use self::shell::complete_switch;
use self::warnings::place;
use crate::failure::{Failure, status};
use crate::output::sink::{Sink, plain};

pub fn run(args: Args, sink: &mut Sink) -> Result<u8, Failure> {
    // The end of this process cancels its jobs, and there is nothing half done that is worth printing.
    let at_once = Arc::new(AtomicBool::new(true));
    signal_hook::flag::register_conditional_shutdown(libc::SIGINT, status::INTERRUPTED.into(), at_once)
        .map_err(Failure::cluster)?;
    args.check()?;
    let comparisons = plans::comparisons(&args)?;
    let baseline =
        args.gate.baseline.as_deref().map(|path| Baseline::load(path, &comparisons)).transpose()?;
    let outcomes = collect::measure(&args.place, &comparisons)?;
    let report = Report::new(&comparisons, outcomes, baseline.as_ref(), args.gate.fail_above);

    let exported = args.exports.write(&report);
    let text = if args.exports.json { export::json(&report) } else { terminal::text(&report) };
    sink.write(Stream::Stdout, text.as_bytes())?;
    for failure in &report.failures {
        let lines: Vec<String> =
            failure.message.lines().map(|line| plain(&line.replace('\t', "    "))).collect();
        let place = plain(&place(failure.agent.as_deref(), &failure.parameters));
        sink.say(&format!("the benchmark{place} stopped: {}", lines.join("\n  ")))?;
    }
    let mut status = status::SUCCESS;
    for entry in &report.results {
        if let Some(ratio) = entry.ratio.as_ref().filter(|ratio| ratio.regression) {
            let place = place(Some(&entry.agent), &entry.parameters);
            sink.say(&plain(&format!("regression{place}: `{}` {}", entry.command, ratio.sentence())))?;
            status = status::REGRESSION;
        }
    }
    if let Some(refusal) = report.refusal {
        exported.or_else(|failure| sink.say(failure.message()))?;
        return Err(refusal);
    }
    exported.map(|()| if report.failures.is_empty() { status } else { status::TASK_FAILED })
}

/// The task that takes a comparison's measurements.
pub fn serve(plan: Option<String>) -> Result<u8, Failure> {
    let failed = |cause: &dyn std::fmt::Display| Failure::new(status::TASK_FAILED, cause);
    let record = runner::run(&plan.unwrap_or_default()).map_err(|error| failed(&error))?;
    let json = serde_json::to_vec(&record).map_err(|error| failed(&error))?;
    Sink::with(|sink| sink.write(Stream::Stdout, &json)).map(|()| status::SUCCESS)
}
