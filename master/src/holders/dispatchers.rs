//! The dispatchers of one shard's jobs, each with its claim.
//!
//! An attached job's dispatcher sends to agents and to its client at once. A detached job's actions are left in
//! `detached_actions`, so that [`jobs`](crate::jobs) can store them first. A claim lingers for a moment after its job has
//! ended, and the user's next job takes over its leases if they fit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use kaon_dispatch::{DispatchAction, DispatchError, Dispatcher};
use kaon_runtime::ConnId;
use kaon_schema::message::{
    Accepted, Credential, Denial, Denied, JobOutput, LessConfined, Obstacle, OpenClaim, Output, Reason,
    RunRequest, StreamCredit, Submit, Unfit,
};
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, Resources};

use super::wait_notice::WaitNotice;
use super::{Caller, ClusterEvent, LeaseHolder, ShardState};
use crate::allocator::{self, ClaimTerms};
use crate::auth::UserId;
use crate::blobs::check_image;
use crate::cluster::agent_index::AgentIndex;
use crate::cluster::agent_table::AgentTable;
use crate::effects::{Effect, Effects};
use crate::metrics::JobsMeter;

/// The most jobs that one connection may have running.
const JOBS_PER_CLIENT: usize = 1024;
pub(crate) const CLAIMS_PER_CLIENT: usize = 4096;

/// Why an attached job or a direct claim is refused. It ends the client's connection, unless that has other claims.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RunRefusal {
    #[error(transparent)]
    Invalid(#[from] DispatchError),
    #[error("one connection may run at most {JOBS_PER_CLIENT} jobs at once")]
    TooManyJobs,
    #[error("one connection may have at most {CLAIMS_PER_CLIENT} claims at once, such as actors; end some")]
    TooManyClaims,
    #[error("calls to an executor are scheduled by their client, under a claim")]
    Calls,
    #[error("{}", .0.message)]
    Quota(Denied),
    #[error(transparent)]
    LessConfined(#[from] LessConfined),
}

impl RunRefusal {
    pub fn into_denied(self) -> Denied {
        match self {
            Self::Quota(denied) => denied,
            Self::Invalid(_) | Self::Calls => Denied::new(Denial::Invalid, self.to_string()),
            Self::TooManyJobs | Self::TooManyClaims | Self::LessConfined(_) => {
                Denied::new(Denial::Forbidden, self.to_string())
            }
        }
    }
}

struct JobClaim {
    dispatcher: Dispatcher,
    user: UserId,
    /// The lease of the task that started its job, if a task did.
    parent: Option<LeaseId>,
    /// `None` once the job has ended or its client has left, and for a detached job.
    client: Option<ConnId>,
    /// Its job, if that is detached.
    detached: Option<JobId>,
    unfit: Unfitness,
    wait_notice: WaitNotice,
    deadline: Option<Instant>,
    actions: Vec<DispatchAction>,
    /// The numbers of waiting and running tasks that the metrics were last given.
    depths: [u64; 2],
}

/// Whether any agent can run the job's tasks, and if none can, whether the client knows.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unfitness {
    Fits,
    Untold,
    /// The client was told, and this is the [gist](kaon_schema::message::Unfit::gist) of it.
    Told((Obstacle, Option<Resources>)),
}

pub(crate) struct Dispatchers {
    claims: BTreeMap<ClaimId, JobClaim>,
    by_agent: AgentIndex<ClaimId>,
    /// The attached jobs that are running.
    running: BTreeMap<(ConnId, JobId), ClaimId>,
    /// The claims whose job has ended.
    lingering: BTreeSet<ClaimId>,
    /// The claims that must step in this turn.
    changed: BTreeSet<ClaimId>,
    deadlines: BTreeSet<(Instant, ClaimId)>,
    supply_changed: bool,
    meter: JobsMeter,
    /// What the dispatchers of detached jobs want done.
    pub detached_actions: Vec<(JobId, ClaimId, DispatchAction)>,
    /// The detached jobs whose dispatchers have stepped.
    pub detached_stepped: Vec<JobId>,
}

