//! Detached jobs: the master stores them, and they go on without their client.

mod blockers;
mod fetch;
mod logs;
mod manifest;
mod measure;
mod order;
mod results;
mod search;
mod submit;
mod tail;
mod task_data;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_schema::message::{
    AskJob, Control, Denial, JobInfo, JobState, Reconcile, SentFiles, TaskStates, TaskUsage, Verb,
};
use kaon_schema::{JobId, TaskState, limits};

pub use self::blockers::{Blockers, has_failed};
pub use self::fetch::Fetched;
pub(crate) use self::logs::STREAMS;
pub use self::logs::{Log, Logs};
use self::manifest::SentFilesManifest;
pub use self::results::Results;
pub use self::search::JobFilter;
pub(crate) use self::search::explain;
use self::submit::Submission;
pub use self::tail::Tail;
use self::task_data::TaskDataWriter;
use crate::connection::{BlobUse, Bundle};
use crate::connection::{ask, wraps_connection};
use crate::spec::graph;
pub use crate::spec::graph::{BadGraph, Graph, Step};
use crate::spec::values::micros;
use crate::{BadJob, Client, Error, Job, OutputFiles, RetryingConnection};

/// The longest that the master is asked to hold an answer back.
const WATCH_TIME: Duration = Duration::from_secs(10);
/// How long a cancel waits for tasks to end.
const CANCEL_TIME: Duration = Duration::from_secs(5);
const CANCEL_POLL_TIME: Duration = Duration::from_millis(20);
/// How many files a message names.
const FILES_NAMED: usize = 20;

/// A way to name a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobRef {
    /// By its id.
    Id(JobId),
    /// The caller's newest job of this name. Failing that, `JOB/STEP` is a step of a graph.
    Name(String),
    /// The caller's newest job.
    Last,
}

impl FromStr for JobRef {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.parse() {
            Ok(id @ 1..) if !text.starts_with('+') => Self::Id(JobId(id)),
            _ if text == "last" => Self::Last,
            _ => Self::Name(text.into()),
        })
    }
}

impl From<JobId> for JobRef {
    fn from(id: JobId) -> Self {
        Self::Id(id)
    }
}

/// What a retry changes of a job.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct Changes {
    pub mem_bytes: Option<u64>,
    pub timeout: Option<Duration>,
    pub max_failures: Option<u64>,
    /// If there are any, they replace the job's.
    pub on: Vec<crate::Constraint>,
    pub files: Files,
}

/// What a retry does about the files that were sent, for the job and for those that were skipped for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Files {
    /// It is refused if one has changed on this host. [`Jobs::missing_files`] tells of those that aren't here.
    #[default]
    Compare,
    /// It sends them anew, from the paths that they had.
    Send,
    /// It runs them as they were sent.
    AsSent,
}

/// Where one task stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct TaskStatus {
    pub job: JobId,
    pub index: u64,
    /// A task counts as running from when it is sent to an agent, where it may wait for a moment.
    pub state: TaskState,
    pub attempts: u32,
    /// Of a running task.
    pub agent: Option<Arc<str>>,
    /// What a running task has used, once [`Jobs::measure`] has asked for that.
    pub usage: Option<TaskUsage>,
}

/// A cluster's detached jobs. Every method blocks, and survives a restart of the master.
pub struct Jobs {
    connection: RetryingConnection,
}
wraps_connection!(Jobs);

impl Client {
    /// The cluster's detached jobs, on a connection of their own. An embedded cluster keeps them in memory.
    pub fn jobs(&self) -> Result<Jobs, Error> {
        self.line().map(Jobs::from)
    }
}

impl Jobs {
    /// Reads all of the job's inputs, and returns once the master has made it durable.
    pub fn submit(&mut self, job: Job, name: Option<&str>) -> Result<JobId, Error> {
        self.submit_after(job, name, &[])
    }

    /// The same, for a job that starts once every task of these has succeeded, and is skipped if one hasn't.
    pub fn submit_after(&mut self, job: Job, name: Option<&str>, after: &[JobId]) -> Result<JobId, Error> {
        self.submit_after_any(job, name, after, &[])
    }

