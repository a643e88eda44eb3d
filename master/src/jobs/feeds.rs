//! Joins each unfinished job to its dispatcher: feeds it the tasks that wait, a few at a time, and records what it does.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use kaon_dispatch::{Action, Dispatcher, Expected, History, News, Request};
use kaon_schema::message::{Detach, ImageBlob, Submit};
use kaon_schema::{ClaimId, JobId, Outcome, TaskState, Template};
use rangemap::RangeSet;

use super::gates::{Event, Gate, Verdict};
use super::job::Job;
use super::marks::Mark;
use super::records::Records;
use crate::allocator;
use crate::cluster::agent_table::AgentTable;
use crate::holders::dispatchers::{Effect, Jobs};
use crate::journal::Held;

use crate::store::{Read, StoreError};
use crate::users::UserId;

pub(crate) struct Feed {
    /// Absent until the template has been read.
    pub claim: Option<ClaimId>,
    /// The positions of tasks that wait, and that the dispatcher doesn't have.
    waiting: RangeSet<u64>,
    pub gate: Gate,
    pub expected: Expected,
    /// Some inputs, and the index of the first.
    inputs: (u64, Vec<Vec<u8>>),
    is_reading: bool,
    /// Why its template or its inputs can't be read.
    pub fault: Option<StoreError>,
}

impl Feed {
    pub fn add_waiting(&mut self, range: Range<u64>) {
        self.expected.waiting += range.end - range.start;
        self.waiting.insert(range);
    }
}

#[derive(Default)]
pub(crate) struct Feeds {
    pub all: BTreeMap<JobId, Feed>,
    /// Those whose dispatchers may want more.
    pub changed: BTreeSet<JobId>,
    /// The templates of jobs that were just submitted, which saves reading them back.
    pub fresh_templates: BTreeMap<JobId, Arc<Template>>,
    pub reads: Vec<Read>,
    /// Whether agents from before a restart may yet come back.
    pub awaits_agents: bool,
}

impl Feeds {
    /// Starts a job that has not ended, unless it has been started. Its running tasks are unaccounted for.
    pub fn start(&mut self, id: JobId, records: &Records) {
        let is_open = |job: &&Job| {
            job.decided.standing.end.is_none() && job.steps.is_empty() && !self.all.contains_key(&id)
        };
        let Some(job) = records.jobs.get(&id).filter(is_open) else { return };
        let expected =
            Expected { unaccounted: job.decided.marks.count(TaskState::Running), ..Expected::default() };
        let waiting =
            job.decided.marks.within(0..u64::MAX).filter(|(_, mark)| mark.state == TaskState::Waiting);
        let mut feed = Feed {
            claim: None,
            waiting: RangeSet::new(),
            gate: Gate::new(&job.description.after, waiting.map(|(range, _)| range).collect(), records),
            expected,
            inputs: (0, Vec::new()),
            is_reading: false,
            fault: None,
        };
        feed.gate.release(0..u64::MAX, records).into_iter().for_each(|range| feed.add_waiting(range));
        self.all.insert(id, feed);
        self.changed.insert(id);
    }

    pub fn on_template(&mut self, id: JobId, template: Result<Arc<Template>, StoreError>) {
        if let Some(template) = self.on_read(id, template) {
            self.fresh_templates.insert(id, template);
        }
    }

    pub fn on_inputs(&mut self, id: JobId, inputs: Result<(u64, Vec<Vec<u8>>), StoreError>) {
        if let Some(inputs) = self.on_read(id, inputs) {
            self.all.entry(id).and_modify(|feed| feed.inputs = inputs);
        }
    }

    /// Has the jobs whose reads failed try again.
    pub fn forgive(&mut self) {
        self.changed.extend(self.all.iter_mut().filter_map(|(&id, feed)| feed.fault.take().map(|_| id)));
    }

    /// Tells the jobs that depend on others what has become of those.
    pub fn pass_on(&mut self, records: &mut Records) {
        for (id, event) in std::mem::take(&mut records.dependents.events) {
            let mut tell = |dependent| {
                let Some(feed) = self.all.get_mut(&dependent) else { return };
                feed.gate.on_event(id, &event, records).into_iter().for_each(|range| feed.add_waiting(range));
                self.changed.insert(dependent);
            };
            match event {
                Event::Succeeded(_) => records.dependents.by_index_of(id).for_each(&mut tell),
                Event::Ended => records.dependents.of(id).for_each(&mut tell),
            }
        }
    }

