//! The allocator with no thread around it, so that a benchmark can time its passes.

use std::sync::Arc;

use kaon_dispatch::AllocatorRequest;
use kaon_schema::message::{AgentInfo, Freed, PutUser, Resize, Role, UserInfo};
use kaon_schema::{AgentId, ClaimId, Resources};

use super::{Allocator, ClaimTerms};
use crate::auth::{UserId, UserTable};

/// An allocator whose agents and users are numbered from 0.
pub struct AllocatorBench {
    allocator: Allocator,
    users: Vec<UserId>,
}

impl AllocatorBench {
    /// An allocator with agents of these sizes, and that many users.
    pub fn new(agents: impl Iterator<Item = Resources>, users: usize) -> Self {
        let (mut allocator, mut table) = (Allocator::new(1), UserTable::default());
        let add = |number| {
            let user = UserInfo::new(format!("user-{number}"), Role::User);
            Some(table.put(PutUser { user, fingerprint: format!("{number:064}"), is_new: true }).ok()?.id)
        };
        let users = (0..users).map_while(add).collect();
        allocator.on_users(&Arc::new(table));
        for (id, resources) in (0..).map(AgentId).zip(agents) {
            allocator.on_agent_joined(id, 0, &AgentInfo { resources, ..AgentInfo::default() });
            allocator.on_vacant(id, resources);
        }
        Self { allocator, users }
    }

    /// A job begins.
    pub fn open(&mut self, claim: ClaimId, user: usize, slot: Resources) {
        self.allocator.on_claim_opened(claim, ClaimTerms::new(self.users[user], 0, slot));
    }

    /// A job ends.
    pub fn close(&mut self, claim: ClaimId) {
        self.allocator.on_claim_closed(claim);
    }

    /// A job's dispatcher sends a request.
    pub fn on_request(&mut self, claim: ClaimId, request: AllocatorRequest) {
        self.allocator.on_request(claim, request);
    }

    /// An agent has freed slots.
    pub fn on_freed(&mut self, agent: AgentId, freed: &Freed) {
        self.allocator.on_freed(agent, freed);
    }

    /// All that the allocator's thread asks of it after a batch of mail.
    pub fn pass(&mut self) -> Vec<(AgentId, Resize)> {
        let orders = self.allocator.allocate(true);
        std::hint::black_box((self.allocator.take_bulk_resizes(), self.allocator.waiting()));
        orders
    }
}