    /// The same, for a job that also waits until those of `after_any` have ended, in any way.
    pub fn submit_after_any(
        &mut self,
        mut job: Job,
        name: Option<&str>,
        after: &[JobId],
        after_any: &[JobId],
    ) -> Result<JobId, Error> {
        submit::size_batches(&mut self.connection, [&job].into_iter())?;
        OutputFiles::default().add(&mut job, "")?;
        submit::send(
            &mut self.connection,
            &mut [Submission::of_job(job, submit::detach(name, after, after_any)?)?],
        )
    }

    /// The same for a graph, which is stored whole or not at all. Its id stands for all of its steps.
    pub fn submit_graph(
        &mut self,
        graph: Graph,
        name: Option<&str>,
        after: &[JobId],
    ) -> Result<JobId, Error> {
        self.submit_graph_after_any(graph, name, after, &[])
    }

    /// The same, for a graph that also waits until those of `after_any` have ended, in any way.
    pub fn submit_graph_after_any(
        &mut self,
        graph: Graph,
        name: Option<&str>,
        after: &[JobId],
        after_any: &[JobId],
    ) -> Result<JobId, Error> {
        submit::size_batches(&mut self.connection, graph.steps().map(|step| &step.job))?;
        submit::send(
            &mut self.connection,
            &mut Submission::of_graph(graph, &submit::detach(name, after, after_any)?)?,
        )
    }

    /// Where a job stands.
    pub fn status(&mut self, job: impl Into<JobRef>) -> Result<JobInfo, Error> {
        let request = match job.into() {
            JobRef::Id(JobId(0)) => AskJob { name: "0".into(), ..AskJob::default() },
            JobRef::Id(job) => AskJob { job, ..AskJob::default() },
            JobRef::Name(name) if name.is_empty() => {
                return Err(BadJob::from(kaon_schema::InvalidJob::Name).into());
            }
            JobRef::Name(name) => {
                let found = ask!(self, AskJob { name: name.clone(), ..AskJob::default() }, JobInfo);
                return match (found, name.rsplit_once('/')) {
                    (Err(Error::Denied { kind: Denial::NotFound, .. }), Some((graph, step)))
                        if !graph.is_empty() =>
                    {
                        self.step(graph, step)
                    }
                    (found, _) => found,
                };
            }
            JobRef::Last => AskJob::default(),
        };
        ask!(self, request, JobInfo)
    }

    /// Waits until a job has ended, or the time is up, and says where it stands.
    pub fn wait(&mut self, job: JobId, time: Option<Duration>) -> Result<JobInfo, Error> {
        let started = Instant::now();
        loop {
            let left = time.map_or(Duration::MAX, |time| time.saturating_sub(started.elapsed()));
            let info = self.watch(job, None, left)?;
            if info.ended_us.is_some() || left <= WATCH_TIME {
                return Ok(info);
            }
        }
    }

    /// Durably cancels a job, and waits a few seconds for its tasks to end.
    pub fn cancel(&mut self, job: JobId) -> Result<JobInfo, Error> {
        ask!(self, Control { job, verb: Verb::Cancel, ..Control::default() }, JobInfo)?;
        self.wait(job, Some(CANCEL_TIME))
    }

    /// Cancels some of a job's tasks, and waits a few seconds for them to end. They get no retry, and count as failures.
    /// Returns where they stand, in the same order.
    pub fn cancel_tasks(&mut self, job: JobId, indexes: &[u64]) -> Result<Vec<TaskStatus>, Error> {
        let (started, mut tasks) = (Instant::now(), self.tasks(job, indexes)?);
        self.send_task_cancels(job, indexes)?;
        while tasks.iter().any(|task| !task.state.is_final()) && started.elapsed() < CANCEL_TIME {
            self.connection.pause(CANCEL_POLL_TIME.max(started.elapsed() / 2))?;
            tasks = self.tasks(job, indexes)?;
        }
        // The master passes over a task whose agent it awaits, and a later master knows only of those that have ended.
        let unfinished = tasks.iter().filter(|task| !task.state.is_final()).map(|task| task.index);
        self.send_task_cancels(job, &Vec::from_iter(unfinished))?;
        Ok(tasks)
    }