impl Dispatchers {
    pub fn new(shard: u32) -> Self {
        Self {
            claims: BTreeMap::new(),
            by_agent: AgentIndex::default(),
            running: BTreeMap::new(),
            lingering: BTreeSet::new(),
            changed: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            supply_changed: false,
            meter: JobsMeter::new(shard),
            detached_actions: Vec::new(),
            detached_stepped: Vec::new(),
        }
    }

    /// Serves a request about an attached job. One that names another client's job, or an ended one, is ignored.
    pub fn on_request(
        &mut self,
        client: ConnId,
        caller: Caller<'_>,
        request: RunRequest,
        shard: &mut ShardState,
    ) -> Result<(), RunRefusal> {
        match request {
            RunRequest::Submit(submit) => self.submit(client, caller, submit, shard)?,
            RunRequest::Inputs(inputs) => {
                self.with_job(client, inputs.job, |dispatcher, _| dispatcher.on_inputs(inputs, shard.now))
                    .transpose()?;
            }
            RunRequest::StreamData(data) => {
                self.with_job(client, data.job, |dispatcher, out| dispatcher.on_stream_data(data, out))
                    .transpose()?;
            }
            RunRequest::Credit(credit) => {
                self.with_job(client, credit.job, |dispatcher, _| dispatcher.on_credit(&credit));
            }
            RunRequest::Cancel(cancel) => {
                self.with_job(client, cancel.job, Dispatcher::cancel);
            }
        }
        Ok(())
    }

    fn submit(
        &mut self,
        client: ConnId,
        caller: Caller<'_>,
        mut submit: Submit,
        shard: &mut ShardState,
    ) -> Result<(), RunRefusal> {
        if self.jobs_of(client).nth(JOBS_PER_CLIENT - 1).is_some() {
            return Err(RunRefusal::TooManyJobs);
        }
        if submit.template.executor {
            return Err(RunRefusal::Calls);
        }
        check_image(&submit.template).map_err(DispatchError::from)?;
        let Caller { user, parent } = caller;
        user.check_quota(submit.policy.needs).map_err(RunRefusal::Quota)?;
        submit.policy.needs = user.with_default_mem(submit.policy.needs);
        if let Some(parent) = parent {
            parent.check_claim(&OpenClaim::of(&submit.template, &submit.policy))?;
            parent.check_template(&submit.template)?;
        }
        let job = shard.ids.new_job_id();
        let fits = shard.agents.fitting(submit.policy.needs, &submit.template.on) > 0;
        let id = self.take_over_or_open(job, user.id, parent, submit, shard)?;
        tracing::debug!(job = job.0, claim = id.0, "a run begins");
        if let Some(claim) = self.claims.get_mut(&id) {
            claim.client = Some(client);
            claim.unfit = if fits { Unfitness::Fits } else { Unfitness::Untold };
            claim.wait_notice = WaitNotice::default();
        }
        self.running.insert((client, job), id);
        self.changed.insert(id);
        shard.effects.tell_client(client, Accepted { job });
        Ok(())
    }

    /// Starts a dispatcher whose actions go to `detached_actions`.
    pub fn open_detached(
        &mut self,
        job: JobId,
        user: UserId,
        submit: Submit,
        shard: &mut ShardState,
    ) -> Result<ClaimId, DispatchError> {
        let id = self.take_over_or_open(job, user, None, submit, shard)?;
        self.claims.entry(id).and_modify(|claim| claim.detached = Some(job));
        Ok(id)
    }

    pub fn dispatcher(&self, id: ClaimId) -> Option<&Dispatcher> {
        self.claims.get(&id).map(|claim| &claim.dispatcher)
    }

