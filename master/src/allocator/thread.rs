//! The allocator's thread. It has no sockets, so it waits only for its mailbox.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use kaon_dispatch::AllocatorRequest;
use kaon_runtime::{BusyPoll, ConnId, ShardSenders};
use kaon_schema::message::{Done, Explanation, Freed, Installed, Lend, RevokeUser, Slack, Vacant};
use kaon_schema::{AgentId, ClaimId, Message, STORE_SHARD};
use rustc_hash::FxHashMap;

use super::{Allocator, Bulk, ClaimTerms, TaskClient, TaskClientEvent};
use crate::auth::UserTable;
use crate::ids::owner;
use crate::mailbox::contention::Contention;
use crate::mailbox::member::{DrainState, JoinedAgent};
use crate::mailbox::{MasterMail, ShardEvent};
use crate::metrics::AllocatorMeter;
use crate::usage::ReadingPurpose;
use crate::work::WorkQuery;

/// What shards tell the allocator.
pub(crate) enum AllocatorMail {
    AgentJoined(Arc<JoinedAgent>),
    /// Each shard that had a connection to it may say so, and why.
    AgentLost {
        agent: AgentId,
        why: String,
        has_hung_up: bool,
    },
    AgentRetires {
        agent: AgentId,
        is_stopping: bool,
    },
    /// No agent of an earlier start is awaited any more.
    Recovered,
    /// Whether the agent of this name is drained, whenever it is in the cluster.
    Drained(String, bool),
    /// Every shard is to forget the lost agent of this name.
    AgentForgotten(String),
    Users(Arc<UserTable>),
    /// A query on its way from one shard to the next.
    Work(Box<WorkQuery>),
    /// The first shard wants what has been leased since it last heard.
    ReadUsage(ReadingPurpose),
    /// A client of the first shard is told that its change is done, once every shard has what came of it.
    Confirm(ConnId),
    /// A client of the first shard asks what a claim waits for.
    Explain(ConnId, ClaimId),
    /// A claim's own shard asks what it waits for.
    ExplainWait(ClaimId),
    Freed(AgentId, Freed),
    Vacant(AgentId, Vacant),
    Slack(AgentId, Slack),
    ClaimOpened(ClaimId, ClaimTerms),
    Installed(AgentId, Installed),
    ClaimEmptied(ClaimId),
    ClaimClosed(ClaimId),
    ClaimRevoked(ClaimId),
    Request(ClaimId, AllocatorRequest),
    Bulk(ClaimId, AgentId, Bulk),
    TaskClient(TaskClient, TaskClientEvent),
    /// From the direct client that has the claim.
    Lend(Lend),
}

/// The most batches that are handled before the allocator acts.
const BATCHES_PER_PASS: usize = 256;

/// How often usage goes to the store. It is that much longer for each so many agents, since each has an entry there.
const USAGE_INTERVAL: Duration = Duration::from_secs(10);
const AGENTS_PER_USAGE_INTERVAL: usize = 2000;

enum PendingAnswer {
    Done(ConnId),
    Explanation(ConnId, ClaimId),
}

struct AgentRecovery {
    awaits_agents: bool,
    /// The agents that have rejoined, and have yet to report their leases.
    unreported: BTreeSet<AgentId>,
}

/// The allocator, between its mailbox and the shards'.
pub struct AllocatorLoop {
    allocator: Allocator,
    /// What the allocator's times count from.
    started: Instant,
    /// Present while there is usage that the first shard hasn't heard of.
    usage_due: Option<Instant>,
    waiting: Contention,
    members: FxHashMap<AgentId, (Arc<JoinedAgent>, DrainState)>,
    drained: BTreeSet<String>,
    /// The agents that have said that they are stopping, so that their loss is no warning.
    stopping: BTreeSet<AgentId>,
    /// Present until all is known of the leases from before the master's start.
    recovery: Option<AgentRecovery>,
    /// The agents whose leases have changed in this pass.
    touched: Vec<AgentId>,
    /// What clients are told at the end of this pass.
    answers: Vec<PendingAnswer>,
    mailbox: Receiver<Vec<AllocatorMail>>,
    shards: ShardSenders<MasterMail>,
}

