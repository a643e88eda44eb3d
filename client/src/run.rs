//! One running job, as a stream of events. The job runs no further ahead than its events are taken.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use kaon_runtime::{Mailbox, Sender};
use kaon_schema::message::{Cancel, Credit, Results, Unfit};
use kaon_schema::{Chunk, JobId, Message, Range, limits};

use crate::feed::{self, Feed};
use crate::scheduler::Scheduler;
use crate::stdin::StdinSender;
use crate::{Client, Error, Job, Rest, TaskResult, Tasks};

/// News of a job.
#[non_exhaustive]
pub enum Event {
    /// Output of an attempt that is still running, and may yet be retried.
    Output(Chunk),
    /// A task's result.
    Finished(TaskResult),
    /// No agent can run a task, so the job waits.
    Unfit(Box<Unfit>),
    /// Something that the job's user should hear.
    Notice(String),
    /// The last event, with the tasks that never started because the job gave up.
    Ended(Box<Rest>),
}

/// Steers a run from another thread.
#[derive(Clone)]
pub struct Remote {
    wants_cancel: Arc<AtomicBool>,
    waker: Sender<feed::Mail>,
}

impl Remote {
    /// Ends the running tasks, and starts no more. The run goes on to its end.
    pub fn cancel(&self) {
        self.wants_cancel.store(true, Ordering::Release);
        self.wake();
    }

    /// Makes [`Run::wait`] return.
    pub fn wake(&self) {
        self.waker.ring();
    }
}

/// A job that is running. Dropping it cancels the job.
pub struct Run<'a> {
    scheduler: Scheduler<'a>,
    job: JobId,
    ranges: Vec<Range>,
    feed: Option<Feed>,
    stdin: Option<StdinSender>,
    /// Made only once another thread has something to say.
    mailbox: Option<(Remote, Mailbox<feed::Mail>)>,
    results: VecDeque<TaskResult>,
    /// What was taken and has not been given credit for.
    taken_bytes: u64,
    /// The job's `most_ahead`, and the horizon that the master knows.
    horizon: Option<(u64, u64)>,
    is_held: bool,
    has_ended: bool,
}

impl<'a> Run<'a> {
    pub(crate) fn start(client: &'a mut Client, mut job: Job) -> Result<Self, Error> {
        let mut submit = job.to_submit()?;
        // An embedded cluster's one agent can't be lost.
        let runs_once = job.at_most_once
            || (client.is_embedded() && job.retries == 0 && !job.revocable && !job.preemptible);
        let stdin = job.stdin.take().map(|stdin| StdinSender::new(stdin, runs_once));
        let stdin = stdin.transpose().map_err(Error::Stdin)?;
        let template = Arc::make_mut(&mut submit.template);
        template.stdin = stdin.as_ref().map(StdinSender::describe);
        job.inheritance().add_to(template, &client.door);
        let ranges = if submit.streamed { Vec::new() } else { submit.ranges.clone() };
        let horizon = submit.horizon.map(|most| (most, most));
        let (id, scheduler) = Scheduler::start(client, submit, job.direct)?;
        let (feed, mailbox, results) = Default::default();
        let mut run = Self {
            scheduler,
            job: id,
            ranges,
            feed,
            stdin,
            mailbox,
            results,
            taken_bytes: 0,
            horizon,
            is_held: false,
            has_ended: false,
        };
        if let Tasks::Inputs(inputs) = job.tasks {
            run.feed = Some(Feed::start(inputs, run.remote()?.waker).map_err(Error::Exhausted)?);
        }
        Ok(run)
    }

    /// The job's id.
    pub fn job(&self) -> JobId {
        self.job
    }

    /// How many tasks the job has, once that is known.
    pub fn total(&self) -> Option<u64> {
        match &self.feed {
            Some(feed) => feed.has_ended.then_some(feed.taken),
            None => Some(self.ranges.iter().map(|range| range.count).sum()),
        }
    }

    /// A handle for other threads.
    pub fn remote(&mut self) -> Result<Remote, Error> {
        let (remote, _) = match &mut self.mailbox {
            Some(made) => made,
            unmade => {
                let (waker, mailbox) = Mailbox::new().map_err(Error::Exhausted)?;
                if let Some(stdin) = &self.stdin {
                    stdin.watch(mailbox.as_fd()).map_err(Error::Exhausted)?;
                }
                unmade.insert((Remote { wants_cancel: Arc::default(), waker }, mailbox))
            }
        };
        Ok(remote.clone())
    }