    /// Gives dispatchers what they have an appetite for. A job gets one only when it has a task to run.
    pub fn feed(
        &mut self,
        records: &mut Records,
        jobs: &mut Jobs,
        agent_table: &AgentTable,
        (now, now_us): (Instant, u64),
    ) {
        self.pass_on(records);
        while let Some(id) = self.changed.pop_first() {
            let (Some(feed), Some(job)) = (self.all.get_mut(&id), records.jobs.get(&id)) else { continue };
            feed.expected.is_gated = matches!(feed.gate.verdict(records), Verdict::WaitsFor(_));
            if feed.claim.is_none() {
                let Expected { waiting, unaccounted, is_gated, .. } = feed.expected;
                if unaccounted == 0 && job.decided.standing.is_canceled {
                    self.end(id, (Outcome::Canceled, String::new()), records, now_us);
                    continue;
                }
                if waiting + unaccounted == 0 {
                    if !is_gated {
                        self.end(id, (Outcome::Skipped, String::new()), records, now_us);
                    }
                    continue;
                }
                let Some(mut template) = self.fresh_templates.remove(&id) else {
                    let must_read = feed.fault.is_none() && !std::mem::replace(&mut feed.is_reading, true);
                    self.reads.extend(must_read.then_some(Read::Template(id)));
                    continue;
                };
                let (standing, detach) = (&job.decided.standing, Some(Detach::default()));
                let own = Arc::make_mut(&mut template);
                own.timeout_us = standing.timeout_us;
                standing.on().into_iter().for_each(|on| own.on = on);
                if let Some((digest, bytes)) = standing.bundle.clone() {
                    own.bundle = Some(ImageBlob { digest, bytes });
                }
                let submit = Submit { template, policy: standing.policy(), detach, ..Submit::default() };
                match jobs.open_detached(id, UserId::of(&job.description.owner.0), submit, agent_table, now) {
                    Ok(claim) => feed.claim = Some(claim),
                    Err(refusal) => {
                        feed.fault =
                            Some(StoreError::new(format!("its stored command is damaged: {refusal}")))
                    }
                }
                feed.claim.and_then(|claim| {
                    jobs.with_claim(claim, |dispatcher, out| {
                        dispatcher
                            .set_age(now_us.saturating_sub(job.description.submitted_us), standing.round_us);
                        if standing.is_canceled {
                            dispatcher.cancel(out);
                        }
                        dispatcher.on_failures(job.decided.marks.failures());
                    })
                });
            }
            let Some(claim) = feed.claim else { continue };
            feed.expected.awaits_agents = self.awaits_agents;
            feed.expected.is_stalled = feed.fault.is_some() || records.journal.failure().is_some();
            jobs.with_claim(claim, |dispatcher, _| {
                self.reads.extend(top_up(feed, job, dispatcher, now).map(|index| Read::Inputs(id, index)));
                dispatcher.expect(feed.expected);
            });
        }
    }

