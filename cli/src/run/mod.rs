//! `kaon run`.

mod args;
mod printer;
mod progress;
mod spool;
mod tally;
mod watch;
mod writer;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use kaon_client::{AgentInfo, Client, Event, Outcome, Resources, Rest, Run, TaskResult, TaskState};

pub use self::args::{Args, EXAMPLES, args};
use self::printer::{Printer, Style};
use self::progress::{Standing, TICK};
use self::tally::Tally;
pub use self::tally::plain;
use self::watch::Watch;
use self::writer::Item;
use crate::failure::{Failure, status};
use crate::task_flags::Shape;
use crate::trace::Tracer;

/// With `--keep-order`, how many tasks may be issued beyond the oldest that is not printed.
const MOST_AHEAD: u64 = 65_536;

pub fn run(args: Args, command: Vec<OsString>) -> Result<u8, Failure> {
    let (started, options, output) = (Instant::now(), args.options()?, args.output);
    let tracer = args.tracer()?;
    let (mut job, shape) = args.into_job(command)?;
    job.traced |= tracer.is_some();
    let style = match shape.total {
        _ if output.json => Style::Json,
        Some(1) => Style::Live,
        _ => Style::Whole,
    };
    (job.live, job.most_ahead) = (style == Style::Live, output.keep_order.then_some(MOST_AHEAD));

    let mut client = Client::connect(&options)?;
    crate::enforcement::warn_if_lacking(&mut client, job.needs, job.pids)
        .map_err(|error| Failure::of_request(error, &options))?;
    crate::enforcement::check_embedded(&mut client, &job.on)?;
    let (needs, is_embedded, is_choosy) = (job.needs, client.is_embedded(), !job.on.is_empty());
    let mut run = client.run(job).map_err(|error| Failure::of_request(error, &options))?;
    let order = output.keep_order.then(|| shape.order.clone());
    let printer = Printer::new(style, order, run.remote()?).map_err(Failure::cluster)?;
    let watch = Watch::start(run.remote()?, printer.writer.state.clone()).map_err(Failure::cluster)?;
    let shows_bar = shape.total != Some(1) && !shape.is_typed && std::io::stderr().is_terminal();
    let (tally, next_tick, local_cpus) =
        (Tally::default(), shows_bar.then(|| started + TICK), options.local_cpus);
    let mut view = View {
        watch,
        printer,
        next_tick,
        tally,
        style,
        shape,
        needs,
        is_embedded,
        local_cpus,
        started,
        tracer,
        is_choosy,
    };
    let outcome = view.follow(&mut run);
    drop(run);
    drop(client);
    // Whatever ended the run, the output of the tasks that finished is not lost.
    view.printer.print_the_rest();
    let outcome = view.printer.writer.finish().and(outcome);
    if let Some(tracer) = view.tracer {
        let _ = std::io::Write::write_all(&mut std::io::stderr(), tracer.finish(output.json)?.as_bytes());
    }
    outcome
}

/// What the user sees of a run.
struct View {
    watch: Arc<Watch>,
    printer: Printer,
    /// When the progress bar is next drawn, if there is one.
    next_tick: Option<Instant>,
    tally: Tally,
    style: Style,
    shape: Shape,
    needs: Resources,
    is_embedded: bool,
    local_cpus: Option<u32>,
    started: Instant,
    tracer: Option<Tracer>,
    /// Whether it has conditions on its agents.
    is_choosy: bool,
}

impl View {
    fn follow(&mut self, run: &mut Run<'_>) -> Result<u8, Failure> {
        loop {
            while let Some(event) = run.ready_event().map_err(|error| self.cut_short(error))? {
                match event {
                    Event::Output(chunk) => self.printer.on_output(&chunk)?,
                    Event::Finished(result) => self.on_result(result)?,
                    Event::Unfit(nearest) => self.on_unfit(run.job().0, nearest)?,
                    Event::Notice(message) => self.printer.writer.say(tally::plain(&message)),
                    Event::Ended(rest) => return self.on_end(*rest),
                    _ => {}
                }
            }
            self.tick(run.total());
            self.printer.writer.flush();
            if self.printer.writer.state.has_failed.load(Ordering::Acquire) {
                return Ok(status::TASK_FAILED);
            }
            run.advance(self.printer.printed);
            run.hold(self.printer.writer.is_behind());
            run.wait(self.next_tick).map_err(|error| self.cut_short(error))?;
        }
    }

