//! The commands for submitted jobs, from `kaon submit` to `kaon forget`.

pub mod after;
mod failures;
mod fetch;
mod list;
mod logs;
mod results;
mod results_csv;
mod submit;
mod submit_warnings;

use std::ffi::OsString;
use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::detached::{Changes, Files, JobRef, Jobs, Results};
use kaon_client::{Constraint, JobId, JobState, Range, Stream};

use self::logs::LogsRequest;
use self::results::ResultsFilter;
use crate::cluster::connect::{ClusterFlags, LONG_RECONNECT_TIMEOUT, cluster_flags};
use crate::failure::{Failure, status};
use crate::flags::values;
use crate::output::sink::{Sink, escape_control};

#[derive(Bpaf)]
pub enum JobCommand {
    /// Submit a job to run in the background, and print its id
    #[bpaf(
        command,
        usage("Usage: kaon submit [FLAGS] ([--] COMMAND [ARGUMENTS] [::: INPUTS] | --file JOB.toml)")
    )]
    Submit(#[bpaf(external(submit::submit_args), map(Box::new))] Box<submit::SubmitArgs>),
    /// List submitted jobs
    #[bpaf(command)]
    Jobs {
        /// List the steps of this graph
        #[bpaf(long, argument("JOB"))]
        steps: Option<JobRef>,
        #[bpaf(external(cluster_flags))]
        common: ClusterFlags,
    },
    /// Show a job's status
    #[bpaf(command)]
    Status(#[bpaf(external(job_target))] JobTarget),
    /// Explain why a job is waiting or has failed, and how to fix it
    #[bpaf(command)]
    Explain(#[bpaf(external(job_target))] JobTarget),
    /// Wait for a job to end; exit with 0 if every task succeeded
    #[bpaf(command)]
    Wait(#[bpaf(external(job_target))] JobTarget),
    /// List the results of a job's finished tasks
    #[bpaf(command)]
    Results {
        /// Print CSV, with the input's columns beside each result
        #[bpaf(long)]
        csv: bool,
        /// List only the tasks that did not succeed
        #[bpaf(long)]
        failed: bool,
        /// List the tasks that never ran, even if there are over a million
        #[bpaf(long)]
        all: bool,
        #[bpaf(external(job_target))]
        target: JobTarget,
    },
    /// Print the output of a job, or of one task
    #[bpaf(command)]
    Logs {
        /// Keep printing until the job ends
        #[bpaf(short, long)]
        follow: bool,
        /// Print tasks in the order of their indexes, instead of as they ended
        #[bpaf(short, long)]
        keep_order: bool,
        /// Start each line with its task's input and a tab
        #[bpaf(long)]
        tag: bool,
        #[bpaf(external(job_target))]
        target: JobTarget,
        /// A task's index
        #[bpaf(positional::<String>("INDEX"), parse(values::count), optional)]
        index: Option<u64>,
    },
    /// Get the files that a job's tasks have returned, into this directory
    #[bpaf(command)]
    Fetch(#[bpaf(external(job_target))] JobTarget),
    /// Show how long a job's finished tasks spent in each stage
    #[bpaf(command)]
    Trace {
        /// Also write a timeline for ui.perfetto.dev
        #[bpaf(long, argument::<std::path::PathBuf>("FILE"), parse(values::file_to_write), optional)]
        out: Option<std::path::PathBuf>,
        #[bpaf(external(job_target))]
        target: JobTarget,
    },
    /// List the running tasks of submitted jobs, or show the status of given tasks
    #[bpaf(command)]
    Tasks {
        #[bpaf(external(cluster_flags))]
        common: ClusterFlags,
        /// A job's id or name, or `last` [default: all]
        #[bpaf(positional("JOB"))]
        job: Option<JobRef>,
        /// Task indexes, such as 1-100:2,200 [default: the running tasks]
        #[bpaf(positional::<String>("LIST"), parse(values::ranges), optional)]
        indexes: Option<Vec<Range>>,
    },
    /// Cancel a job: end its running tasks, and start no more
    #[bpaf(command)]
    Cancel(#[bpaf(external(job_target))] JobTarget),
    /// Rerun the tasks of a job that did not succeed
    #[bpaf(command)]
    Retry {
        /// Change the memory that each task gets
        #[bpaf(long, argument::<String>("SIZE"), parse(values::size), optional)]
        mem: Option<u64>,
        /// Change the timeout
        #[bpaf(long, argument::<String>("TIME"), parse(values::duration), optional)]
        timeout: Option<Duration>,
        /// Change the number of failures at which the job stops
        #[bpaf(long, argument::<String>("N"), parse(values::positive), optional)]
        max_failures: Option<u64>,
        /// Change which agents to use: rack=a, rack!=a or name=NODE; repeatable
        #[bpaf(long, argument("K=V"), many)]
        on: Vec<Constraint>,
        /// Send the job's files again, from the same paths
        #[bpaf(long)]
        send: bool,
        /// Use the files as they were sent, even if they have changed since
        #[bpaf(long)]
        as_sent: bool,
        #[bpaf(external(job_target))]
        target: JobTarget,
    },
    /// Delete a job that has ended, with its results and output
    #[bpaf(command)]
    Forget(#[bpaf(external(job_target))] JobTarget),
}

#[derive(Bpaf)]
pub struct JobTarget {
    #[bpaf(external(cluster_flags))]
    common: ClusterFlags,
    /// A job's id, its name (your newest job of that name), or `last`; JOB/STEP is a step of a graph
    #[bpaf(positional("JOB"))]
    job: JobRef,
}

fn connect(common: &ClusterFlags) -> Result<Jobs, Failure> {
    common.connect("a submitted job").map(Jobs::from)
}

impl JobTarget {
    /// Connects, and looks up the job's id. The last value is `--json`.
    fn open(self) -> Result<(Jobs, JobId, bool), Failure> {
        let mut jobs = connect(&self.common)?;
        let id = jobs.status(self.job)?.job;
        Ok((jobs, id, self.common.json))
    }
}

pub fn run(command: JobCommand, task_command: Vec<OsString>, sink: &mut Sink) -> Result<u8, Failure> {
    match command {
        JobCommand::Submit(args) => return submit::run(*args, task_command, sink),
        JobCommand::Jobs { steps: None, common } => {
            list::jobs(&connect(&common)?.list()?, common.json, sink)?
        }
        JobCommand::Jobs { steps: Some(graph), common } => {
            let mut jobs = connect(&common)?;
            let graph = jobs.status(graph)?.job;
            list::steps(&jobs.steps(graph)?, common.json, sink)?
        }
        JobCommand::Status(JobTarget { common, job }) => {
            let mut jobs = connect(&common)?;
            let info = jobs.status(job)?;
            list::status(&info, common.json, sink)?;
            if info.steps > 0 && !common.json {
                sink.write(Stream::Stdout, b"\n")?;
                list::steps(&jobs.steps(info.job)?, false, sink)?;
            }
        }
        JobCommand::Explain(JobTarget { common, job }) => {
            let mut jobs = connect(&common)?;
            let info = jobs.status(job)?;
            list::explanation(&info, &jobs.explain(info.job)?, common.json, sink)?;
            if failures::has_failed(&info) && !common.json {
                sink.write(Stream::Stdout, failures::explain(&mut jobs, &info)?.as_bytes())?;
            }
        }
        JobCommand::Wait(target) => {
            let (jobs, id, is_json) = target.open()?;
            return wait(jobs, id, is_json, sink);
        }
        JobCommand::Fetch(target) => {
            let (mut jobs, id, is_json) = target.open()?;
            return fetch::run(&mut jobs, id, is_json, sink);
        }
        JobCommand::Results { csv, failed, all, target } => {
            let (mut jobs, id, is_json) = target.open()?;
            let filter = ResultsFilter { job: id, only_failed: failed, includes_all: all };
            return match (csv, is_json) {
                (true, true) => Err(Failure::usage("--csv and --json name two formats").hint("give one")),
                (true, false) => results_csv::print(&mut jobs, filter, sink),
                (false, _) => results::print(&mut jobs, filter, is_json, sink),
            };
        }
        JobCommand::Logs { follow, keep_order, tag, target, index } => {
            crate::output::tag::check(tag, target.common.json)?;
            let (mut jobs, id, is_json) = target.open()?;
            if follow {
                jobs.set_reconnect_timeout(LONG_RECONNECT_TIMEOUT);
            }
            return logs::print(
                &mut jobs,
                id,
                LogsRequest { index, follows: follow, keeps_order: keep_order, is_tagged: tag, is_json },
                sink,
            );
        }
        JobCommand::Trace { out, target } => {
            let (mut jobs, id, is_json) = target.open()?;
            let (mut results, mut tracer) =
                (Results::of(id, None).with_most_unrun(0), crate::output::trace::Tracer::new(out)?);
            while let Some(result) = results.next_without_output(&mut jobs)? {
                tracer.add(&result)?;
            }
            sink.write(Stream::Stdout, tracer.finish(is_json)?.as_bytes())?;
        }
        JobCommand::Tasks { common, job, indexes } => {
            let mut jobs = connect(&common)?;
            let id = job.map(|job| jobs.status(job)).transpose()?.map(|info| info.job);
            list::tasks(&mut jobs, id, indexes, common.json, sink)?;
        }
        JobCommand::Cancel(target) => {
            let (mut jobs, id, is_json) = target.open()?;
            list::changed(&jobs.cancel(id)?, is_json, sink)?;
        }
        JobCommand::Retry { mem, timeout, max_failures, on, send, as_sent, target } => {
            let (mut jobs, id, is_json) = target.open()?;
            let mut changes = Changes::default();
            changes.mem_bytes = mem;
            changes.timeout = timeout;
            changes.max_failures = max_failures;
            changes.on = on;
            changes.files = match (send, as_sent) {
                (true, true) => {
                    return Err(Failure::usage("--send and --as-sent are opposites").hint("give one"));
                }
                (true, false) => Files::Send,
                (false, true) => Files::AsSent,
                (false, false) => Files::Compare,
            };
            list::changed(&failures::retry(&mut jobs, id, &changes, sink)?, is_json, sink)?;
        }
        JobCommand::Forget(target) => {
            let (mut jobs, id, _) = target.open()?;
            jobs.forget(id)?;
        }
    }
    Ok(status::SUCCESS)
}

fn wait(mut jobs: Jobs, id: JobId, is_json: bool, sink: &mut Sink) -> Result<u8, Failure> {
    let mut last_note = String::new();
    jobs.set_reconnect_timeout(LONG_RECONNECT_TIMEOUT);
    let info = loop {
        let info = jobs.wait(id, Some(Duration::from_secs(1)))?;
        if info.ended_us.is_some() {
            break info;
        }
        if info.note != last_note && !info.note.is_empty() {
            sink.say(&escape_control(&format!("job {} waits: {}", id.0, info.note)))?;
        }
        last_note = info.note;
    };
    list::changed(&info, is_json, sink)?;
    Ok(if info.state == JobState::Succeeded { status::SUCCESS } else { status::TASK_FAILED })
}
