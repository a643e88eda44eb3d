//! The requests that are open, and their answers. A client has one open at a time, which bounds what it can cost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_schema::message::{Accepted, AskJob, Denial, Denied, JobInfo, JobList, ListJobs, Staged};
use kaon_schema::{JobId, Message, TaskState};

use super::{explain, no_job};
use crate::cluster::agent_table::AgentTable;
use crate::holders::dispatchers::{Effect, Jobs};
use crate::jobs::feeds::Feeds;
use crate::jobs::job::Counts;
use crate::jobs::records::Records;
use crate::journal::Answer;
use crate::users::User;

const JOBS_PER_LIST: u32 = 512;
/// So many steps take as long to count as a job does to list.
const STEPS_PER_JOB: u32 = 8;
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);

/// All that goes into what a client is told of a job.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub records: &'a Records,
    pub feeds: &'a Feeds,
    pub jobs: &'a Jobs,
    pub agent_table: &'a AgentTable,
}

impl View<'_> {
    pub fn info(self, id: JobId) -> Result<JobInfo, Denied> {
        let (job, _) = self.records.shown(id).ok_or_else(|| no_job(id))?;
        let mut counts = Counts::default();
        for &part in job.steps.iter().chain([&id]) {
            counts
                .iter_mut()
                .zip(self.counts(part))
                .for_each(|(sum, count)| *sum = sum.saturating_add(count));
        }
        let mut info = job.info(id, counts);
        if info.ended_us.is_none() {
            info.note = explain::note(self, id).unwrap_or_default();
        }
        Ok(info)
    }

    pub fn list(self, &ListJobs { after, graph }: &ListJobs) -> JobList {
        let steps = self.records.jobs.get(&graph).map_or(&[][..], |graph| &graph.steps);
        let others = self.records.jobs.range(JobId(after.0.saturating_add(1))..);
        let others = others.take_while(|_| graph == JobId(0)).filter(|(_, job)| job.graph().is_none());
        let ids = steps.iter().copied().filter(|&step| step > after).chain(others.map(|(&id, _)| id));
        let (mut jobs, mut cost) = (Vec::new(), 0);
        for info in ids.filter_map(|id| self.info(id).ok()) {
            cost += 1 + info.steps / STEPS_PER_JOB;
            jobs.push(info);
            if cost >= JOBS_PER_LIST {
                break;
            }
        }
        JobList { last: cost < JOBS_PER_LIST, jobs }
    }

    /// Of a job's own tasks. Those that are queued at an agent count as waiting.
    fn counts(self, id: JobId) -> Counts {
        let mut counts = self.records.shown(id).map(|(_, shown)| shown.counts()).unwrap_or_default();
        let dispatcher = self.feeds.all.get(&id).and_then(|feed| self.jobs.dispatcher(feed.claim?));
        let queued = dispatcher.map_or(0, |it| it.queued()).min(counts[TaskState::Running as usize]);
        counts[TaskState::Running as usize] -= queued;
        counts[TaskState::Waiting as usize] += queued;
        counts
    }
}

struct Watch {
    job: JobId,
    version: Option<u64>,
    deadline: Instant,
}

#[derive(Default)]
pub(super) struct Desk {
    /// Those whose request has not been answered in an earlier turn.
    open: BTreeMap<ConnId, Arc<User>>,
    watches: BTreeMap<ConnId, Watch>,
    /// When the watches are next looked at.
    pub due: Option<Instant>,
    answers: Vec<(ConnId, Message)>,
}

impl Desk {
    /// Returns whether the client may make a request now.
    pub fn admit(&mut self, conn: ConnId, user: &Arc<User>) -> bool {
        self.open.insert(conn, user.clone()).is_none()
    }

    pub fn on_client_left(&mut self, conn: ConnId) {
        self.open.remove(&conn);
        self.watches.remove(&conn);
    }

    pub fn answer(&mut self, conn: ConnId, answer: Result<impl Into<Message>, Denied>) {
        self.answers.push((conn, answer.map_or_else(Message::from, Into::into)));
    }

    pub fn on_stored(&mut self, conn: ConnId, answer: Answer, view: View<'_>) {
        let message = match answer {
            Answer::Staged => Ok(Staged {}.into()),
            Answer::Done => unreachable!("the allocator confirms it"),
            Answer::Accepted(job) => Ok(Accepted { job }.into()),
            Answer::Info(job) => view.info(job).map(Message::from),
            Answer::Services(list) => Ok(list.into()),
            Answer::Made(info) => Ok((*info).into()),
        };
        self.answer(conn, message);
    }

    pub fn on_ask(
        &mut self,
        conn: ConnId,
        ask: &AskJob,
        caller: &str,
        records: &Records,
        now: Instant,
    ) -> Result<(), Denied> {
        let job = records.find(ask, caller).ok_or_else(|| match (ask.job.0, &*ask.name) {
            (0, "") => Denied::new(Denial::NotFound, format!("there is no job of {caller}'s yet")),
            (0, name) => Denied::new(
                Denial::NotFound,
                format!("no job is named {name:.200}, of those that are {caller}'s; `kaon jobs` lists them"),
            ),
            _ => no_job(ask.job),
        })?;
        let deadline = now + Duration::from_micros(ask.patience_us).min(LONGEST_PATIENCE);
        self.watches.insert(conn, Watch { job, version: ask.version, deadline });
        self.due = Some(now);
        Ok(())
    }

    /// Answers the watches that are over, and gives all of the turn's answers.
    pub fn end_turn(&mut self, view: View<'_>, now: Instant) -> Vec<Effect> {
        if self.due.is_some_and(|due| due <= now) {
            let is_over = |_: &ConnId, watch: &mut Watch| {
                let has_news = view.records.shown(watch.job).is_none_or(|(job, shown)| {
                    watch.version.map_or(shown.standing.end.is_some(), |version| version != job.version)
                });
                has_news || watch.deadline <= now
            };
            let over = Vec::from_iter(self.watches.extract_if(.., is_over));
            over.into_iter().for_each(|(conn, watch)| self.answer(conn, view.info(watch.job)));
            self.due = self.watches.values().map(|watch| watch.deadline).min();
        }
        let send = |(conn, mut message)| {
            let infos = match &mut message {
                Message::JobInfo(info) => std::slice::from_mut(info),
                Message::JobList(list) => &mut list.jobs,
                _ => &mut [][..],
            };
            let caller = self.open.remove(&conn);
            infos.iter_mut().for_each(|it| {
                it.is_open_to_caller = caller.as_ref().is_some_and(|user| user.may_use(&it.user))
            });
            Effect::Client(conn, message)
        };
        self.answers.drain(..).map(send).collect()
    }
}