    fn tick(&mut self, total: Option<u64>) {
        let Some(now) = self.next_tick.and_then(|due| Some(Instant::now()).filter(|&now| now >= due)) else {
            return;
        };
        self.next_tick = Some(now + TICK);
        let (finished, unsuccessful) = (self.tally.finished(), self.tally.unsuccessful());
        let standing =
            Standing { finished, unsuccessful, total: self.shape.total.or(total), took: now - self.started };
        self.printer.writer.push(Item::Progress(standing));
    }

    fn on_result(&mut self, result: TaskResult) -> Result<(), Failure> {
        self.tally.add(&result);
        self.tracer.iter_mut().try_for_each(|tracer| tracer.add(&result))?;
        if result.report.outcome == Outcome::Canceled && result.report.attempt == 0 {
            return Ok(());
        }
        let remark =
            (self.style != Style::Json).then(|| self.tally.remark(&result, self.shape.is_bare)).flatten();
        self.printer.on_result(result, remark)
    }

    fn on_unfit(&mut self, job: u64, nearest: Option<AgentInfo>) -> Result<(), Failure> {
        let needs = self.needs;
        let words = match nearest {
            // Its agent is about to join.
            None if self.is_embedded => return Ok(()),
            None if self.is_choosy => {
                format!(
                    "job {job} waits, because no agent that is up meets --on\n  hint: `kaon agents` lists their labels"
                )
            }
            None => format!("job {job} waits, because no agent is up\n  hint: start one with `kaon agent`"),
            Some(AgentInfo { resources, .. }) if self.is_embedded => {
                let cause = format!("each task asks for {needs}, and the embedded agent has {resources}");
                return Err(Failure::usage(cause).hint(match self.local_cpus {
                    Some(cpus) if resources.mem_bytes >= needs.mem_bytes => {
                        format!("-j {cpus} gives it that many cpus; raise -j, or lower --cpus")
                    }
                    _ => "lower --cpus or --mem; -j N gives the agent N cpus".into(),
                }));
            }
            Some(draining) if draining.resources.covers(needs) => format!(
                "job {job} waits, because {}\n  hint: `kaon undrain {}`, or start another agent",
                draining.why_unfit("task", needs),
                draining.name
            ),
            Some(AgentInfo { name, resources, .. }) => format!(
                "job {job} can't run on any agent\n  each task asks for {needs}; the largest agent, {name}, has \
                 {resources}\n  hint: lower --cpus, --mem or --resource, or start a larger agent; the job stays queued"
            ),
        };
        self.printer.writer.say(words);
        Ok(())
    }

    fn on_end(&mut self, mut rest: Rest) -> Result<u8, Failure> {
        if self.style == Style::Json && rest.outcome() != Outcome::Canceled {
            while !self.printer.writer.state.has_failed.load(Ordering::Acquire)
                && self.watch.canceled().is_none()
                && let Some(result) = rest.next()
            {
                self.on_result(result)?;
                self.printer.writer.flush();
            }
        }
        self.tally.add_many(TaskState::after(rest.outcome()), rest.discard());
        self.printer.print_the_rest();
        let status = match self.watch.canceled() {
            Some(status::READER_LEFT) if self.tally.unsuccessful() > 0 => return Ok(status::READER_LEFT),
            Some(status::INTERRUPTED) => status::INTERRUPTED,
            _ => self.tally.status(self.shape.is_bare),
        };
        if rest.left_input_unread() && rest.outcome() != Outcome::Canceled {
            self.printer.writer.say("the job has ended, so the rest of its input was not read");
        }
        if !self.shape.is_bare && (status != status::SUCCESS || std::io::stderr().is_terminal()) {
            self.printer.writer.say(self.tally.summary(self.started.elapsed()));
        }
        rest.take_input_error().map_or(Ok(status), |error| {
            Err(Failure::usage(format!("{error}\n  the lines before it were run, and none after it")))
        })
    }

    fn cut_short(&self, error: kaon_client::Error) -> Failure {
        let so_far = self.tally.summary(self.started.elapsed());
        Failure::cluster(format!("{error}\n  the job is canceled, after {so_far}"))
    }
}