impl AllocatorLoop {
    pub(crate) fn new(
        mut allocator: Allocator,
        started: Instant,
        drained: BTreeSet<String>,
        awaits_agents: bool,
        mailbox: Receiver<Vec<AllocatorMail>>,
        shards: ShardSenders<MasterMail>,
    ) -> Self {
        allocator.set_recovering(awaits_agents);
        Self {
            stopping: BTreeSet::new(),
            recovery: awaits_agents.then(|| AgentRecovery { awaits_agents, unreported: BTreeSet::new() }),
            allocator,
            started,
            usage_due: None,
            answers: Vec::new(),
            waiting: Contention::default(),
            members: FxHashMap::default(),
            drained,
            touched: Vec::new(),
            mailbox,
            shards,
        }
    }

    /// Runs until every shard has stopped.
    pub(crate) fn run(mut self, mut busy_poll: BusyPoll) {
        self.update_metrics();
        loop {
            let first = match self.next_deadline() {
                Some(due) => self.mailbox.recv_timeout(due.saturating_duration_since(Instant::now())),
                None => self.mailbox.recv().map_err(RecvTimeoutError::from),
            };
            match first {
                Ok(first) => self.work(first, Instant::now()),
                Err(RecvTimeoutError::Timeout) => {
                    self.work(Vec::new(), Instant::now());
                    continue;
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
            busy_poll.on_work(Instant::now());
            while busy_poll.is_polling() {
                if self.poll(Instant::now()) {
                    busy_poll.on_work(Instant::now());
                } else {
                    busy_poll.on_idle(Instant::now());
                }
            }
        }
    }

    /// Acts on the mail that has come, and on what is due. Returns whether there was any mail.
    pub fn poll(&mut self, now: Instant) -> bool {
        let first = self.mailbox.try_recv().ok();
        let has_mail = first.is_some();
        if has_mail || self.next_deadline().is_some_and(|due| due <= now) {
            self.work(first.unwrap_or_default(), now);
        }
        has_mail
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.allocator.next_deadline().map(|due| self.started + due).into_iter().chain(self.usage_due).min()
    }

    fn work(&mut self, first: Vec<AllocatorMail>, now: Instant) {
        self.allocator.set_time(now.saturating_duration_since(self.started));
        if self.usage_due.take_if(|due| *due <= now).is_some() {
            self.send_usage(ReadingPurpose::Store);
        }
        self.pass(first);
        while self.allocator.is_cut_short() {
            self.pass(Vec::new());
        }
        if let (None, agents @ 1..) = (self.usage_due, self.allocator.metered_agents()) {
            self.usage_due = Some(now + USAGE_INTERVAL * (1 + agents / AGENTS_PER_USAGE_INTERVAL) as u32);
        }
    }

    fn send_usage(&mut self, purpose: ReadingPurpose) {
        self.shards.to(STORE_SHARD).push(ShardEvent::Usage(self.allocator.read_usage(), purpose).into());
    }

    /// Adds what only the allocator knows to a query, and passes it to the next shard.
    fn pass_on(&mut self, mut query: Box<WorkQuery>) {
        query.fill_in(&mut self.allocator);
        let (shard, event) = match query.next_shard(self.shards.shards()) {
            Some(shard) => (shard, ShardEvent::Work(query)),
            None => (STORE_SHARD, ShardEvent::WorkGathered(query)),
        };
        self.shards.to(shard).push(event.into());
    }

    fn pass(&mut self, mut mail: Vec<AllocatorMail>) {
        mail.extend(self.mailbox.try_iter().take(BATCHES_PER_PASS).flatten());
        let has_mail = !mail.is_empty();
        for mail in mail {
            self.on_mail(mail);
        }
        if self.recovery.take_if(|it| !it.awaits_agents && it.unreported.is_empty()).is_some() {
            self.allocator.set_recovering(false);
        }
        // The first shard's mail goes first, so that shard knows of an agent before the agent learns that it has joined.
        self.shards.flush_blocking();
        let resizes = self.allocator.allocate(has_mail);
        for (agent, resize) in self.allocator.take_bulk_resizes() {
            self.touched.push(agent);
            self.shards
                .to(owner(agent.0, self.shards.shards()))
                .push(ShardEvent::Order(agent, resize.into()).into());
        }
        for (agent, resize) in resizes {
            tracing::debug!(
                lease = resize.lease.0,
                claim = resize.claim.0,
                agent = self.members.get(&agent).map(|it| &it.0.info.name),
                slots = resize.slots,
                "resizes a lease"
            );
            self.touched.push(agent);
            if resize.direct {
                self.shards.to(resize.holder).push(ShardEvent::Resized(resize.claim, resize.lease).into());
            }
            self.shards
                .to(owner(agent.0, self.shards.shards()))
                .push(ShardEvent::Order(agent, resize.into()).into());
        }
        for (TaskClient { shard, conn }, state) in self.allocator.take_parent_states() {
            self.shards.to(shard).push(ShardEvent::ParentLease(conn, state).into());
        }
        for (claim, reason) in self.allocator.take_blocked() {
            self.shards
                .to(owner(claim.0, self.shards.shards()))
                .push(ShardEvent::WaitReason(claim, reason).into());
        }
        self.update_metrics();
        let waiting = self.allocator.waiting();
        if waiting != self.waiting {
            self.waiting = waiting;
            self.shards.broadcast(|| ShardEvent::Waiting(self.waiting).into());
        }
        self.shards.flush_blocking();
        for pending in self.answers.drain(..) {
            let (conn, answer) = match pending {
                PendingAnswer::Done(conn) => (conn, Message::Done(Done {})),
                PendingAnswer::Explanation(conn, claim) => {
                    (conn, Explanation { reasons: Vec::from_iter(self.allocator.explain(claim)) }.into())
                }
            };
            self.shards.to(STORE_SHARD).send_blocking(ShardEvent::Answer(conn, answer).into());
        }
    }

    fn update_metrics(&mut self) {
        for agent in self.touched.drain(..) {
            if let Some((member, _)) = self.members.get(&agent) {
                *member.leased() = self.allocator.leased(agent);
            }
        }
        let meter = AllocatorMeter::get();
        meter.agents.set(self.members.len() as i64);
        for (gauge, count) in meter.leases.iter().zip(self.allocator.leases()) {
            gauge.set(count as i64);
        }
    }

    fn set_drain_state(&mut self, agent: AgentId, new: DrainState) {
        let Some((member, drain_state)) =
            self.members.get_mut(&agent).filter(|(_, drain_state)| *drain_state != new)
        else {
            return;
        };
        let name = &member.info.name;
        match new {
            DrainState::Serving => tracing::info!(agent = name, "agent {name} takes work again"),
            DrainState::Drained | DrainState::Retiring => {
                tracing::info!(agent = name, "agent {name} is draining")
            }
        }
        *drain_state = new;
        self.allocator.on_draining(agent, new != DrainState::Serving);
        self.shards.broadcast(|| ShardEvent::DrainState(agent, new).into());
    }

    /// No order can name a lease of an earlier session, so the agent is given the user.
    fn revoke_inherited_leases(&mut self, agent: AgentId) {
        for name in self.allocator.revoked_holders(agent) {
            let order = ShardEvent::Order(agent, RevokeUser { name: name.into() }.into());
            self.shards.to(owner(agent.0, self.shards.shards())).push(order.into());
        }
    }

    fn on_mail(&mut self, mail: AllocatorMail) {
        if let Some(recovery) = &mut self.recovery {
            match &mail {
                AllocatorMail::AgentJoined(member) if member.has_past => {
                    _ = recovery.unreported.insert(member.id)
                }
                AllocatorMail::Vacant(agent, _) | AllocatorMail::AgentLost { agent, .. } => {
                    _ = recovery.unreported.remove(agent)
                }
                AllocatorMail::Recovered => recovery.awaits_agents = false,
                _ => {}
            }
        }
        if let AllocatorMail::Freed(agent, _) | AllocatorMail::Vacant(agent, _) = mail {
            self.touched.push(agent);
        }
        let Self { allocator, members, shards, .. } = self;
        match mail {
            // Membership reaches the shards from here, so each knows of an agent before any lease on it.
            AllocatorMail::AgentJoined(member) => {
                allocator.on_agent_joined(member.id, member.incarnation, &member.info);
                if member.has_past {
                    allocator.await_former_leases(member.id);
                } else {
                    allocator.on_vacant(member.id, member.info.resources);
                }
                shards.broadcast(|| ShardEvent::AgentJoined(member.clone()).into());
                let (id, is_drained) = (member.id, self.drained.contains(&member.info.name));
                members.insert(id, (member, DrainState::Serving));
                if is_drained {
                    self.set_drain_state(id, DrainState::Drained);
                }
            }
            AllocatorMail::AgentLost { agent, why, has_hung_up } => {
                let Some((member, drain_state)) = members.remove(&agent) else { return };
                let name = &member.info.name;
                match drain_state {
                    _ if self.stopping.remove(&agent) => {
                        tracing::info!(agent = name, "agent {name} has stopped")
                    }
                    DrainState::Retiring | DrainState::Drained
                        if allocator.leased(agent) == Default::default() =>
                    {
                        tracing::info!(agent = name, "agent {name} has left")
                    }
                    _ => tracing::warn!(agent = name, "agent {name} is lost: {why}"),
                }
                allocator.on_agent_lost(agent);
                let has_left = has_hung_up && drain_state == DrainState::Retiring;
                shards.broadcast(|| ShardEvent::AgentLost { agent, has_left }.into());
            }
            AllocatorMail::Users(users) => {
                allocator.on_users(&users);
                shards.broadcast(|| ShardEvent::Users(users.clone()).into());
                for agent in Vec::from_iter(members.keys().copied()) {
                    self.revoke_inherited_leases(agent);
                }
            }
            AllocatorMail::AgentForgotten(name) => {
                shards.broadcast(|| ShardEvent::AgentForgotten(name.clone()).into())
            }
            AllocatorMail::Work(query) => self.pass_on(query),
            AllocatorMail::ReadUsage(purpose) => self.send_usage(purpose),
            AllocatorMail::ClaimRevoked(claim) => allocator.on_claim_revoked(claim),
            AllocatorMail::Confirm(conn) => self.answers.push(PendingAnswer::Done(conn)),
            AllocatorMail::Explain(conn, claim) => self.answers.push(PendingAnswer::Explanation(conn, claim)),
            AllocatorMail::ExplainWait(claim) => {
                if let Some(reason) = allocator.explain(claim) {
                    shards
                        .to(owner(claim.0, shards.shards()))
                        .push(ShardEvent::WaitReason(claim, reason).into());
                }
            }
            AllocatorMail::AgentRetires { agent, is_stopping } => {
                if is_stopping && members.contains_key(&agent) {
                    self.stopping.insert(agent);
                }
                self.set_drain_state(agent, DrainState::Retiring)
            }
            AllocatorMail::Recovered => shards.broadcast(|| ShardEvent::Recovered.into()),
            AllocatorMail::Drained(name, is_drained) => {
                let named = members.iter().find(|(_, (member, drain_state))| {
                    member.info.name == name && *drain_state != DrainState::Retiring
                });
                if let Some((&agent, _)) = named {
                    self.set_drain_state(
                        agent,
                        if is_drained { DrainState::Drained } else { DrainState::Serving },
                    );
                }
                if is_drained {
                    self.drained.insert(name);
                } else {
                    self.drained.remove(&name);
                }
            }
            AllocatorMail::Freed(agent, freed) => allocator.on_freed(agent, &freed),
            AllocatorMail::Vacant(agent, Vacant { resources, holdings, leases }) => {
                allocator.on_former_leases(agent, leases);
                allocator.on_vacant(agent, resources);
                for holding in holdings {
                    allocator.on_holding(agent, holding);
                }
                self.revoke_inherited_leases(agent);
            }
            AllocatorMail::Slack(agent, slack) => allocator.on_slack(agent, slack),
            AllocatorMail::ClaimOpened(claim, terms) => allocator.on_claim_opened(claim, terms),
            AllocatorMail::Installed(agent, installed) => {
                if let Some(claim) = allocator.claim_of(installed.lease, agent) {
                    shards
                        .to(owner(claim.0, shards.shards()))
                        .push(ShardEvent::Installed(claim, agent, installed).into());
                }
            }
            AllocatorMail::ClaimEmptied(claim) => allocator.on_claim_emptied(claim),
            AllocatorMail::ClaimClosed(claim) => allocator.on_claim_closed(claim),
            AllocatorMail::Request(claim, request) => allocator.on_request(claim, request),
            AllocatorMail::Bulk(claim, agent, request) => allocator.on_bulk(claim, agent, request),
            AllocatorMail::Lend(lend) => allocator.on_lend(lend),
            AllocatorMail::TaskClient(client, event) => allocator.on_task_client(client, event),
        }
    }
}
