//! What a claim asks of the allocator.

use std::sync::Arc;

use kaon_runtime::ConnId;
use kaon_schema::message::{Class, Credential, OpenClaim};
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
    /// The client of that shard that fills them instead, if one does.
    pub direct: Option<ConnId>,
    /// Picks the agent's shard for that client.
    pub affinity: u32,
    pub class: Class,
    pub on: Vec<Constraint>,
    /// Among its user's claims.
    pub priority: i32,
    pub is_preemptible: bool,
    /// Whether a task that is evicted simply runs again, so that the master's `preempt_after` applies to it.
    pub can_run_again: bool,
    /// Whether its tasks need whole cores, and so can't run beyond what an agent offers.
    pub is_exclusive: bool,
    /// Whether its leases are of any amount; see [`super::bulk`].
    pub is_bulk: bool,
    /// Whether its slot stays with it, whatever others are owed.
    pub is_actor: bool,
    /// Whether its slots take none of their agent's cpus, as for an actor on an embedded cluster.
    pub takes_no_cpus: bool,
    /// That of the task which opened it, if a task did; see [`super::lending`].
    pub parent: Option<Arc<Credential>>,
}

impl ClaimTerms {
    /// For plain tasks that may run anywhere.
    pub fn new(user: UserId, holder: u32, slot: Resources) -> Self {
        Self {
            user,
            holder,
            slot,
            direct: None,
            affinity: 0,
            class: Class::Batch,
            on: Vec::new(),
            priority: 0,
            is_preemptible: false,
            can_run_again: false,
            is_exclusive: false,
            is_bulk: false,
            is_actor: false,
            takes_no_cpus: false,
            parent: None,
        }
    }

    /// For a job's tasks, which a shard dispatches.
    pub fn of_job(user: UserId, holder: u32, claim: OpenClaim) -> Self {
        let OpenClaim {
            slot,
            revocable,
            on,
            priority,
            preemptible: is_preemptible,
            exclusive: is_exclusive,
            ..
        } = claim;
        // Killing an executor would count as a crash of its call.
        let can_run_again = !claim.at_most_once && !claim.is_pool;
        let class = if revocable { Class::Revocable } else { Class::Batch };
        Self {
            class,
            on,
            priority,
            is_preemptible,
            can_run_again,
            is_exclusive,
            ..Self::new(user, holder, slot)
        }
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