    fn send_task_cancels(&mut self, job: JobId, indexes: &[u64]) -> Result<(), Error> {
        for part in indexes.chunks(limits::WORK_AT_ONCE) {
            let control =
                Control { job, verb: Verb::CancelTasks, indexes: part.to_vec(), ..Control::default() };
            ask!(self, control, JobInfo)?;
        }
        Ok(())
    }

    /// Runs again every task that did not succeed, of a job that has ended.
    pub fn retry(&mut self, job: JobId, changes: &Changes) -> Result<JobInfo, Error> {
        let JobInfo { round, state, .. } = self.status(job)?;
        let Changes { mem_bytes, timeout, max_failures, on, files } = changes.clone();
        let sent = match files {
            _ if !matches!(state, JobState::Failed | JobState::Canceled) => Vec::new(),
            Files::Compare => self.compare_files(job).map(|()| Vec::new())?,
            Files::Send => self.send_files(job)?,
            Files::AsSent => Vec::new(),
        };
        let timeout_us = timeout.map(micros);
        ask!(
            self,
            Control {
                job,
                verb: Verb::Retry,
                round,
                mem_bytes,
                timeout_us,
                max_failures,
                on,
                sent,
                indexes: Vec::new()
            },
            JobInfo
        )
    }

    /// A warning that names the sent files that aren't on this host, if there are any. A retry can't compare those.
    pub fn missing_files(&mut self, job: JobId) -> Result<Option<String>, Error> {
        let sent = self.sent_files(job)?;
        if sent.iter().any(|(_, it)| it.lacks_task_files) {
            return Ok(Some(
                "the tasks' own files are too many to compare, so the tasks get them as they were sent"
                    .into(),
            ));
        }
        let missing = BTreeSet::from_iter(sent.iter().flat_map(|(_, it)| it.missing()));
        let sentence =
            || format!("these are not here, so the tasks get them as they were sent: {}", names(&missing));
        Ok((!missing.is_empty()).then(sentence))
    }

    /// Deletes a job that has ended, with its results and its output.
    pub fn forget(&mut self, job: JobId) -> Result<(), Error> {
        self.connection.delete(Control { job, verb: Verb::Forget, ..Control::default() })
    }

    /// Explicit reconciliation: where these tasks of a job stand, in the same order.
    pub fn tasks(&mut self, job: JobId, indexes: &[u64]) -> Result<Vec<TaskStatus>, Error> {
        let mut tasks = Vec::with_capacity(indexes.len());
        for indexes in indexes.chunks(limits::RECONCILE_TASKS) {
            unpack(
                ask!(self, Reconcile { job, indexes: indexes.to_vec(), ..Reconcile::default() }, TaskStates)?,
                &mut tasks,
            );
        }
        Ok(tasks)
    }

    /// Implicit reconciliation: all tasks that run, of one job or of every job.
    pub fn running(&mut self, job: Option<JobId>) -> Result<Vec<TaskStatus>, Error> {
        self.first_running(job, usize::MAX)
    }

    /// The same, with only the first `most` of them.
    pub fn first_running(&mut self, job: Option<JobId>, most: usize) -> Result<Vec<TaskStatus>, Error> {
        let (mut tasks, mut request) =
            (Vec::new(), Reconcile { job: job.unwrap_or_default(), ..Reconcile::default() });
        let steps = job.map(|job| self.steps(job)).transpose()?.unwrap_or_default();
        for step in steps.into_iter().filter(|step| step.state == JobState::Running) {
            tasks.extend(self.first_running(Some(step.job), most - tasks.len())?);
            if tasks.len() == most {
                return Ok(tasks);
            }
        }
        loop {
            let slice = ask!(self, request.clone(), TaskStates)?;
            request.next_job = slice.next_job;
            request.next_position = slice.next_position;
            unpack(slice, &mut tasks);
            if request.next_job == JobId(0) || tasks.len() >= most {
                tasks.truncate(most);
                return Ok(tasks);
            }
        }
    }

