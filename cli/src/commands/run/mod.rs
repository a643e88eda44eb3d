//! `kaon run`: its [`args`](mod@args) make a [`plan`] of jobs, which a [`view`] follows to their end.

mod args;
mod joblog;
mod live;
mod plan;
mod printer;
mod progress;
mod remotes;
mod spool;
mod stdin;
mod tally;
mod view;
mod watch;
mod writer;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::time::Instant;

use kaon_client::Client;

pub use self::args::{Args, EXAMPLES, args};
use self::joblog::Joblog;
use self::plan::{Part, Plan};
use self::printer::{Printer, Style};
use self::progress::TICK;
use self::remotes::Remotes;
use self::tally::Tally;
use self::view::View;
use self::watch::Watch;
use crate::cluster::agent_checks;
use crate::cluster::enforcement::{self, Ask};
use crate::failure::{Failure, status};
use crate::output::sink::{self, Sink};

/// With `--keep-order`, how many tasks may be issued beyond the oldest that is not printed.
const MOST_AHEAD: u64 = 65_536;

pub fn run(args: Args, command: Vec<OsString>) -> Result<u8, Failure> {
    let (started, options, output) = (Instant::now(), args.options()?, args.output);
    let (tracer, done, is_direct) = (args.tracer()?, args.successes()?, args.is_direct());
    let (joblog, name, no_stdin) = (args.joblog.clone(), args.name.clone(), args.no_stdin);
    // The inputs may be what those jobs make.
    if !args.is_dry() && !crate::commands::jobs::after::wait(args.after.clone(), &options)? {
        return Ok(status::TASK_FAILED);
    }
    let (job, mut shape, recipe) = args.into_recipe(command)?;
    let joblog = joblog.filter(|_| !shape.is_dry).map(|path| Joblog::open(&path)).transpose()?;
    let (ask, kill_grace, has_retries) = (Ask::of(&job), job.kill_grace, job.retries > 0);
    let mut client = shape.is_on_each_agent.then(|| Client::connect(&options)).transpose()?;
    let mut plan = match &mut client {
        Some(client) => Plan::on_each_agent(&job, &recipe, &done, &mut shape, client)?,
        None => Plan::of_job(job, &recipe, &done, &mut shape)?,
    };
    if let Some(count) = plan.resumed {
        sink::warn(&format!("tasks that succeeded earlier are skipped: {count}"));
    } else if !done.is_empty() {
        sink::warn("no task is skipped: none has the input or index of a success in the joblog");
    }
    drop(done);
    if shape.is_dry {
        let mut jobs = plan.parts.into_iter().map(|part| part.job);
        return Sink::with(|sink| {
            jobs.try_fold(status::SUCCESS, |_, job| crate::output::dry_run::print(job, output.json, sink))
        });
    }
    let style = match shape.total {
        _ if output.json => Style::Json,
        Some(1) if !output.tag => Style::Live,
        _ => Style::Whole,
    };
    for Part { job, .. } in &mut plan.parts {
        (job.traced, job.direct) = (job.traced || tracer.is_some(), is_direct);
        (job.live, job.most_ahead) = (style == Style::Live, output.keep_order.then_some(MOST_AHEAD));
        if shape.is_single && !no_stdin {
            job.stdin = stdin::for_task().map_err(kaon_client::Error::Stdin)?;
        }
    }

    let mut client = client.map_or_else(|| Client::connect(&options), Ok)?;
    if ask.has_limits() {
        let agents =
            agent_checks::joined(&mut client).map_err(|error| Failure::of_request(error, &options))?;
        enforcement::warn(&[&ask], &agents, client.is_embedded());
    }
    let (order, remotes) = (output.keep_order.then(|| shape.order.clone()), Remotes::default());
    let printer = Printer::new(style, has_retries, order, remotes.clone()).map_err(Failure::cluster)?;
    let shows_bar = shape.total != Some(1) && !shape.is_typed && std::io::stderr().is_terminal();
    let mut view = View {
        watch: Watch::new(printer.writer.state.clone(), kill_grace.unwrap_or_default()),
        remotes,
        printer,
        next_tick: shows_bar.then(|| started + TICK),
        tally: Tally::default(),
        style,
        shape,
        needs: ask.needs,
        is_embedded: client.is_embedded(),
        local_cpus: options.local_cpus,
        started,
        tracer,
        is_tagged: output.tag,
        joblog,
        name,
        given_up: None,
    };
    let outcome = view.follow_plan(plan, client, &options);
    // Whatever ended the run, the output of the tasks that finished is not lost.
    view.printer.print_the_rest();
    let logged = view.joblog.as_mut().map_or(Ok(()), Joblog::flush);
    let outcome = view.printer.writer.finish().and(logged).and(outcome);
    if let Some(tracer) = view.tracer {
        let _ = std::io::Write::write_all(&mut std::io::stderr(), tracer.finish(output.json)?.as_bytes());
    }
    outcome
}
