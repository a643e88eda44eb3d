//! What one tier knows of a claim.

use std::collections::BTreeSet;

use kaon_schema::message::Class;
use kaon_schema::{AgentId, ClaimId, LeaseId, MilliCpus, Resources};
use rustc_hash::FxHashSet;

use super::FamilyId;
use crate::allocator::ClaimTerms;
use crate::allocator::bulk::BulkHoldings;
use crate::allocator::fit_index::NeedId;

pub(in crate::allocator) struct TierClaim {
    pub terms: ClaimTerms,
    pub(super) need: NeedId,
    pub(super) wanted: u32,
    pub(super) avoid: FxHashSet<AgentId>,
    /// The agents that meet its conditions, if it has any.
    pub(super) eligible: BTreeSet<AgentId>,
    /// The sum of its leases' `slots`.
    pub(super) granted: u32,
    /// The sum of its leases' `slots` and `recalled`.
    pub held: u32,
    /// The cpus that those two numbers of slots have borrowed.
    pub(super) granted_borrowed: MilliCpus,
    pub(super) held_borrowed: MilliCpus,
    pub family: FamilyId,
    pub reserved: u32,
    pub leases: BTreeSet<LeaseId>,
    /// The last lease that gave slots to a poorer claim. Those before it are likely to have nothing left to give.
    pub last_giver: LeaseId,
    pub reserved_agents: BTreeSet<AgentId>,
    /// The reserved agent whose reservation is urgent.
    pub set_aside: Option<AgentId>,
    pub bulk: BulkHoldings,
    /// When it was last granted anything.
    pub turn: u64,
    /// Whether any of its tasks has been evicted for running too long while another user waited.
    pub was_preempted: bool,
    pub(super) closed: bool,
}

impl TierClaim {
    pub(super) fn new(
        terms: ClaimTerms,
        family: FamilyId,
        need: NeedId,
        eligible: BTreeSet<AgentId>,
        turn: u64,
    ) -> Self {
        Self {
            terms,
            need,
            eligible,
            turn,
            wanted: 0,
            avoid: FxHashSet::default(),
            granted: 0,
            held: 0,
            granted_borrowed: MilliCpus(0),
            held_borrowed: MilliCpus(0),
            family,
            reserved: 0,
            leases: BTreeSet::new(),
            last_giver: LeaseId(0),
            reserved_agents: BTreeSet::new(),
            set_aside: None,
            bulk: BulkHoldings::default(),
            was_preempted: false,
            closed: false,
        }
    }

    /// What that many of its slots count toward its user's share and quota, if they have borrowed these cpus.
    pub(super) fn charge(&self, slots: u32, borrowed: MilliCpus) -> Resources {
        (self.terms.slot * slots).without_cpus(borrowed)
    }

    /// How many more slots it wants.
    pub fn unmet(&self) -> u32 {
        if self.bulk.has_refused_all { 0 } else { self.wanted.saturating_sub(self.held) }
    }

    /// How many of those no reservation covers.
    pub fn unpromised(&self) -> u32 {
        if self.terms.may_reclaim() { self.unmet().saturating_sub(self.reserved) } else { 0 }
    }

    pub fn is_service(&self) -> bool {
        self.terms.class == Class::Service
    }

    /// Whether its slots are never recalled to make room for others.
    pub fn is_pinned(&self) -> bool {
        self.is_service() || self.terms.is_actor
    }

    /// A job starves while it has nothing. A service starves for as long as it lacks anything.
    pub fn is_starving(&self) -> bool {
        let has_nothing = self.held == 0 && self.bulk.sum.milli_cpus == MilliCpus(0);
        self.unmet() > 0 && self.terms.may_reclaim() && (has_nothing || self.is_service())
    }

    pub(super) fn rank(&self, claim: ClaimId) -> StarvationRank {
        StarvationRank { is_batch: !self.is_service(), turn: self.turn, claim }
    }

    /// Whether it rules out some agents.
    pub fn is_constrained(&self) -> bool {
        !self.avoid.is_empty() || !self.terms.on.is_empty() || !self.bulk.refused.is_empty()
    }

    /// Whether what it waits for could be the very resources that a claim on these terms takes.
    pub fn competes_with(&self, other: &ClaimTerms) -> bool {
        let is_shared = |(kind, _)| other.slot.named.get(kind).0 > 0;
        (self.terms.on.is_empty() || self.terms.on == other.on) && self.terms.slot.named.iter().all(is_shared)
    }

    pub fn accepts(&self, agent: AgentId) -> bool {
        !self.avoid.contains(&agent)
            && !self.bulk.refused.contains(&agent)
            && (self.terms.on.is_empty() || self.eligible.contains(&agent))
    }
}

/// A starving claim's rank: services first, then the longest waiting.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::allocator) struct StarvationRank {
    pub is_batch: bool,
    pub(super) turn: u64,
    pub claim: ClaimId,
}
