//! One job's fate: which attempts are final, which are tried again and where, and when it gives up.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use kaon_schema::message::{Inputs, JobEnd, Submit};
use kaon_schema::{AgentId, InvalidJob, JobId, Outcome, Policy, Report, Template, limits};

use crate::backlog::{Backlog, Care, Opening, PATIENCE, Task};
use crate::health::{Health, Strike};
use crate::leases::Lease;
use crate::prefetch::Prefetch;
use crate::stdin::StdinRelay;
use crate::{Action, History, News};

/// A task that can't start on this many agents is taken to be at fault itself.
const MOST_AGENTS_TRIED: usize = 32;
const REFUSAL_BYTES: usize = 512;

/// Why what a client sent is refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Refusal {
    #[error(transparent)]
    Invalid(#[from] InvalidJob),
    #[error("inputs were sent to a job that takes no more")]
    Closed,
    #[error("more inputs were sent than the window allows")]
    Window,
    #[error(transparent)]
    Stream(#[from] kaon_schema::BadStreamData),
}

/// A detached job's tasks that its dispatcher doesn't have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Expected {
    /// Those that wait in the store.
    pub waiting: u64,
    /// Whether more may come to wait, when what they depend on has succeeded.
    pub is_gated: bool,
    /// Those that an earlier master sent out, and whose agents have not reported yet.
    pub unaccounted: u64,
    /// Whether none of those that wait can come for now.
    pub is_stalled: bool,
    /// Whether agents may yet come back, on which a task that starts on none of the others would.
    pub awaits_agents: bool,
}

pub(crate) struct Job {
    pub id: JobId,
    pub template: Arc<Template>,
    pub policy: Policy,
    pub backlog: Backlog,
    pub health: Health,
    prefetch: Prefetch,
    pub stdin: Option<StdinRelay>,
    /// What becomes of the tasks that haven't started, once the job has given up.
    rest: Option<(Outcome, String)>,
    failures: u64,
    pub is_detached: bool,
    pub age_us: u64,
    pub round_us: u64,
    /// What a detached job's driver has yet to add, and to adopt.
    pub expected: Expected,
    /// Of a detached job: the tasks that have come back since the last review.
    requeued: Vec<(u64, History)>,
    ever_started: bool,
    told_stranded: bool,
    /// Streamed inputs that have no result yet, and their bytes.
    inputs_held: (usize, usize),
    /// Inputs that the client has refused: how many came before each, and why.
    refusals: VecDeque<(u64, String)>,
    /// Output and results that the client has not consumed.
    pub unconsumed_bytes: u64,
}

impl Job {
    pub fn new(id: JobId, submit: Submit, now: Instant) -> Result<Self, Refusal> {
        submit.template.check_for_job(&submit.policy)?;
        let counts_from_0 = submit.streamed && (submit.template.executor || submit.detach.is_some());
        let ranges = if counts_from_0 { Vec::new() } else { submit.ranges };
        kaon_schema::count_tasks(&ranges)?;
        if submit.template.stdin.is_some() && submit.detach.is_some() {
            return Err(InvalidJob::Stdin.into());
        }
        Ok(Self {
            id,
            prefetch: Prefetch::new(submit.template.executor),
            stdin: submit.template.stdin.as_ref().map(StdinRelay::new),
            template: submit.template,
            policy: submit.policy,
            backlog: Backlog::new(ranges, submit.streamed, submit.horizon, now),
            health: Health::default(),
            rest: None,
            failures: 0,
            is_detached: submit.detach.is_some(),
            age_us: 0,
            round_us: 0,
            expected: Expected::default(),
            requeued: Vec::new(),
            ever_started: false,
            told_stranded: false,
            inputs_held: (0, 0),
            refusals: VecDeque::new(),
            unconsumed_bytes: 0,
        })
    }

