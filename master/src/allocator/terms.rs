//! What a claim asks of the allocator.

use kaon_schema::message::{Class, OpenClaim};
use kaon_schema::{Constraint, MilliCpus, Resources};

use super::bulk::LEAST_BULK;
use crate::auth::UserId;

/// What a claim is for. It changes only to get its user's default memory.
#[derive(Clone, Debug)]
pub(crate) struct ClaimTerms {
    pub user: UserId,
    /// The master shard whose dispatcher fills the leases.
    pub holder: u32,
    pub slot: Resources,
    /// Whether a client of that shard fills them instead.
    pub direct: bool,
    pub class: Class,
    pub on: Vec<Constraint>,
    /// Among its user's claims.
    pub priority: i32,
    pub is_preemptible: bool,
    /// Whether its leases are of any amount; see [`super::bulk`].
    pub is_bulk: bool,
}

impl ClaimTerms {
    /// For plain tasks that may run anywhere.
    pub fn new(user: UserId, holder: u32, slot: Resources) -> Self {
        Self {
            user,
            holder,
            slot,
            direct: false,
            class: Class::Batch,
            on: Vec::new(),
            priority: 0,
            is_preemptible: false,
            is_bulk: false,
        }
    }

    /// For a job's tasks, which a shard dispatches.
    pub fn of_job(user: UserId, holder: u32, claim: OpenClaim) -> Self {
        let OpenClaim { slot, revocable, on, priority, preemptible: is_preemptible } = claim;
        let class = if revocable { Class::Revocable } else { Class::Batch };
        Self { class, on, priority, is_preemptible, ..Self::new(user, holder, slot) }
    }

    pub fn bulk(user: UserId, holder: u32, class: Class) -> Self {
        Self { class, is_bulk: true, ..Self::new(user, holder, Resources::new(MilliCpus::whole(1), 0)) }
    }

    /// The least that it is granted.
    pub(super) fn least(&self) -> Resources {
        if self.is_bulk { LEAST_BULK } else { self.slot }
    }

    /// Whether others' slots are recalled for it. What they free may be none of what a revocable bulk lease can have.
    pub(super) fn may_reclaim(&self) -> bool {
        !self.is_bulk || self.class != Class::Revocable
    }
}
