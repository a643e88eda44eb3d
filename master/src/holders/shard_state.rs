//! What all holders on a shard share: its view of the cluster, its clock, its ids and the effects of its turn.

use std::sync::Arc;
use std::time::Instant;

use kaon_dispatch::AllocatorRequest;
use kaon_runtime::ConnId;
use kaon_schema::message::Class;
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, Resources, Template};
use rustc_hash::FxHashMap;

use crate::allocator::{AllocatorMail, Bulk, ClaimTerms, LEAST_BULK};
use crate::auth::{UserId, UserTable};
use crate::cluster::agent_table::AgentTable;
use crate::effects::Effects;
use crate::ids::{IdCounter, IdSource};
use crate::mailbox::catalog::ImageCatalog;
use crate::mailbox::contention::Contention;

/// The smallest amount that the allocator adds to a bulk lease.
pub const MIN_BULK_LEASE: Resources = LEAST_BULK;

/// The state that a shard lends to its holders.
pub struct ShardState {
    pub(crate) index: u32,
    pub(crate) epoch: u32,
    /// For one of several masters: until when no other can have taken over.
    pub(crate) sure_until: Option<Instant>,
    /// The time of the event that is being handled.
    pub now: Instant,
    /// An instant, and the same time in microseconds since 1970.
    clock: (Instant, u64),
    /// The users, as they were last stored.
    pub users: Arc<UserTable>,
    /// All agents of the cluster.
    pub agents: AgentTable,
    /// This shard's connection to each agent that has one.
    pub agent_conns: FxHashMap<AgentId, ConnId>,
    /// Whether agents from before the master's restart may still reconnect. The first shard knows this first.
    pub awaits_agents: bool,
    pub(crate) waiting: Contention,
    pub(crate) catalog: ImageCatalog,
    pub(crate) ids: IdSource,
    pub(crate) effects: Effects,
}

impl ShardState {
    pub(crate) fn new(
        index: u32,
        shards: u32,
        epoch: u32,
        last_job: u64,
        clock: (Instant, u64),
        users: Arc<UserTable>,
    ) -> Self {
        // Agents, clients and the store may still have ids from an earlier epoch.
        let ids = IdSource {
            jobs: IdCounter::new(index, shards).above(last_job),
            claims: IdCounter::new(index, shards).above(LeaseId::first_of(epoch).0),
        };
        Self {
            index,
            epoch,
            sure_until: None,
            now: clock.0,
            clock,
            users,
            agents: AgentTable::default(),
            agent_conns: FxHashMap::default(),
            awaits_agents: false,
            waiting: Contention::default(),
            catalog: ImageCatalog::default(),
            ids,
            effects: Effects::default(),
        }
    }

    /// The state of a shard that has no users, agents or peers, for a holder's unit tests.
    pub fn empty(now: Instant) -> Self {
        Self::new(0, 1, 1, 0, (now, 0), Arc::default())
    }

    /// `now`, in microseconds since 1970.
    pub fn now_us(&self) -> u64 {
        self.clock.1 + self.now.saturating_duration_since(self.clock.0).as_micros() as u64
    }

    /// Whether a peer that leaves may have moved to a later leader.
    pub(crate) fn may_be_deposed(&self) -> bool {
        self.sure_until.is_some_and(|until| until <= self.now)
    }

    /// Ties a template to the imported image that its name means now.
    pub fn pin_image(&self, template: &mut Arc<Template>) {
        self.catalog.pin(template);
    }

    /// An id for listings, which no other work of this master has.
    pub fn new_work_id(&mut self) -> JobId {
        self.ids.new_job_id()
    }

    /// Opens a claim whose leases have any size: whatever an agent has free.
    pub fn open_bulk_claim(&mut self, user: UserId, class: Class) -> ClaimId {
        let claim = self.ids.new_claim_id();
        self.effects
            .tell_allocator(AllocatorMail::ClaimOpened(claim, ClaimTerms::bulk(user, self.index, class)));
        claim
    }

    /// Gives back all of a claim's leases.
    pub fn close_claim(&mut self, claim: ClaimId) {
        self.effects.tell_allocator(AllocatorMail::ClaimClosed(claim));
    }

    /// Sends the allocator a claim's request.
    pub fn ask_allocator(&mut self, claim: ClaimId, request: AllocatorRequest) {
        self.effects.tell_allocator(AllocatorMail::Request(claim, request));
    }

    /// Gives back a part of a bulk lease that no task uses.
    pub fn release_bulk(&mut self, claim: ClaimId, agent: AgentId, unused: Resources) {
        self.effects.tell_allocator(AllocatorMail::Bulk(claim, agent, Bulk::Release(unused)));
    }

    /// Asks for nothing on an agent until more than `refused` is free there. `None` lifts that.
    pub fn refuse_bulk(&mut self, claim: ClaimId, agent: AgentId, refused: Option<Resources>) {
        self.effects.tell_allocator(AllocatorMail::Bulk(claim, agent, Bulk::Refuse(refused)));
    }

    /// Whether a claim that is not a bulk claim waits for resources of this class.
    pub fn others_wait_for(&self, class: Class) -> bool {
        self.waiting.beside_bulk[usize::from(class == Class::Revocable)]
    }
}