    pub fn add_inputs(&mut self, inputs: Inputs, now: Instant) -> Result<(), Refusal> {
        if self.rest.is_some() {
            return Ok(());
        }
        if !self.backlog.takes_inputs(inputs.inputs.len()) {
            return Err(Refusal::Closed);
        }
        for input in inputs.inputs {
            kaon_schema::check_input(&input.bytes)?;
            self.inputs_held = (self.inputs_held.0 + 1, self.inputs_held.1 + input.bytes.len());
            if self.inputs_held.0 > limits::INPUT_WINDOW_TASKS
                || self.inputs_held.1 > limits::INPUT_WINDOW_BYTES
            {
                return Err(Refusal::Window);
            }
            if !input.refusal.is_empty() {
                let why = &input.refusal[..input.refusal.floor_char_boundary(REFUSAL_BYTES)];
                self.refusals.push_back((self.backlog.issued_and_fresh(), why.into()));
            }
            self.backlog.push_input(input.bytes, now);
        }
        self.backlog.open = !inputs.last;
        Ok(())
    }

    /// A client's own calls need no window: it holds them either way.
    pub fn add_call(&mut self, input: Vec<u8>, now: Instant) {
        self.backlog.push_input(input, now);
    }

    /// Whether the client is so far behind that nothing more may be made for it.
    pub fn is_paused(&self) -> bool {
        // A detached job is held back by its store, which every message to an agent waits for.
        !self.is_detached && self.unconsumed_bytes >= limits::JOB_WINDOW_BYTES
    }

    pub fn runnable(&self) -> u64 {
        if self.is_paused() { 0 } else { self.backlog.runnable() }
    }

    /// How many more could run once the driver has added them.
    pub fn to_come(&self) -> u64 {
        if self.rest.is_some() || self.expected.is_stalled { 0 } else { self.expected.waiting }
    }

    pub fn has_given_up(&self) -> bool {
        self.rest.is_some()
    }

    pub fn is_exhausted(&self) -> bool {
        let Expected { waiting, unaccounted, is_gated, .. } = self.expected;
        self.backlog.is_exhausted()
            && unaccounted == 0
            && ((waiting == 0 && !is_gated) || self.rest.is_some())
    }

    /// A job with a failure limit queues nothing, so that no task starts after the limit is reached.
    /// Nor is anything queued where it might only fail, or would be lost with its agent for good.
    pub fn depth(&self, lease: &Lease) -> u32 {
        let queues = self.policy.max_failures.is_none()
            && !self.policy.at_most_once
            && !self.health.is_unproven(lease.agent);
        if queues { self.prefetch.depth(lease.slots) } else { 0 }
    }

    /// The next task for a lease. One that its client has refused fails when its turn comes, which keeps them in order.
    pub fn take(&mut self, lease: &Lease, now: Instant, out: &mut Vec<Action>) -> Option<Task> {
        while self.rest.is_none() {
            let task = self.take_any(lease, now)?;
            let is_refused = self.refusals.front().is_some_and(|(before, _)| *before < self.backlog.issued);
            let Some((_, message)) = is_refused.then(|| self.refusals.pop_front()).flatten() else {
                self.health.streaks.on_sent(lease.agent);
                return Some(task);
            };
            let mut report =
                Report { attempt: 1, outcome: Outcome::BadDirectory, message, ..Report::default() };
            self.finish(task, &mut report, out);
            out.push(Action::Tell(News::Finished(None, vec![report])));
        }
        None
    }

    fn take_any(&mut self, lease: &Lease, now: Instant) -> Option<Task> {
        let (agent, queued) = (lease.agent, lease.idle_slots() == 0);
        if self.health.is_benched(agent) {
            return None;
        }
        let takes_last_life =
            self.backlog.has_last_life() && !lease.tasks.values().any(Task::is_on_last_life);
        self.backlog.take(
            Opening { agent, takes_fresh: self.health.takes_fresh(agent), takes_last_life, queued },
            now,
        )
    }

    /// The agents on which a slot is of no use now. Sorted.
    pub fn unwelcome(&self) -> Vec<AgentId> {
        let mut agents = self.backlog.unwelcome(self.health.doubted());
        agents.extend(self.health.doubted().filter(|&agent| self.health.is_benched(agent)));
        agents.sort_unstable();
        agents.dedup();
        agents
    }

