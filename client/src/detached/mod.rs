//! Detached jobs: the master stores them, and they go on without their client.

mod logs;
mod results;

use std::convert::Infallible;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_runtime::LinkError;
use kaon_schema::message::{
    AskJob, Control, Denial, Detach, Explain, Input, Inputs, JobInfo, ListJobs, Reason, Reconcile,
    TaskStates, Verb,
};
use kaon_schema::{JobId, Message, TaskState, limits};

pub(crate) use self::logs::STREAMS;
pub use self::logs::{Log, Logs};
pub use self::results::Results;
use crate::line::{ask, over_line};
use crate::values::micros;
use crate::{BadJob, Error, Job, Line, Tasks};

/// The longest that the master is asked to hold an answer back.
const WATCH_TIME: Duration = Duration::from_secs(10);

/// A way to name a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobRef {
    /// By its id.
    Id(JobId),
    /// The caller's newest job of this name.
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
}

/// A cluster's detached jobs. Every method blocks, and rides through a restart of the master.
pub struct Jobs {
    line: Line,
}
over_line!(Jobs);

impl Jobs {
    /// Reads all of the job's inputs, and returns once the master has made it durable.
    pub fn submit(&mut self, job: Job, name: Option<&str>) -> Result<JobId, Error> {
        name.map(kaon_schema::check_job_name).transpose().map_err(BadJob::from)?;
        let detach = Detach {
            name: name.unwrap_or_default().into(),
            key: kaon_runtime::tls::hex(&kaon_runtime::tls::random::<16>()),
            ..Detach::default()
        };
        let submit = kaon_schema::message::Submit { detach: Some(detach), horizon: None, ..job.to_submit()? };
        // Each input is ended by a NUL, which none holds.
        let mut inputs = Vec::new();
        if let Tasks::Inputs(source) = job.tasks {
            for input in source.source {
                let input = input.map_err(Error::Input)?;
                kaon_schema::check_input(&input).map_err(BadJob::from)?;
                inputs.extend(input.into_iter().chain([0]));
            }
        }
        self.line.converse(|line, _| {
            let (mut answer, mut left) =
                (line.exchange(submit.clone())?, inputs.split_inclusive(|&byte| byte == 0).peekable());
            loop {
                match answer {
                    Message::Accepted(accepted) => return Ok(accepted.job),
                    Message::Staged(_) => {}
                    other => return Err(LinkError::Unexpected(other.name()).into()),
                }
                let (mut batch, mut bytes) = (Vec::new(), 0);
                while let Some(input) = left.next_if(|_| bytes < limits::BATCH_BYTES) {
                    bytes += input.len() + 16;
                    batch.push(Input { bytes: input[..input.len() - 1].to_vec() });
                }
                answer =
                    line.exchange(Inputs { job: JobId(0), inputs: batch, last: left.peek().is_none() })?;
            }
        })
    }

    /// Every job, oldest first.
    pub fn list(&mut self) -> Result<Vec<JobInfo>, Error> {
        let mut all = Vec::<JobInfo>::new();
        loop {
            let list = ask!(
                self,
                ListJobs { after: all.last().map_or(JobId(0), |info| info.job), graph: JobId(0) },
                JobList
            )?;
            all.extend(list.jobs);
            if list.last {
                return Ok(all);
            }
        }
    }

    /// The newest `count` jobs whose ids are below `before`, newest first.
    pub fn list_before(&mut self, before: Option<JobId>, count: usize) -> Result<Vec<JobInfo>, Error> {
        let mut newest = || ask!(self, AskJob { is_anyones: true, ..AskJob::default() }, JobInfo);
        let mut highest =
            match before.map_or_else(|| newest().map(|it| it.job.0), |it| Ok(it.0.saturating_sub(1))) {
                Err(Error::Denied { kind: Denial::NotFound, .. }) => 0,
                other => other?,
            };
        // The master lists upward, and ids have gaps. So each look goes further back than the last.
        let (mut found, mut span) = (Vec::new(), count as u64);
        while highest > 0 && found.len() < count {
            let (floor, mut window) = (highest.saturating_sub(span), Vec::new());
            let mut after = floor;
            while after < highest {
                let list = ask!(self, ListJobs { after: JobId(after), graph: JobId(0) }, JobList)?;
                after = list.jobs.last().filter(|_| !list.last).map_or(highest, |info| info.job.0);
                window.extend(list.jobs.into_iter().filter(|info| info.job.0 <= highest));
                window.drain(..window.len().saturating_sub(count - found.len()));
            }
            found.extend(window.into_iter().rev());
            (highest, span) = (floor, span.saturating_mul(4));
        }
        Ok(found)
    }

    /// Where a job stands.
    pub fn status(&mut self, job: impl Into<JobRef>) -> Result<JobInfo, Error> {
        let request = match job.into() {
            JobRef::Id(JobId(0)) => AskJob { name: "0".into(), ..AskJob::default() },
            JobRef::Id(job) => AskJob { job, ..AskJob::default() },
            JobRef::Name(name) if name.is_empty() => {
                return Err(BadJob::from(kaon_schema::InvalidJob::Name).into());
            }
            JobRef::Name(name) => AskJob { name, ..AskJob::default() },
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
        self.wait(job, Some(Duration::from_secs(5)))
    }

    /// Runs again every task that did not succeed, of a job that has ended.
    pub fn retry(&mut self, job: JobId, changes: &Changes) -> Result<JobInfo, Error> {
        let (round, Changes { mem_bytes, timeout, max_failures, on }) =
            (self.status(job)?.round, changes.clone());
        let timeout_us = timeout.map(micros);
        ask!(
            self,
            Control { job, verb: Verb::Retry, round, mem_bytes, timeout_us, max_failures, on },
            JobInfo
        )
    }

    /// What a job waits for, and what would change that. With no reason, nothing of it waits.
    pub fn explain(&mut self, job: JobId) -> Result<Vec<Reason>, Error> {
        Ok(ask!(self, Explain { job }, Explanation)?.reasons)
    }

    /// Deletes a job that has ended, with its results and its output.
    pub fn forget(&mut self, job: JobId) -> Result<(), Error> {
        self.line.delete(Control { job, verb: Verb::Forget, ..Control::default() })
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
        let (mut tasks, mut request) =
            (Vec::new(), Reconcile { job: job.unwrap_or_default(), ..Reconcile::default() });
        loop {
            let slice = ask!(self, request.clone(), TaskStates)?;
            (request.next_job, request.next_position) = (slice.next_job, slice.next_position);
            unpack(slice, &mut tasks);
            if request.next_job == JobId(0) {
                return Ok(tasks);
            }
        }
    }

    fn watch(&mut self, job: JobId, version: Option<u64>, time: Duration) -> Result<JobInfo, Error> {
        ask!(
            self,
            AskJob {
                job,
                patience_us: time.min(WATCH_TIME).as_micros() as u64,
                version,
                ..AskJob::default()
            },
            JobInfo
        )
    }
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
    }));
}
