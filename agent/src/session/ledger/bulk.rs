//! The ledger's accounts of bulk leases. A bulk lease has no slots: each of an extension's tasks takes a share of it.

use std::collections::BTreeMap;

use kaon_schema::message::{Account, Class, ResizeBulk};
use kaon_schema::{ClaimId, Resources};
use serde::{Deserialize, Serialize};

use super::former::FormerHoldings;

#[derive(Serialize, Deserialize)]
struct BulkLease {
    class: Class,
    account: Account,
    /// The account's user, which is remembered after the account has been revoked.
    user: String,
    amounts: BulkAmounts,
}

/// What one bulk lease or several hold.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BulkAmounts {
    /// What no task has taken.
    pub idle: Resources,
    /// What tasks have taken.
    pub used: Resources,
}

/// What one task has taken, from a firm lease and from a revocable one. It must be given back.
#[derive(Serialize, Deserialize)]
pub struct BulkShare {
    claims: [ClaimId; 2],
    session: u64,
    pub(super) user: String,
    pub(super) firm: Resources,
    pub(super) revocable: Resources,
}

/// An agent's bulk leases, by their claim.
#[derive(Default, Serialize, Deserialize)]
pub struct BulkLeases {
    leases: BTreeMap<ClaimId, BulkLease>,
    session: u64,
    /// What tasks from former sessions still hold.
    former_firm: Resources,
    pub(super) former_revocable: Resources,
    /// What those tasks have given back, for the ledger to free.
    pub(super) vacated: Vec<BulkShare>,
}

impl BulkLeases {
    /// Each lease's claim, and what it has idle.
    pub fn idle_leases(&self) -> impl Iterator<Item = (ClaimId, Resources)> {
        self.leases.iter().map(|(&claim, lease)| (claim, lease.amounts.idle))
    }

    /// The account that the claims' tasks run as, if either has a lease.
    pub fn account(&self, claims: [ClaimId; 2]) -> Option<&Account> {
        claims.iter().find_map(|claim| self.leases.get(claim)).map(|lease| &lease.account)
    }

    /// Takes a task's share, if the leases have that much idle. In both pairs the firm one is first, and the revocable second.
    pub fn take(&mut self, claims: [ClaimId; 2], [firm, revocable]: [Resources; 2]) -> Option<BulkShare> {
        let idle = |claim, class| {
            let lease = self.leases.get(&claim).filter(|lease| lease.class == class);
            lease.map_or(Resources::NONE, |lease| lease.amounts.idle)
        };
        let [firm_claim, revocable_claim] = claims;
        if !idle(firm_claim, Class::Batch).covers(firm)
            || !idle(revocable_claim, Class::Revocable).covers(revocable)
        {
            return None;
        }
        for (claim, part) in claims.iter().zip([firm, revocable]) {
            if let Some(lease) = self.leases.get_mut(claim) {
                lease.amounts.idle -= part;
                lease.amounts.used += part;
            }
        }
        let user = claims.iter().find_map(|claim| self.leases.get(claim)).map(|lease| lease.user.clone());
        Some(BulkShare { claims, session: self.session, user: user.unwrap_or_default(), firm, revocable })
    }

    /// For a task that has ended.
    pub fn give_back(&mut self, share: BulkShare) {
        if share.session != self.session {
            self.former_firm -= share.firm;
            self.former_revocable -= share.revocable;
            self.vacated.push(share);
            return;
        }
        for (claim, part) in share.claims.iter().zip([share.firm, share.revocable]) {
            if let Some(lease) = self.leases.get_mut(claim) {
                lease.amounts.idle += part;
                lease.amounts.used -= part;
            }
        }
    }

    /// Returns false, and changes nothing, if the lease is of another class or lacks what the order takes from it.
    pub(super) fn change(&mut self, order: &ResizeBulk) -> bool {
        let lease = self.leases.entry(order.claim).or_insert_with(|| BulkLease {
            class: order.class,
            account: Account::default(),
            user: String::new(),
            amounts: BulkAmounts::default(),
        });
        let is_valid = lease.class == order.class && lease.amounts.idle.covers(order.less);
        if is_valid {
            lease.amounts.idle = lease.amounts.idle - order.less + order.more;
            lease.account = order.account.clone();
            if !order.account.user.is_empty() {
                lease.user.clone_from(&order.account.user);
            }
        }
        if lease.amounts == BulkAmounts::default() {
            self.leases.remove(&order.claim);
        }
        is_valid
    }

    /// The sum over the leases of a class.
    pub(super) fn amounts(&self, class: Class) -> BulkAmounts {
        let mut sum = BulkAmounts::default();
        for lease in self.leases.values().filter(|lease| lease.class == class) {
            sum.idle += lease.amounts.idle;
            sum.used += lease.amounts.used;
        }
        sum
    }

    pub(super) fn is_empty(&self) -> bool {
        self.leases.is_empty() && !self.has_former_tasks()
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.leases.values().any(|lease| lease.amounts.used != Resources::NONE) || self.has_former_tasks()
    }

    fn has_former_tasks(&self) -> bool {
        self.former_firm != Resources::NONE || self.former_revocable != Resources::NONE
    }

    /// Ends every lease, and returns the firm resources that come free at once.
    pub(super) fn end_session(&mut self, holdings: &mut FormerHoldings) -> Resources {
        let firm = self.amounts(Class::Batch);
        self.former_firm += firm.used;
        self.former_revocable += self.amounts(Class::Revocable).used;
        for lease in std::mem::take(&mut self.leases).into_values() {
            holdings.add(&lease.user, lease.class, lease.amounts.used);
        }
        self.session += 1;
        firm.idle
    }
}
