//! What one tier knows of claims that wait for each other, and of the slots that are waiting.

use std::collections::{BTreeMap, BTreeSet};

use kaon_runtime::ConnId;
use kaon_schema::{AgentId, ClaimId, LeaseId, MilliCpus};

/// Names some work together with its descendants: the claims that its tasks have opened, those that theirs have, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::allocator) enum FamilyId {
    /// A job that the master dispatches, or a service.
    Claim(ClaimId),
    /// All claims of a direct client of this shard.
    Client(u32, ConnId),
    /// A lease that the tier doesn't have, such as one from before the master's start.
    Lease(LeaseId),
}

/// Who says that a lease's slots are waiting.
#[derive(Clone, Copy)]
pub(in crate::allocator) enum Lender {
    /// Its tasks, for the claims that they have opened.
    Tasks,
    /// Its direct client, for any of that client's claims.
    Holder,
}

/// A lease, in either tier or from an earlier session.
#[derive(Clone, Copy)]
pub(in crate::allocator) struct HeldSlots {
    pub agent: AgentId,
    pub count: u32,
    pub cpus_each: MilliCpus,
}

/// The waiting slots of one lease.
#[derive(Clone, Copy)]
pub(in crate::allocator) struct WaitingSlots {
    pub held: HeldSlots,
    pub by_tasks: u32,
    pub by_holder: u32,
}

impl WaitingSlots {
    pub fn count(&self) -> u32 {
        self.by_tasks.saturating_add(self.by_holder).min(self.held.count)
    }
}

/// It is kept only while it has a claim or a waiting slot.
#[derive(Default)]
pub(in crate::allocator) struct Family {
    /// Those that may borrow: the descendants, and a direct client's own.
    pub claims: BTreeSet<ClaimId>,
    /// Whether any claim has had reason to borrow. Until then, the family's changes cost nothing.
    pub is_active: bool,
    pub waiting: BTreeMap<LeaseId, WaitingSlots>,
    /// The leases whose waiting slots have become fewer, since the excess was last recalled.
    pub resumed: BTreeSet<LeaseId>,
    /// The claims that were told that they can't fit beside the waiting slots.
    pub blocked: BTreeSet<ClaimId>,
}