    /// Records what the dispatchers have done, and holds what they send until that is stored. Returns whether any
    /// of them may want more tasks.
    pub fn absorb(
        &mut self,
        records: &mut Records,
        jobs: &mut Jobs,
        agent_table: &AgentTable,
        now_us: u64,
    ) -> bool {
        for (id, claim, action) in std::mem::take(&mut jobs.detached_actions) {
            match action {
                Action::Send(agent, message) => {
                    if let kaon_schema::message::HolderToAgent::Tasks(batch) = &message {
                        let tasks = batch.tasks.iter().map(|task| (task.index, task.attempt));
                        records.mark_tasks(id, tasks, |attempt, old| {
                            let history = if attempt == 1 { History::FRESH } else { old().history };
                            Mark { state: TaskState::Running, history, agent }
                        });
                    }
                    records.journal.hold(Held::Effect(Effect::Agent(agent, message.into())));
                }
                Action::Ask(request) => {
                    // A lease has had its chance only once its tasks have left.
                    let is_held =
                        matches!(request, Request::Filled(_)) && records.journal.failure().is_none();
                    let effect = Effect::Allocator(allocator::Mail::Request(claim, request));
                    if is_held {
                        records.journal.hold(Held::Effect(effect))
                    } else {
                        jobs.effects.push(effect)
                    }
                }
                Action::Requeued(index, history) => {
                    records.mark_tasks(id, [(index, history)].into_iter(), |it, _| Mark::waiting(it))
                }
                Action::Tell(News::Finished(Some(agent), reports)) => {
                    records.add_results(id, agent_table.name(agent), reports)
                }
                Action::Tell(News::Ended(end)) => self.end(id, (end.rest, end.message), records, now_us),
                Action::Tell(News::AgentExcluded(agent, why)) => {
                    tracing::warn!("agent {} is excluded from job {}: {why}", agent_table.name(agent), id.0)
                }
                // A task that the job gave up on while it waited is one of the rest.
                Action::Tell(
                    News::Finished(None, _) | News::WaitsForOtherAgent(..) | News::StdinNotReplayable,
                ) => {}
            }
        }
        let is_hungry = |id: &JobId| {
            let feed = self
                .all
                .get(id)
                .filter(|it| it.expected.waiting > 0 && !it.is_reading && !it.expected.is_stalled);
            feed.and_then(|feed| jobs.dispatcher(feed.claim?))
                .is_some_and(|dispatcher| dispatcher.appetite() > 0)
        };
        let hungry = Vec::from_iter(jobs.detached_stepped.iter().copied().filter(is_hungry));
        jobs.detached_stepped.clear();
        self.changed.extend(hungry);
        !self.changed.is_empty() || !records.dependents.events.is_empty()
    }

    /// Ends the running tasks of a job that is marked as canceled.
    pub fn cancel(&mut self, id: JobId, jobs: &mut Jobs) {
        match self.all.get(&id).and_then(|feed| feed.claim) {
            Some(claim) => _ = jobs.with_claim(claim, Dispatcher::cancel),
            None => _ = self.changed.insert(id),
        }
    }

    /// A job that did not give up has skipped, for no reason of its own, just the tasks behind its gate.
    fn end(
        &mut self,
        id: JobId,
        (mut rest, mut message): (Outcome, String),
        records: &mut Records,
        now_us: u64,
    ) {
        self.fresh_templates.remove(&id);
        let feed = self.all.remove(&id).filter(|_| rest == Outcome::Skipped && message.is_empty());
        if let Some(Verdict::BlockedBy(other) | Verdict::WaitsFor(other)) =
            feed.map(|it| it.gate.verdict(records))
        {
            (rest, message) =
                (Outcome::Blocked, format!("it depends on {}, which did not succeed", records.title(other)));
        }
        records.end(id, rest, message, now_us);
    }

    fn on_read<T>(&mut self, id: JobId, read: Result<T, StoreError>) -> Option<T> {
        let feed = self.all.get_mut(&id)?;
        feed.is_reading = false;
        self.changed.insert(id);
        read.map_err(|error| feed.fault = Some(error)).ok()
    }
}

/// Returns an index whose input has to be read before it can go on.
fn top_up(feed: &mut Feed, job: &Job, dispatcher: &mut Dispatcher, now: Instant) -> Option<u64> {
    let mut appetite = if feed.expected.is_stalled || feed.is_reading { 0 } else { dispatcher.appetite() };
    while let Some(first) = feed.waiting.first().filter(|_| appetite > 0).cloned() {
        let (start, inputs) = &feed.inputs;
        let at_hand =
            if job.description.has_inputs { *start..start + inputs.len() as u64 } else { 0..u64::MAX };
        if !at_hand.contains(&first.start) {
            feed.is_reading = true;
            return Some(first.start);
        }
        let taken = first.start..first.end.min(first.start + appetite).min(at_hand.end);
        for (run, mark) in job.decided.marks.within(taken.clone()) {
            for position in run {
                let input = inputs.get((position - start) as usize).cloned().unwrap_or_default();
                dispatcher.on_task(job.positions.index(position), input, mark.history, now);
            }
        }
        appetite -= taken.end - taken.start;
        feed.expected.waiting -= taken.end - taken.start;
        feed.waiting.remove(taken);
    }
    None
}
