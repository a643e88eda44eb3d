//! One shard's jobs. Each has a dispatcher and a claim, which outlive it for a moment, for the next job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kaon_dispatch::{Action, Dispatcher, Refusal};
use kaon_runtime::ConnId;
use kaon_schema::message::{
    Accepted, Denied, JobOutput, Obstacle, OpenClaim, Output, Reason, Stored, StreamCredit, Submit,
};
use kaon_schema::{AgentId, ClaimId, JobId, Message, Resources};

use crate::allocator::{self, Terms, Waiting};
use crate::blobs::service::{Catalog, check_image};
use crate::cluster::agent_table::AgentTable;
use crate::cluster::guests::Guests;
use crate::holders::wait_notice::WaitNotice;
use crate::ids::Counter;
use crate::metrics::JobsMeter;
use crate::users::{User, UserId};

/// The most jobs that one connection may have running.
pub(crate) const JOBS_PER_CLIENT: usize = 1024;

/// What the jobs need sent.
pub(crate) enum Effect {
    Client(ConnId, Message),
    Agent(AgentId, Message),
    /// For an agent, on the connection whose messages it counts.
    Custodian(ConnId, Stored),
    Allocator(allocator::Mail),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum JobError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("one connection may run at most {JOBS_PER_CLIENT} jobs at once")]
    TooMany,
    #[error("calls to an executor are scheduled by their client, under a claim")]
    Calls,
    #[error("{}", .0.message)]
    Quota(Denied),
}