    /// The sent files of every job that a retry of this one would run, with the ids of the jobs that share them.
    fn sent_files(&mut self, job: JobId) -> Result<Vec<(Vec<u64>, SentFilesManifest)>, Error> {
        let sent = ask!(self, Control { job, verb: Verb::ListSent, ..Control::default() }, JobInfo)?.sent;
        Ok(sent
            .into_iter()
            .filter_map(|it| Some((it.jobs, SentFilesManifest::decode(&it.manifest)?)))
            .collect())
    }

    fn compare_files(&mut self, job: JobId) -> Result<(), Error> {
        let changed = BTreeSet::from_iter(self.sent_files(job)?.iter().flat_map(|(_, it)| it.changed()));
        if changed.is_empty() { Ok(()) } else { Err(BadJob::ChangedFiles(names(&changed)).into()) }
    }

    fn send_files(&mut self, job: JobId) -> Result<Vec<SentFiles>, Error> {
        let mut sent = Vec::new();
        for (jobs, old) in self.sent_files(job)? {
            if old.lacks_task_files {
                let why = "the job has too many files for single tasks to have a record of them; submit its failed tasks again";
                return Err(BadJob::Conflict(why).into());
            }
            let (task_files, mut data) = (old.task_files(), TaskDataWriter::new()?);
            for files in task_files.chunk_by(|one, other| one.0 == other.0) {
                data.add_files(
                    files[0].0,
                    &old.dir,
                    &Vec::from_iter(files.iter().map(|(_, path)| path.clone())),
                )?;
            }
            let task_data =
                (!task_files.is_empty()).then(|| data.upload(&mut self.connection)).transpose()?;
            let bundle = Bundle::send_from(&old.dir, &old.paths(), BlobUse::Lasting, &mut self.connection)?
                .map(|bundle| bundle.0);
            sent.push(SentFiles {
                jobs,
                manifest: SentFilesManifest::of(&old.dir, &old.paths(), &task_files)?,
                bundle,
                task_data,
            });
        }
        if sent.is_empty() { Err(BadJob::NothingSent(job.0).into()) } else { Ok(sent) }
    }

    fn step(&mut self, graph: &str, name: &str) -> Result<JobInfo, Error> {
        let Ok(graph) = graph.parse::<JobRef>();
        let graph = self.status(graph)?.job;
        let steps = self.steps(graph)?;
        steps.iter().find(|step| step.name == name).cloned().ok_or_else(|| {
            let names = Vec::from_iter(steps.iter().map(|step| &*step.name));
            let hint =
                if names.is_empty() { "it is not a graph".into() } else { graph::choices(name, &names) };
            let message = format!("job {} has no step named {name:.200}; {hint}", graph.0);
            Error::Denied { kind: Denial::NotFound, message }
        })
    }

    fn watch(&mut self, job: JobId, version: Option<u64>, time: Duration) -> Result<JobInfo, Error> {
        ask!(
            self,
            AskJob { job, wait_us: time.min(WATCH_TIME).as_micros() as u64, version, ..AskJob::default() },
            JobInfo
        )
    }
}

fn names(paths: &BTreeSet<PathBuf>) -> String {
    let names = Vec::from_iter(
        paths.iter().take(FILES_NAMED).map(|path| path.to_string_lossy().escape_debug().to_string()),
    );
    let more = paths.len() - names.len();
    names.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

fn unpack(
    TaskStates { jobs, indexes, states, attempts, agents, names, .. }: TaskStates,
    tasks: &mut Vec<TaskStatus>,
) {
    let names: Vec<Option<Arc<str>>> =
        names.into_iter().map(|name| (!name.is_empty()).then(|| name.into())).collect();
    let columns = jobs.into_iter().zip(indexes).zip(states).zip(attempts).zip(agents);
    tasks.extend(columns.map(|((((job, index), state), attempts), agent)| TaskStatus {
        job: JobId(job),
        index,
        state,
        attempts,
        agent: names.get(agent as usize).cloned().flatten(),
        usage: None,
    }));
}
