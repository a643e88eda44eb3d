//! The commands of a detached job's life.

pub mod after;
mod causes;
mod list;
mod outlook;
mod output;
mod sheet;
mod submit;

use std::ffi::OsString;
use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::detached::{Changes, Files, JobRef, Jobs, Results};
use kaon_client::{Constraint, JobId, JobState, Range, Stream};

use self::output::Listing;
use crate::cluster::connect::{Common, LONG_PATIENCE, common};
use crate::failure::{Failure, status};
use crate::flags::values;
use crate::output::sink::{Sink, plain};

#[derive(Bpaf)]
pub enum Command {
    /// Hand tasks to the master, which stores them, and print the job's id
    #[bpaf(command, usage("Usage: kaon submit [FLAGS] (-- COMMAND [ARGUMENTS] | --file JOB.toml)"))]
    Submit(#[bpaf(external(submit::args), map(Box::new))] Box<submit::Args>),
    /// List the jobs that were submitted
    #[bpaf(command)]
    Jobs {
        /// List the steps of this graph
        #[bpaf(long, argument("JOB"))]
        steps: Option<JobRef>,
        #[bpaf(external)]
        common: Common,
    },
    /// Say where a job stands
    #[bpaf(command)]
    Status(#[bpaf(external(one))] One),
    /// Say what a job waits for or why it failed, and what would change that
    #[bpaf(command)]
    Explain(#[bpaf(external(one))] One),
    /// Wait for a job's end; exit with 0 if every task succeeded
    #[bpaf(command)]
    Wait(#[bpaf(external(one))] One),
    /// List the results of a job's finished tasks
    #[bpaf(command)]
    Results {
        /// As a table for a spreadsheet, with the input's columns beside each result
        #[bpaf(long)]
        csv: bool,
        /// Only those that did not succeed
        #[bpaf(long)]
        failed: bool,
        /// List the tasks that a job gave up on, even if they are over a million
        #[bpaf(long)]
        all: bool,
        #[bpaf(external)]
        one: One,
    },
    /// Print the output of a job, or of one task
    #[bpaf(command)]
    Logs {
        /// Go on until it has ended
        #[bpaf(short, long)]
        follow: bool,
        /// Start each line with its task's input and a tab
        #[bpaf(long)]
        tag: bool,
        #[bpaf(external)]
        one: One,
        /// A task's index
        #[bpaf(positional::<String>("INDEX"), parse(values::count), optional)]
        index: Option<u64>,
    },
    /// Say where the time of a job's finished tasks went
    #[bpaf(command)]
    Trace {
        /// Also write a timeline, which ui.perfetto.dev opens
        #[bpaf(long, argument::<std::path::PathBuf>("FILE"), parse(values::file_to_write), optional)]
        out: Option<std::path::PathBuf>,
        #[bpaf(external)]
        one: One,
    },
    /// List the running tasks of submitted jobs, or say where some stand
    #[bpaf(command)]
    Tasks {
        #[bpaf(external)]
        common: Common,
        /// A job's id or name, or `last` [default: all]
        #[bpaf(positional("JOB"))]
        job: Option<JobRef>,
        /// Indexes, such as 1-100:2,200 [default: those that run]
        #[bpaf(positional::<String>("LIST"), parse(values::ranges), optional)]
        indexes: Option<Vec<Range>>,
    },
    /// End a job's running tasks, and start no more
    #[bpaf(command)]
    Cancel(#[bpaf(external(one))] One),
    /// Run again every task of a job that did not succeed
    #[bpaf(command)]
    Retry {
        /// The memory that each task needs from now on
        #[bpaf(long, argument::<String>("SIZE"), parse(values::size), optional)]
        mem: Option<u64>,
        /// The timeout from now on
        #[bpaf(long, argument::<String>("TIME"), parse(values::duration), optional)]
        timeout: Option<Duration>,
        /// The limit of failures from now on
        #[bpaf(long, argument::<String>("N"), parse(values::positive), optional)]
        max_failures: Option<u64>,
        /// Which agents from now on: rack=a, rack!=a or name=NODE; repeatable
        #[bpaf(long, argument("K=V"), many)]
        on: Vec<Constraint>,
        /// Send the job's files anew, from the paths that they had
        #[bpaf(long)]
        send: bool,
        /// Run the files as they were sent, even if they have changed here
        #[bpaf(long)]
        as_sent: bool,
        #[bpaf(external)]
        one: One,
    },
    /// Delete a job that has ended, with its results and output
    #[bpaf(command)]
    Forget(#[bpaf(external(one))] One),
}

#[derive(Bpaf)]
pub struct One {
    #[bpaf(external)]
    common: Common,
    /// A job's id, your newest job of a name, or `last`; JOB/STEP is a step of a graph
    #[bpaf(positional("JOB"))]
    job: JobRef,
}

fn connect(common: &Common) -> Result<Jobs, Failure> {
    common.connect("a submitted job").map(Jobs::from)
}

impl One {
    fn open(self) -> Result<(Jobs, JobId, bool), Failure> {
        let mut jobs = connect(&self.common)?;
        let id = jobs.status(self.job)?.job;
        Ok((jobs, id, self.common.json))
    }
}

pub fn run(command: Command, task_command: Vec<OsString>, sink: &mut Sink) -> Result<u8, Failure> {
    match command {
        Command::Submit(args) => return submit::run(*args, task_command, sink),
        Command::Jobs { steps: None, common } => list::jobs(&connect(&common)?.list()?, common.json, sink)?,
        Command::Jobs { steps: Some(graph), common } => {
            let mut jobs = connect(&common)?;
            let graph = jobs.status(graph)?.job;
            list::steps(&jobs.steps(graph)?, common.json, sink)?
        }
        Command::Status(One { common, job }) => {
            let mut jobs = connect(&common)?;
            let info = jobs.status(job)?;
            list::status(&info, common.json, sink)?;
            if info.steps > 0 && !common.json {
                sink.write(Stream::Stdout, b"\n")?;
                list::steps(&jobs.steps(info.job)?, false, sink)?;
            }
        }
        Command::Explain(One { common, job }) => {
            let mut jobs = connect(&common)?;
            let info = jobs.status(job)?;
            list::explanation(&info, &jobs.explain(info.job)?, common.json, sink)?;
            if causes::has_failed(&info) && !common.json {
                sink.write(Stream::Stdout, causes::explain(&mut jobs, &info)?.as_bytes())?;
            }
        }
        Command::Wait(one) => return wait(one, sink),
        Command::Results { csv, failed, all, one } => {
            let (mut jobs, id, is_json) = one.open()?;
            let listing = Listing { job: id, only_failed: failed, has_all: all };
            return match (csv, is_json) {
                (true, true) => Err(Failure::usage("--csv and --json name two formats").hint("give one")),
                (true, false) => sheet::print(&mut jobs, listing, sink),
                (false, _) => output::results(&mut jobs, listing, is_json, sink),
            };
        }
        Command::Logs { follow, tag, one, index } => {
            crate::output::tag::check(tag, one.common.json)?;
            let (mut jobs, id, is_json) = one.open()?;
            if follow {
                jobs.set_patience(LONG_PATIENCE);
            }
            return output::logs(&mut jobs, (id, index), follow, tag, is_json, sink);
        }
        Command::Trace { out, one } => {
            let (mut jobs, id, is_json) = one.open()?;
            let (mut results, mut tracer) =
                (Results::of(id, None).with_most_unrun(0), crate::output::trace::Tracer::new(out)?);
            while let Some(result) = results.next_without_output(&mut jobs)? {
                tracer.add(&result)?;
            }
            sink.write(Stream::Stdout, tracer.finish(is_json)?.as_bytes())?;
        }
        Command::Tasks { common, job, indexes } => {
            let mut jobs = connect(&common)?;
            let id = job.map(|job| jobs.status(job)).transpose()?.map(|info| info.job);
            list::tasks(&mut jobs, id, indexes, common.json, sink)?;
        }
        Command::Cancel(one) => {
            let (mut jobs, id, is_json) = one.open()?;
            list::changed(&jobs.cancel(id)?, is_json, sink)?;
        }
        Command::Retry { mem, timeout, max_failures, on, send, as_sent, one } => {
            let ((mut jobs, id, is_json), mut changes) = (one.open()?, Changes::default());
            (changes.mem_bytes, changes.timeout, changes.max_failures) = (mem, timeout, max_failures);
            changes.on = on;
            changes.files = match (send, as_sent) {
                (true, true) => {
                    return Err(Failure::usage("--send and --as-sent are opposites").hint("give one"));
                }
                (true, false) => Files::Send,
                (false, true) => Files::AsSent,
                (false, false) => Files::Compare,
            };
            list::changed(&causes::retry(&mut jobs, id, &changes, sink)?, is_json, sink)?;
        }
        Command::Forget(one) => {
            let (mut jobs, id, _) = one.open()?;
            jobs.forget(id)?;
        }
    }
    Ok(status::SUCCESS)
}

fn wait(one: One, sink: &mut Sink) -> Result<u8, Failure> {
    let ((mut jobs, id, is_json), mut told) = (one.open()?, String::new());
    jobs.set_patience(LONG_PATIENCE);
    let info = loop {
        let info = jobs.wait(id, Some(Duration::from_secs(1)))?;
        if info.ended_us.is_some() {
            break info;
        }
        if std::mem::replace(&mut told, info.note.clone()) != info.note && !info.note.is_empty() {
            sink.say(&plain(&format!("job {} waits: {}", id.0, info.note))).and_then(|()| sink.flush())?;
        }
    };
    list::changed(&info, is_json, sink)?;
    Ok(if info.state == JobState::Succeeded { status::SUCCESS } else { status::TASK_FAILED })
}
