//! `kaon run`.

mod args;
mod json;
mod lines;
mod printer;
mod progress;
mod spool;
mod tally;
mod watch;

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use kaon_client::{AgentInfo, Client, Event, Outcome, Resources, Rest, Run, TaskResult, TaskState};

use self::args::Shape;
pub use self::args::{Args, EXAMPLES, args};
use self::printer::{Printer, Style};
use self::progress::Progress;
use self::tally::Tally;
use self::watch::Watch;
use crate::failure::{Failure, status};

/// With `--keep-order`, how many tasks may be issued beyond the oldest that is not printed.
const MOST_AHEAD: u64 = 65_536;

pub fn run(args: Args) -> Result<u8, Failure> {
    let (started, options, output) = (Instant::now(), args.options(), args.output);
    let (mut job, shape) = args.into_job()?;
    let style = match shape.total {
        _ if output.json => Style::Json,
        Some(1) => Style::Live,
        _ => Style::Whole,
    };
    (job.live, job.most_ahead) = (style == Style::Live, output.keep_order.then_some(MOST_AHEAD));

    let mut client = Client::connect(&options)?;
    let (needs, is_embedded) = (job.needs, client.is_embedded());
    let mut run = client.run(job)?;
    let mut view = View {
        watch: Watch::start(run.canceler()?).map_err(Failure::cluster)?,
        printer: Printer::new(style, output.keep_order.then(|| shape.order.clone())),
        progress: Progress::new(shape.total != Some(1), started),
        tally: Tally::default(),
        style,
        shape,
        needs,
        is_embedded,
        started,
    };
    let outcome = view.follow(&mut run);
    // Whatever ended the run, the output of the tasks that finished is not lost.
    let flushed = view.printer.print_the_rest().and_then(|()| view.printer.sink.flush());
    outcome.and_then(|status| flushed.map(|()| status))
}

/// What the user sees of a run.
struct View {
    watch: Arc<Watch>,
    printer: Printer,
    progress: Progress,
    tally: Tally,
    style: Style,
    shape: Shape,
    needs: Resources,
    is_embedded: bool,
    started: Instant,
}

impl View {
    fn follow(&mut self, run: &mut Run<'_>) -> Result<u8, Failure> {
        loop {
            while let Some(event) = run.ready_event().map_err(|error| self.cut_short(error))? {
                match event {
                    Event::Output(chunk) => self.printer.on_output(&chunk)?,
                    Event::Finished(result) => self.on_result(result)?,
                    Event::Unfit(nearest) => self.on_unfit(run.job().0, nearest)?,
                    Event::Notice(message) => self.printer.sink.say(&tally::plain(&message))?,
                    Event::Ended(rest) => return self.on_end(*rest),
                    _ => {}
                }
            }
            self.printer.sink.flush()?;
            self.watch.has_printed.store(self.printer.sink.has_written_stdout, Ordering::Relaxed);
            self.progress.tick(&self.tally, self.shape.total.or(run.total()), &mut self.printer.sink);
            run.advance(self.printer.printed);
            run.wait(self.progress.next_tick).map_err(|error| self.cut_short(error))?;
        }
    }

    fn on_result(&mut self, result: TaskResult) -> Result<(), Failure> {
        self.tally.add(&result);
        if result.report.outcome == Outcome::Canceled && result.report.attempt == 0 {
            return Ok(());
        }
        let remark =
            (self.style != Style::Json).then(|| self.tally.remark(&result, self.shape.is_bare)).flatten();
        self.printer.on_result(result, remark)
    }

    fn on_unfit(&mut self, job: u64, nearest: Option<AgentInfo>) -> Result<(), Failure> {
        let needs = self.needs;
        match nearest {
            // Its agent is about to join.
            None if self.is_embedded => Ok(()),
            None => self.printer.sink.say(&format!("job {job} waits, because no agent is up\n  hint: start one with `kaon agent`")),
            Some(agent) if self.is_embedded => {
                let cause = format!("each task asks for {needs}, and the embedded agent has {}", agent.resources);
                Err(Failure::usage(cause).hint("lower --cpus or --mem; -j N gives the agent N cpus"))
            }
            Some(AgentInfo { name, resources, .. }) => self.printer.sink.say(&format!(
                "job {job} can't run on any agent\n  each task asks for {needs}; the largest agent, {name}, has {resources}\n  \
                 hint: lower --cpus or --mem, or start a larger agent; the job stays queued"
            )),
        }
    }

    fn on_end(&mut self, mut rest: Rest) -> Result<u8, Failure> {
        if self.style == Style::Json && rest.outcome() != Outcome::Canceled {
            rest.by_ref().try_for_each(|result| self.on_result(result))?;
        }
        self.tally.add_many(TaskState::after(rest.outcome()), rest.discard());
        self.printer.print_the_rest()?;
        let status = match self.watch.canceled() {
            Some(status::READER_LEFT) if self.tally.unsuccessful() > 0 => return Ok(status::READER_LEFT),
            Some(status::INTERRUPTED) => status::INTERRUPTED,
            _ => self.tally.status(self.shape.is_bare),
        };
        if rest.left_input_unread() && rest.outcome() != Outcome::Canceled {
            self.printer.sink.say("the job has ended, so the rest of its input was not read")?;
        }
        if !self.shape.is_bare && (status != status::SUCCESS || std::io::stderr().is_terminal()) {
            self.printer.sink.say(&self.tally.summary(self.started.elapsed()))?;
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