    fn take_over_or_open(
        &mut self,
        job: JobId,
        user: UserId,
        parent: Option<&Arc<Credential>>,
        mut submit: Submit,
        shard: &mut ShardState,
    ) -> Result<ClaimId, DispatchError> {
        shard.pin_image(&mut submit.template);
        let parent_lease = parent.map(|it| it.lease);
        let suits = |claim: &JobClaim| {
            (claim.user, claim.parent) == (user, parent_lease) && claim.dispatcher.suits(&submit)
        };
        if let Some(id) = self.lingering.iter().copied().find(|id| suits(&self.claims[id])) {
            self.with_claim(id, |dispatcher, _| dispatcher.take_over(job, submit, shard.now)).transpose()?;
            self.lingering.remove(&id);
            return Ok(id);
        }
        let id = shard.ids.new_claim_id();
        let terms = ClaimTerms::of_job(user, shard.index, OpenClaim::of(&submit.template, &submit.policy));
        let terms = ClaimTerms { parent: parent.cloned(), ..terms };
        let claim = JobClaim {
            dispatcher: Dispatcher::new(job, submit, shard.agents.fitting(terms.slot, &terms.on), shard.now)?,
            user,
            parent: parent_lease,
            client: None,
            detached: None,
            unfit: Unfitness::Fits,
            wait_notice: WaitNotice::default(),
            deadline: None,
            actions: Vec::new(),
            depths: [0; 2],
        };
        self.claims.insert(id, claim);
        shard.effects.tell_allocator(allocator::AllocatorMail::ClaimOpened(id, terms));
        Ok(id)
    }

    /// Passes an event to a claim's dispatcher. An event for a closed claim is dropped.
    pub fn with_claim<T>(
        &mut self,
        id: ClaimId,
        event: impl FnOnce(&mut Dispatcher, &mut Vec<DispatchAction>) -> T,
    ) -> Option<T> {
        let claim = self.claims.get_mut(&id)?;
        self.changed.insert(id);
        Some(event(&mut claim.dispatcher, &mut claim.actions))
    }

    /// Passes an event that gives the claim a lease on `agent`.
    pub fn with_claim_on(&mut self, agent: AgentId, id: ClaimId, event: impl FnOnce(&mut Dispatcher)) {
        if self.with_claim(id, |dispatcher, _| event(dispatcher)).is_some() {
            self.by_agent.add(agent, id);
        }
    }

    /// Passes an event to the dispatcher of a job, if that is running and is the client's own.
    fn with_job<T>(
        &mut self,
        client: ConnId,
        job: JobId,
        event: impl FnOnce(&mut Dispatcher, &mut Vec<DispatchAction>) -> T,
    ) -> Option<T> {
        self.with_claim(*self.running.get(&(client, job))?, event)
    }

    pub fn on_output(&mut self, agent: AgentId, output: Output, effects: &mut Effects) {
        if self.with_claim(output.claim, |dispatcher, _| dispatcher.on_output(agent, &output)) == Some(true) {
            let claim = &self.claims[&output.claim];
            if let (Some(client), Some(job)) = (claim.client, claim.dispatcher.job()) {
                effects.tell_client(client, JobOutput { job, chunk: output.chunk });
            }
        }
    }

    pub fn on_stream_credit(&mut self, agent: AgentId, credit: StreamCredit, effects: &mut Effects) {
        if let Some(claim) = self.claims.get_mut(&credit.claim)
            && claim.dispatcher.on_stream_credit(agent, &credit)
            && let Some(client) = claim.client
        {
            effects.tell_client(client, credit);
        }
    }

    fn on_wait_reason(&mut self, id: ClaimId, reason: &Reason, effects: &mut Effects) {
        if let Some(claim) = self.claims.get_mut(&id)
            && let (Some(client), Some(job)) = (claim.client, claim.dispatcher.job())
        {
            let notice = claim.wait_notice.on_reason(job, reason);
            if reason.obstacle == Obstacle::Ancestors {
                effects.tell_client(client, Unfit { job, nearest: None, reason: reason.clone() });
            } else if let Some(notice) = notice {
                effects.tell_client(client, notice);
            }
        }
    }

    /// An attached job lives as long as its client.
    fn on_client_left(&mut self, client: ConnId) {
        for (job, id) in self.jobs_of(client).collect::<Vec<_>>() {
            self.with_claim(id, Dispatcher::cancel);
            self.running.remove(&(client, job));
            self.claims.entry(id).and_modify(|claim| claim.client = None);
        }
    }