    /// Takes the end of an attempt. Returns whether the report, as it is left, is the task's result.
    pub fn on_report(
        &mut self,
        mut task: Task,
        report: &mut Report,
        lease: &Lease,
        now: Instant,
        out: &mut Vec<Action>,
    ) -> bool {
        let agent = lease.agent;
        let is_interrupted =
            report.outcome == Outcome::Evicted || (report.outcome == Outcome::Lost && report.is_blameless);
        if is_interrupted && !self.policy.at_most_once && !self.is_stdin_spent() {
            task.attempt = task.attempt.saturating_add(1);
            self.requeue(task, now);
            return false;
        }
        if matches!(report.outcome, Outcome::Lost | Outcome::Evicted) {
            let Some(mut result) = self.on_lost(task, now, out) else { return false };
            if report.is_blameless && self.policy.at_most_once {
                result.message = format!("{}, and it may run at most once", report.message);
            }
            *report = result;
            return true;
        }
        if !self.template.untraced {
            self.time_stages(&task, lease, report, now);
        }
        let waited_us = task.sent_at.saturating_duration_since(task.ready_at).as_micros() as u64;
        report.queued_us = report.queued_us.saturating_add(waited_us);
        let at_launch = report.outcome.is_launch_failure();
        // An executor that refuses a call has started, and gives the call's error as a value.
        if at_launch && self.template.executor && !report.value.is_empty() {
            self.ever_started = true;
            self.health.on_refusal(agent);
        }
        if !at_launch {
            self.ever_started = true;
            self.prefetch.observe(report.run_us);
            if !report.succeeded() && self.rest.is_none() {
                self.health.streaks.on_failure(agent);
            }
        }
        if report.succeeded() {
            self.health.on_success(agent);
        } else if self.is_stdin_spent() && !at_launch {
            if self.rest.is_none() && task.history().retries_used < self.policy.retries {
                out.push(Action::Tell(News::StdinSpent));
            }
        } else if self.rest.is_none()
            && self.plan_another_try(
                &mut task,
                report,
                Strike { agent, at_launch, is_telling: at_launch && self.template.starts_alike() },
            )
        {
            self.requeue(task, now);
            return false;
        }
        self.finish(task, report, out);
        true
    }

    /// Takes a task that never started.
    pub fn on_returned(&mut self, task: Task, now: Instant) {
        self.requeue(task, now);
    }

    /// Takes a task that was out on a lost agent. Returns its result if it may not run again.
    pub fn on_lost(&mut self, mut task: Task, now: Instant, out: &mut Vec<Action>) -> Option<Report> {
        let mut next = task.history().after_loss(task.index, &self.policy);
        if next.is_ok() && self.is_stdin_spent() {
            out.push(Action::Tell(News::StdinSpent));
            let message = "it was cut off after it had read its stdin".into();
            next = Err(Box::new(Report {
                attempt: task.attempt,
                outcome: Outcome::Lost,
                message,
                ..Report::default()
            }));
        }
        match next {
            Ok(history) => task.set_history(history),
            Err(mut report) => {
                self.finish(task, &mut report, out);
                return Some(*report);
            }
        }
        self.requeue(task, now);
        None
    }

    pub fn count_failures(&mut self, more: u64) {
        self.failures += more;
        if self.policy.max_failures.is_some_and(|most| self.failures >= most) {
            self.give_up(Outcome::Skipped, "the job reached its limit of failures".into());
        }
    }

    pub fn give_up(&mut self, outcome: Outcome, message: String) {
        self.rest.get_or_insert((outcome, message));
    }

    /// Acts on the time and on what the last events left. Says when it next has to.
    pub fn review(&mut self, now: Instant, out: &mut Vec<Action>) -> Option<Instant> {
        out.extend(self.requeued.drain(..).map(|(index, history)| Action::Requeued(index, history)));
        if let Some((outcome, message)) = self.rest.clone() {
            for task in self.backlog.clear() {
                let mut report = Report {
                    attempt: task.attempt - 1,
                    outcome,
                    message: message.clone(),
                    ..Report::default()
                };
                self.finish(task, &mut report, out);
                out.push(Action::Tell(News::Finished(None, vec![report])));
            }
        }
        self.health.pardon_if_alone();
        let health = &self.health;
        self.backlog.relax(now, |care, moved_at| {
            !health.has_other_than(&care.avoid) || (!care.firmly && now >= moved_at + PATIENCE)
        });
        let stranded = self.backlog.impatient().find(|&(_, due)| due <= now);
        if let Some((care, _)) = stranded.filter(|_| !self.told_stranded) {
            out.push(Action::Tell(News::Stranded(care.avoid[0], health.last_failure(care.avoid[0]))));
            self.told_stranded = true;
        }
        self.backlog.impatient().map(|(_, due)| due).filter(|&due| due > now).min()
    }