struct Claim {
    dispatcher: Dispatcher,
    user: UserId,
    /// Absent once the job has ended, or its client has left.
    client: Option<ConnId>,
    /// Its job, if that is detached.
    detached: Option<JobId>,
    unfit: Unfitness,
    wait_notice: WaitNotice,
    deadline: Option<Instant>,
    actions: Vec<Action>,
    /// As the metrics have them.
    depths: [u64; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Unfitness {
    Fits,
    Untold,
    /// With its [gist](kaon_schema::message::Unfit::gist).
    Told((Obstacle, Option<Resources>)),
}

pub(crate) struct Jobs {
    shard: u32,
    ids: Counter,
    claim_ids: Counter,
    claims: BTreeMap<ClaimId, Claim>,
    guests: Guests<ClaimId>,
    running: BTreeMap<(ConnId, JobId), ClaimId>,
    lingering: BTreeSet<ClaimId>,
    changed: BTreeSet<ClaimId>,
    deadlines: BTreeSet<(Instant, ClaimId)>,
    waiting: Waiting,
    supply_changed: bool,
    meter: JobsMeter,
    pub catalog: Catalog,
    pub effects: Vec<Effect>,
    /// What detached jobs' dispatchers need done, and which of them have stepped.
    pub detached_actions: Vec<(JobId, ClaimId, Action)>,
    pub detached_stepped: Vec<JobId>,
}

impl Jobs {
    pub fn new(shard: u32, ids: Counter, claim_ids: Counter) -> Self {
        let (detached_actions, detached_stepped) = Default::default();
        let (claims, running, lingering, changed, deadlines, waiting, effects) = Default::default();
        Self {
            shard,
            ids,
            claim_ids,
            claims,
            guests: Guests::default(),
            running,
            lingering,
            changed,
            deadlines,
            waiting,
            supply_changed: false,
            meter: JobsMeter::new(shard),
            catalog: Catalog::default(),
            effects,
            detached_actions,
            detached_stepped,
        }
    }

    pub fn submit(
        &mut self,
        client: ConnId,
        user: &User,
        mut submit: Submit,
        agent_table: &AgentTable,
        now: Instant,
    ) -> Result<(), JobError> {
        if self.jobs_of(client).nth(JOBS_PER_CLIENT - 1).is_some() {
            return Err(JobError::TooMany);
        }
        if submit.template.executor {
            return Err(JobError::Calls);
        }
        check_image(&submit.template).map_err(Refusal::from)?;
        user.check_quota(submit.policy.needs).map_err(JobError::Quota)?;
        submit.policy.needs = user.with_default_mem(submit.policy.needs);
        self.catalog.pin(&mut submit.template);
        let job = self.new_job_id();
        let unfit = if agent_table.fitting(submit.policy.needs, &submit.template.on) == 0 {
            Unfitness::Untold
        } else {
            Unfitness::Fits
        };
        let id = self.take_over_or_open(job, user.id, submit, agent_table, now)?;
        tracing::debug!(job = job.0, claim = id.0, "a run begins");
        self.claims.entry(id).and_modify(|claim| {
            (claim.client, claim.unfit, claim.wait_notice) = (Some(client), unfit, WaitNotice::default())
        });
        self.running.insert((client, job), id);
        self.changed.insert(id);
        self.effects.push(Effect::Client(client, Accepted { job }.into()));
        Ok(())
    }

    /// Starts a dispatcher whose actions go to `detached_actions`.
    pub fn open_detached(
        &mut self,
        job: JobId,
        user: UserId,
        mut submit: Submit,
        agent_table: &AgentTable,
        now: Instant,
    ) -> Result<ClaimId, Refusal> {
        self.catalog.pin(&mut submit.template);
        let id = self.take_over_or_open(job, user, submit, agent_table, now)?;
        self.claims.entry(id).and_modify(|claim| claim.detached = Some(job));
        Ok(id)
    }

    pub fn new_job_id(&mut self) -> JobId {
        JobId(self.ids.take())
    }

    pub fn new_claim_id(&mut self) -> ClaimId {
        ClaimId(self.claim_ids.take())
    }

    pub fn dispatcher(&self, id: ClaimId) -> Option<&Dispatcher> {
        self.claims.get(&id).map(|claim| &claim.dispatcher)
    }

    fn take_over_or_open(
        &mut self,
        job: JobId,
        user: UserId,
        submit: Submit,
        agent_table: &AgentTable,
        now: Instant,
    ) -> Result<ClaimId, Refusal> {
        let suits = |claim: &Claim| claim.user == user && claim.dispatcher.suits(&submit);
        if let Some(id) = self.lingering.iter().copied().find(|id| suits(&self.claims[id])) {
            self.with_claim(id, |dispatcher, _| dispatcher.take_over(job, submit, now)).transpose()?;
            self.lingering.remove(&id);
            return Ok(id);
        }
        let id = self.new_claim_id();
        let terms = Terms::of_job(user, self.shard, OpenClaim::of(&submit.template, &submit.policy));
        let dispatcher = Dispatcher::new(job, submit, agent_table.fitting(terms.slot, &terms.on), now)?;
        let (client, detached, wait_notice, deadline, actions, depths) = Default::default();
        self.claims.insert(
            id,
            Claim {
                dispatcher,
                user,
                client,
                detached,
                unfit: Unfitness::Fits,
                wait_notice,
                deadline,
                actions,
                depths,
            },
        );
        self.effects.push(Effect::Allocator(allocator::Mail::ClaimOpened(id, terms)));
        Ok(id)
    }

    /// Passes an event to a claim's dispatcher. One for a claim that is gone comes too late to matter.
    pub fn with_claim<T>(
        &mut self,
        id: ClaimId,
        event: impl FnOnce(&mut Dispatcher, &mut Vec<Action>) -> T,
    ) -> Option<T> {
        let claim = self.claims.get_mut(&id)?;
        self.changed.insert(id);
        Some(event(&mut claim.dispatcher, &mut claim.actions))
    }

    /// The same for one that gives it a lease on an agent.
    pub fn with_claim_on(&mut self, agent: AgentId, id: ClaimId, event: impl FnOnce(&mut Dispatcher)) {
        if self.with_claim(id, |dispatcher, _| event(dispatcher)).is_some() {
            self.guests.add(agent, id);
        }
    }

    /// Passes an event to the dispatcher of a job, if that is running and is the client's own.
    pub fn with_job<T>(
        &mut self,
        client: ConnId,
        job: JobId,
        event: impl FnOnce(&mut Dispatcher, &mut Vec<Action>) -> T,
    ) -> Option<T> {
        self.with_claim(*self.running.get(&(client, job))?, event)
    }

    pub fn on_output(&mut self, agent: AgentId, output: Output) {
        if self.with_claim(output.claim, |dispatcher, _| dispatcher.on_output(agent, &output)) == Some(true) {
            let claim = &self.claims[&output.claim];
            if let (Some(client), Some(job)) = (claim.client, claim.dispatcher.job()) {
                self.effects.push(Effect::Client(client, JobOutput { job, chunk: output.chunk }.into()));
            }
        }
    }

    pub fn on_stream_credit(&mut self, agent: AgentId, credit: StreamCredit) {
        if let Some(claim) = self.claims.get_mut(&credit.claim)
            && claim.dispatcher.on_stream_credit(agent, &credit)
            && let Some(client) = claim.client
        {
            self.effects.push(Effect::Client(client, credit.into()));
        }
    }

    pub fn on_wait_reason(&mut self, id: ClaimId, reason: &Reason) {
        if let Some(claim) = self.claims.get_mut(&id)
            && let (Some(client), Some(job)) = (claim.client, claim.dispatcher.job())
            && let Some(notice) = claim.wait_notice.on_reason(job, reason)
        {
            self.effects.push(Effect::Client(client, notice.into()));
        }
    }

    /// An attached job lives as long as its client.
    pub fn on_client_left(&mut self, client: ConnId) {
        for (job, id) in self.jobs_of(client).collect::<Vec<_>>() {
            self.with_claim(id, Dispatcher::cancel);
            self.running.remove(&(client, job));
            self.claims.entry(id).and_modify(|claim| claim.client = None);
        }
    }

    pub fn on_agent_lost(&mut self, agent: AgentId, now: Instant) {
        for id in self.guests.remove_agent(agent) {
            self.with_claim(id, |dispatcher, out| dispatcher.on_agent_lost(agent, now, out));
        }
    }

    /// Every claim hears of it, and so only once in a turn, however many agents come or go.
    pub fn on_supply_changed(&mut self) {
        self.supply_changed = true;
    }

    fn tell_supply(&mut self, agent_table: &AgentTable) {
        for claim in self.claims.values_mut() {
            let (needs, on) = (claim.dispatcher.slot(), claim.dispatcher.on());
            let fitting = agent_table.fitting(needs, on);
            let gist = || agent_table.unfit(claim.dispatcher.job()?, needs, on).map(|unfit| unfit.gist());
            claim.unfit = match claim.unfit {
                _ if fitting > 0 => Unfitness::Fits,
                Unfitness::Told(told) if Some(told) == gist() => claim.unfit,
                _ => Unfitness::Untold,
            };
            claim.dispatcher.on_supply(fitting);
        }
        self.changed.extend(self.claims.keys());
    }

    pub fn on_waiting(&mut self, waiting: Waiting) {
        self.waiting = waiting;
        // A claim with idle slots has a deadline, at which they would stop lingering.
        self.changed.extend(self.deadlines.iter().map(|&(_, id)| id));
    }

    /// Steps each dispatcher that has news or a deadline behind it, and says when the next one is due.
    pub fn step(&mut self, agent_table: &AgentTable, now: Instant) -> Option<Instant> {
        if std::mem::take(&mut self.supply_changed) {
            self.tell_supply(agent_table);
        }
        self.changed.extend(self.deadlines.iter().take_while(|(due, _)| *due <= now).map(|&(_, id)| id));
        while let Some(id) = self.changed.pop_first() {
            self.step_claim(id, agent_table, now);
        }
        self.meter.flush();
        self.deadlines.first().map(|&(due, _)| due)
    }

    fn step_claim(&mut self, id: ClaimId, agent_table: &AgentTable, now: Instant) {
        let Some(claim) = self.claims.get_mut(&id) else { return };
        let job = claim.dispatcher.job();
        let due = claim.dispatcher.step(
            now,
            self.waiting.includes_other_than(id, claim.dispatcher.is_revocable()),
            &mut claim.actions,
        );
        let [waiting, running] = claim.dispatcher.depths();
        let is_waiting =
            claim.client.is_some() && waiting > 0 && running == 0 && claim.unfit == Unfitness::Fits;
        if claim.wait_notice.step(is_waiting, now) {
            self.effects.push(Effect::Allocator(allocator::Mail::ExplainWait(id)));
        }
        let due = due.into_iter().chain(claim.wait_notice.deadline()).min();
        if let Some(old) = std::mem::replace(&mut claim.deadline, due) {
            self.deadlines.remove(&(old, id));
        }
        let before = std::mem::replace(&mut claim.depths, claim.dispatcher.depths());
        self.meter.on_step(&claim.actions, before, claim.depths);
        if let Some(job) = claim.detached {
            self.detached_actions.extend(claim.actions.drain(..).map(|action| (job, id, action)));
            self.detached_stepped.push(job);
        }
        let listener = claim.client.zip(job);
        for action in claim.actions.drain(..) {
            match (action, listener) {
                (Action::Send(agent, message), _) => self.effects.push(Effect::Agent(agent, message.into())),
                (Action::Ask(request), _) => {
                    self.effects.push(Effect::Allocator(allocator::Mail::Request(id, request)))
                }
                (Action::Tell(news), Some((client, job))) => {
                    self.effects.push(Effect::Client(
                        client,
                        news.into_message(job, |agent| agent_table.name(agent)).into(),
                    ));
                }
                (Action::Tell(_), None) | (Action::Requeued(..), _) => {}
            }
        }
        if claim.dispatcher.job().is_none() {
            listener.inspect(|listener| _ = self.running.remove(listener));
            claim.client = None;
            self.lingering.insert(id);
        } else if let Some((client, job)) = listener.filter(|_| claim.unfit == Unfitness::Untold)
            && let Some(unfit) = agent_table.unfit(job, claim.dispatcher.slot(), claim.dispatcher.on())
        {
            claim.unfit = Unfitness::Told(unfit.gist());
            self.effects.push(Effect::Client(client, unfit.into()));
        }
        if claim.dispatcher.is_spent() {
            self.claims.remove(&id);
            self.guests.remove_guest(id);
            self.lingering.remove(&id);
            self.effects.push(Effect::Allocator(allocator::Mail::ClaimClosed(id)));
        } else {
            self.deadlines.extend(due.map(|due| (due, id)));
        }
    }

    fn jobs_of(&self, client: ConnId) -> impl Iterator<Item = (JobId, ClaimId)> {
        self.running.range((client, JobId(0))..=(client, JobId(u64::MAX))).map(|(&(_, job), &id)| (job, id))
    }
}