    fn tell_supply(&mut self, agent_table: &AgentTable) {
        for claim in self.claims.values_mut() {
            let (needs, on) = (claim.dispatcher.slot(), claim.dispatcher.on());
            let fitting = agent_table.fitting(needs, on);
            let cause_key =
                || agent_table.unfit(claim.dispatcher.job()?, needs, on).map(|unfit| unfit.cause_key());
            claim.unfit = match claim.unfit {
                _ if fitting > 0 => Unfitness::Fits,
                Unfitness::Told(told) if Some(told) == cause_key() => claim.unfit,
                _ => Unfitness::Untold,
            };
            claim.dispatcher.on_supply(fitting);
        }
        self.changed.extend(self.claims.keys());
    }

    fn step_claim(&mut self, id: ClaimId, shard: &mut ShardState) {
        let now = shard.now;
        let Some(claim) = self.claims.get_mut(&id) else { return };
        let job = claim.dispatcher.job();
        let due = claim.dispatcher.step(
            now,
            shard.waiting.includes_other_than(id, claim.dispatcher.is_revocable()),
            &mut claim.actions,
        );
        let [waiting, running] = claim.dispatcher.depths();
        let is_waiting =
            claim.client.is_some() && waiting > 0 && running == 0 && claim.unfit == Unfitness::Fits;
        if claim.wait_notice.step(is_waiting, now) {
            shard.effects.tell_allocator(allocator::AllocatorMail::ExplainWait(id));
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
                (DispatchAction::Send(agent, message), _) => {
                    shard.effects.push(Effect::Lease(agent, message))
                }
                (DispatchAction::Ask(request), _) => shard.ask_allocator(id, request),
                (DispatchAction::Tell(event), Some((client, job))) => {
                    let message = event.into_message(job, |agent| shard.agents.name(agent));
                    shard.effects.tell_client(client, message);
                }
                (DispatchAction::Tell(_), None) | (DispatchAction::Requeued(..), _) => {}
            }
        }
        if claim.dispatcher.job().is_none() {
            if let Some(listener) = listener {
                self.running.remove(&listener);
            }
            claim.client = None;
            self.lingering.insert(id);
        } else if claim.unfit == Unfitness::Untold
            && let Some((client, job)) = listener
            && let Some(unfit) = shard.agents.unfit(job, claim.dispatcher.slot(), claim.dispatcher.on())
        {
            claim.unfit = Unfitness::Told(unfit.cause_key());
            shard.effects.tell_client(client, unfit);
        }
        if claim.dispatcher.is_spent() {
            self.claims.remove(&id);
            self.by_agent.remove_holder(id);
            self.lingering.remove(&id);
            shard.close_claim(id);
        } else if let Some(due) = due {
            self.deadlines.insert((due, id));
        }
    }

    fn jobs_of(&self, client: ConnId) -> impl Iterator<Item = (JobId, ClaimId)> {
        self.running.range((client, JobId(0))..=(client, JobId(u64::MAX))).map(|(&(_, job), &id)| (job, id))
    }
}

impl LeaseHolder for Dispatchers {
    fn on_event(&mut self, event: ClusterEvent<'_>, shard: &mut ShardState) {
        // Every claim must hear of the supply, so that happens once in a turn, however many agents come or go.
        self.supply_changed |= event.changes_supply();
        match event {
            ClusterEvent::AgentDisconnected(agent) => {
                for id in self.by_agent.remove_agent(agent) {
                    self.with_claim(id, |dispatcher, out| dispatcher.on_agent_lost(agent, shard.now, out));
                }
            }
            // Only claims with idle slots care, and each of those has a deadline for giving them back.
            ClusterEvent::ContentionChanged => self.changed.extend(self.deadlines.iter().map(|&(_, id)| id)),
            ClusterEvent::WaitReason(claim, reason) => self.on_wait_reason(claim, reason, &mut shard.effects),
            ClusterEvent::ClientLeft(client) => self.on_client_left(client),
            _ => {}
        }
    }

    fn end_turn(&mut self, shard: &mut ShardState) -> Option<Instant> {
        if std::mem::take(&mut self.supply_changed) {
            self.tell_supply(&shard.agents);
        }
        self.changed
            .extend(self.deadlines.iter().take_while(|(due, _)| *due <= shard.now).map(|&(_, id)| id));
        while let Some(id) = self.changed.pop_first() {
            self.step_claim(id, shard);
        }
        self.meter.flush();
        self.deadlines.first().map(|&(due, _)| due)
    }
}
