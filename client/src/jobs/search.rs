//! Lists jobs, which the master filters and sends in pages, and explains them.

use std::time::Duration;

use kaon_schema::message::{Explain, JobInfo, JobState, ListJobs, Reason};
use kaon_schema::{JobId, TaskState};

use super::Jobs;
use crate::connection::answer;
use crate::spec::values::micros;
use crate::{Error, RetryingConnection};

/// How many of the steps that wait are asked about.
const STEPS_EXPLAINED: usize = 20;

/// Which jobs to list. By default, all.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct JobFilter {
    /// Only this user's.
    pub user: Option<String>,
    /// If there are any, only those in one of these states.
    pub states: Vec<JobState>,
    /// Only those that were submitted at most this long ago.
    pub since: Option<Duration>,
    /// Only those that were submitted at least this long ago.
    pub older_than: Option<Duration>,
    /// Only those that have this text in their name or their command. ASCII letters match in either case.
    pub search: String,
}

impl JobFilter {
    fn to_request(&self) -> ListJobs {
        ListJobs {
            user: self.user.clone().unwrap_or_default(),
            states: self.states.iter().fold(0, |bits, &state| bits | 1 << state as u32),
            max_age_us: self.since.map_or(0, |time| micros(time).max(1)),
            min_age_us: self.older_than.map_or(0, micros),
            search: self.search.clone(),
            ..ListJobs::default()
        }
    }
}

impl Jobs {
    /// Every job, oldest first.
    pub fn list(&mut self) -> Result<Vec<JobInfo>, Error> {
        self.list_matching(&JobFilter::default())
    }

    /// Every job that matches, oldest first.
    pub fn list_matching(&mut self, filter: &JobFilter) -> Result<Vec<JobInfo>, Error> {
        list(self, filter.to_request(), usize::MAX)
    }

    /// A graph's steps, each after those that it depends on. Each is a job with an id of its own.
    pub fn steps(&mut self, graph: JobId) -> Result<Vec<JobInfo>, Error> {
        self.steps_matching(graph, &JobFilter::default())
    }

    /// Those of them that match.
    pub fn steps_matching(&mut self, graph: JobId, filter: &JobFilter) -> Result<Vec<JobInfo>, Error> {
        list(self, ListJobs { graph, ..filter.to_request() }, usize::MAX)
    }

    /// The newest `count` jobs whose ids are below `before`, newest first.
    pub fn list_before(&mut self, before: Option<JobId>, count: usize) -> Result<Vec<JobInfo>, Error> {
        self.find(&JobFilter::default(), before, count)
    }

    /// The same, of the jobs that match.
    pub fn find(
        &mut self,
        filter: &JobFilter,
        before: Option<JobId>,
        count: usize,
    ) -> Result<Vec<JobInfo>, Error> {
        // On the wire, 0 is no bound. No job is below 1 either.
        let before = before.map_or(JobId(0), |id| id.max(JobId(1)));
        list(self, ListJobs { before, newest_first: true, ..filter.to_request() }, count)
    }

    /// What a job waits for, and what would change that. With no reason, nothing of it waits.
    pub fn explain(&mut self, job: JobId) -> Result<Vec<Reason>, Error> {
        explain(self, job)
    }
}

fn list(
    connection: &mut RetryingConnection,
    mut request: ListJobs,
    count: usize,
) -> Result<Vec<JobInfo>, Error> {
    let mut found = Vec::<JobInfo>::new();
    while found.len() < count {
        request.limit = u32::try_from(count - found.len()).unwrap_or(0);
        let list = connection
            .with_retries(|connection, _| answer!(connection.exchange(request.clone())?, JobList))?;
        let next = list.jobs.last().filter(|_| list.next == JobId(0)).map_or(list.next, |info| info.job);
        found.extend(list.jobs);
        if list.last {
            break;
        }
        *(if request.newest_first { &mut request.before } else { &mut request.after }) = next;
    }
    Ok(found)
}

/// The reasons for any id. For a graph, they are those of its steps.
pub(crate) fn explain(connection: &mut RetryingConnection, id: JobId) -> Result<Vec<Reason>, Error> {
    let mut reasons = own_reasons(connection, id)?;
    let steps = list(connection, ListJobs { graph: id, ..ListJobs::default() }, usize::MAX)?;
    for step in steps.into_iter().filter(|step| step.count(TaskState::Waiting) > 0).take(STEPS_EXPLAINED) {
        let of_step = |it: Reason| Reason { message: format!("step {}: {}", step.name, it.message), ..it };
        reasons.extend(own_reasons(connection, step.job)?.into_iter().map(of_step));
    }
    Ok(reasons)
}

fn own_reasons(connection: &mut RetryingConnection, job: JobId) -> Result<Vec<Reason>, Error> {
    Ok(connection
        .with_retries(|connection, _| answer!(connection.exchange(Explain { job })?, Explanation))?
        .reasons)
}