    pub fn end(&self) -> JobEnd {
        let (rest, message) = self.rest.clone().unwrap_or((Outcome::Skipped, String::new()));
        JobEnd { job: self.id, issued: self.backlog.issued, rest, message }
    }

    /// Only spans cross hosts, so clocks needn't agree. What the agent doesn't account for of the round trip is taken
    /// to be half the way there and half the way back.
    fn time_stages(&self, task: &Task, lease: &Lease, report: &mut Report, now: Instant) {
        let start = self.backlog.submitted_at;
        let at = |time: Instant| self.age_us + time.saturating_duration_since(start).as_micros() as u64;
        // A detached job's tasks all came with it or with its retry, whenever they are fed to its dispatcher.
        let submitted = if self.is_detached { self.round_us } else { at(task.ready_at) };
        let (leased, sent) = (at(lease.since.unwrap_or(task.sent_at)).max(submitted), at(task.sent_at));
        let at_agent = report.queued_us.saturating_add(report.run_us).saturating_add(report.reported_us);
        let travel = at(now).saturating_sub(sent).saturating_sub(at_agent);
        (report.submitted_us, report.leased_us, report.sent_us) =
            (submitted, leased - submitted, sent.saturating_sub(leased));
        (report.received_us, report.spawned_us) = ((travel / 2).max(1), report.queued_us);
        report.reported_us = report.reported_us.saturating_add(travel - travel / 2);
    }

    fn is_stdin_spent(&self) -> bool {
        self.stdin.as_ref().is_some_and(|stdin| stdin.is_spent)
    }

    fn requeue(&mut self, task: Task, now: Instant) {
        self.requeued.extend(self.is_detached.then(|| (task.index, task.history())));
        self.backlog.push_again(task, now);
    }

    /// A task that couldn't start goes on to other agents free of charge. Anything else costs a retry.
    fn plan_another_try(&mut self, task: &mut Task, report: &Report, strike: Strike) -> bool {
        let retries_used = task.past.as_ref().map_or(0, |past| past.retries_used);
        if !strike.at_launch && retries_used >= self.policy.retries {
            return false;
        }
        let past = task.past.get_or_insert_default();
        if !past.strikes.iter().any(|old| (old.agent, old.at_launch) == (strike.agent, strike.at_launch)) {
            self.health.on_strike(strike, report);
            past.strikes.push(strike);
        }
        let mut tried: Vec<AgentId> = past
            .strikes
            .iter()
            .filter(|old| old.at_launch || !strike.at_launch)
            .map(|old| old.agent)
            .collect();
        tried.sort_unstable();
        tried.dedup();
        let untried_left = self.health.has_other_than(&tried) && tried.len() < MOST_AGENTS_TRIED;
        if strike.at_launch && untried_left {
            past.care = Care { avoid: tried, firmly: true, suspicion: past.care.suspicion };
            return true;
        }
        // A host can be short of processes for a moment. An executor that ends before it is ready will again.
        if strike.at_launch
            && (report.outcome != Outcome::SpawnFailed || self.template.executor)
            && !self.ever_started
            && self.template.starts_alike()
        {
            self.give_up(report.outcome, report.message.clone());
            return false;
        }
        if retries_used >= self.policy.retries {
            return false;
        }
        let avoid = if untried_left { tried } else { vec![strike.agent] };
        past.care = Care { avoid, firmly: false, suspicion: past.care.suspicion };
        past.retries_used += 1;
        task.attempt += 1;
        true
    }

    fn finish(&mut self, task: Task, report: &mut Report, out: &mut Vec<Action>) {
        report.index = task.index;
        let ran = matches!(report.outcome, Outcome::Exited | Outcome::Signaled | Outcome::TimedOut);
        for strike in task.past.into_iter().flat_map(|past| past.strikes) {
            let benched = self.health.resolve(strike, report.succeeded() || (strike.at_launch && ran));
            out.extend(benched.map(|reason| Action::Tell(News::Benched(strike.agent, reason))));
        }
        self.count_failures((!report.succeeded()).into());
        self.inputs_held =
            (self.inputs_held.0.saturating_sub(1), self.inputs_held.1.saturating_sub(task.input.len()));
        self.unconsumed_bytes += report.window_bytes();
    }
}