    /// For a job with [`Job::most_ahead`], says that this many tasks, from the first on, are dealt with.
    pub fn advance(&mut self, tasks: u64) {
        if let Some((most_ahead, known)) = &mut self.horizon
            && tasks.saturating_add(*most_ahead - *most_ahead / 4) >= *known
            && tasks.saturating_add(*most_ahead) > *known
        {
            *known = tasks.saturating_add(*most_ahead);
            self.send_credit();
        }
    }

    /// While the job is held, no further task is issued. Those that have been go on.
    pub fn hold(&mut self, is_held: bool) {
        if std::mem::replace(&mut self.is_held, is_held) != is_held {
            self.send_credit();
        }
    }

    /// Waits for the next event. There is none after [`Event::Ended`].
    pub fn next_event(&mut self) -> Result<Option<Event>, Error> {
        loop {
            match self.ready_event()? {
                None if !self.has_ended => self.wait(None)?,
                event => return Ok(event),
            }
        }
    }

    /// The next event that has arrived already.
    pub fn ready_event(&mut self) -> Result<Option<Event>, Error> {
        loop {
            if let Some(result) = self.results.pop_front() {
                self.taken_bytes += result.report.window_bytes();
                return Ok(Some(Event::Finished(result)));
            }
            let Some(message) = (!self.has_ended).then(|| self.scheduler.pop()).transpose()?.flatten() else {
                return Ok(None);
            };
            if let (Message::StreamCredit(credit), Some(stdin)) = (&message, &mut self.stdin)
                && credit.job == self.job
            {
                stdin.on_credit(credit).map_err(Error::Stdin)?;
            }
            if let Some(event) = self.on_message(message) {
                return Ok(Some(event));
            }
        }
    }

    /// Sleeps until more events may be [ready](Self::ready_event), or until the deadline.
    pub fn wait(&mut self, deadline: Option<Instant>) -> Result<(), Error> {
        if self.taken_bytes >= limits::JOB_WINDOW_BYTES / 4 {
            self.send_credit();
        }
        if let Some((remote, mailbox)) = &self.mailbox {
            if remote.wants_cancel.swap(false, Ordering::AcqRel) {
                self.scheduler.send(Cancel { job: self.job });
            }
            self.feed.iter_mut().for_each(|feed| feed.send(self.job, mailbox, &mut self.scheduler));
        }
        let mailbox = self.mailbox.as_ref().map(|(_, mailbox)| mailbox);
        if let Some(stdin) = &mut self.stdin {
            stdin.send(&mut self.scheduler).map_err(Error::Stdin)?;
        }
        let also = self.stdin.as_ref().map(AsFd::as_fd).or(mailbox.map(AsFd::as_fd));
        if self.scheduler.wait(also, deadline)? {
            self.stdin.iter().for_each(StdinSender::acknowledge);
            mailbox.into_iter().for_each(Mailbox::acknowledge);
        }
        Ok(())
    }

    fn on_message(&mut self, message: Message) -> Option<Event> {
        match message {
            Message::Results(results) if results.job == self.job => self.on_results(results),
            Message::JobOutput(output) if output.job == self.job => {
                self.taken_bytes += output.chunk.window_bytes();
                return Some(Event::Output(output.chunk));
            }
            Message::Unfit(unfit) if unfit.job == self.job && self.total() != Some(0) => {
                return Some(Event::Unfit(Box::new(unfit)));
            }
            Message::Notice(notice) if notice.job == self.job => return Some(Event::Notice(notice.message)),
            Message::JobEnd(end) if end.job == self.job => {
                (self.has_ended, self.stdin) = (true, None);
                let inputs = self.feed.take().zip(self.mailbox.take().map(|(_, mailbox)| mailbox));
                return Some(Event::Ended(Box::new(Rest::new(end, self.ranges.clone(), inputs))));
            }
            _ => {}
        }
        None
    }

    fn on_results(&mut self, Results { job, agent, reports }: Results) {
        let agent: Option<Arc<str>> = (!agent.is_empty()).then(|| agent.into());
        self.results.extend(reports.into_iter().map(|report| {
            let input = self.feed.as_mut().and_then(|feed| feed.release(report.index));
            let has_named_input = self.feed.as_ref().is_some_and(|feed| feed.are_named);
            TaskResult { job, step: None, input, has_named_input, agent: agent.clone(), report, lacks: None }
        }));
    }

    fn send_credit(&mut self) {
        let bytes = std::mem::take(&mut self.taken_bytes);
        let horizon = if self.is_held { Some(0) } else { self.horizon.map(|(_, known)| known) };
        self.scheduler.send(Credit { job: self.job, bytes, horizon });
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.scheduler.send(Cancel { job: self.job });
        }
    }
}
