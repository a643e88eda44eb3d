//! The ledger's accounts of bulk leases. A task takes a part of one, and no more is taken than it has.

use std::collections::BTreeMap;

use kaon_schema::message::{Account, Allot, Class};
use kaon_schema::{ClaimId, Resources};

use crate::holdings::Holdings;

struct Lease {
    class: Class,
    account: Account,
    /// The account's, even once that has been revoked.
    user: String,
    /// What no task has.
    idle: Resources,
    used: Resources,
}

/// What a task has taken. Its pairs, as all here, are of what is firm and what is revocable.
pub(crate) struct Ticket {
    claims: [ClaimId; 2],
    user: String,
    stay: u64,
    parts: [Resources; 2],
}

#[derive(Default)]
pub(crate) struct Allotments {
    leases: BTreeMap<ClaimId, Lease>,
    stay: u64,
    /// What the tasks of earlier stays have.
    pub former: [Resources; 2],
    /// What those have given back, and whose it was, for the ledger to take.
    pub vacated: Vec<(String, [Resources; 2])>,
}

impl Allotments {
    /// Returns whether the lease had what was to be taken from it.
    pub fn change(&mut self, Allot { claim, class, account, more, less, .. }: &Allot) -> bool {
        let new = || Lease {
            class: *class,
            account: Account::default(),
            user: String::new(),
            idle: Resources::NONE,
            used: Resources::NONE,
        };
        let lease = self.leases.entry(*claim).or_insert_with(new);
        let is_sound = lease.class == *class && lease.idle.covers(*less);
        if is_sound {
            lease.idle = lease.idle - *less + *more;
            lease.account = account.clone();
            if !account.user.is_empty() {
                lease.user.clone_from(&account.user);
            }
        }
        if lease.idle + lease.used == Resources::NONE {
            self.leases.remove(claim);
        }
        is_sound
    }

    /// What each lease has that no task does.
    pub fn idle_leases(&self) -> impl Iterator<Item = (ClaimId, Resources)> {
        self.leases.iter().map(|(&claim, lease)| (claim, lease.idle))
    }

    /// What the leases of a class have idle, and in use.
    pub fn sums(&self, class: Class) -> [Resources; 2] {
        let of_class = self.leases.values().filter(|lease| lease.class == class);
        of_class.fold([Resources::NONE; 2], |[idle, used], lease| [idle + lease.idle, used + lease.used])
    }

    pub fn is_empty(&self) -> bool {
        self.leases.is_empty() && self.former == [Resources::NONE; 2]
    }

    pub fn is_in_use(&self) -> bool {
        self.leases.values().any(|lease| lease.used != Resources::NONE) || self.former != [Resources::NONE; 2]
    }

    /// Whom the claims' tasks run for, if they have a lease.
    pub fn account(&self, claims: [ClaimId; 2]) -> Option<&Account> {
        claims.iter().find_map(|claim| self.leases.get(claim)).map(|lease| &lease.account)
    }

    pub fn take(&mut self, claims: [ClaimId; 2], parts: [Resources; 2]) -> Option<Ticket> {
        let has = |at: usize, class| {
            let lease = self.leases.get(&claims[at]).filter(|lease| lease.class == class);
            lease.map_or(Resources::NONE, |lease| lease.idle).covers(parts[at])
        };
        (has(0, Class::Batch) && has(1, Class::Revocable)).then_some(())?;
        for (claim, part) in claims.into_iter().zip(parts) {
            self.leases.entry(claim).and_modify(|it| (it.idle, it.used) = (it.idle - part, it.used + part));
        }
        let user = claims.iter().find_map(|claim| self.leases.get(claim)).map(|lease| lease.user.clone());
        Some(Ticket { claims, user: user.unwrap_or_default(), stay: self.stay, parts })
    }

    pub fn give_back(&mut self, Ticket { claims, user, stay, parts }: Ticket) {
        if stay != self.stay {
            self.former = [self.former[0] - parts[0], self.former[1] - parts[1]];
            self.vacated.push((user, parts));
            return;
        }
        for (claim, part) in claims.into_iter().zip(parts) {
            self.leases.entry(claim).and_modify(|it| (it.idle, it.used) = (it.idle + part, it.used - part));
        }
    }

    /// Ends all leases, and gives the firm resources that are free by that.
    pub fn end_stay(&mut self, holdings: &mut Holdings) -> Resources {
        for lease in self.leases.values() {
            holdings.add(&lease.user, lease.class, lease.used);
        }
        let ([idle, firm], [_, revocable]) = (self.sums(Class::Batch), self.sums(Class::Revocable));
        self.former = [self.former[0] + firm, self.former[1] + revocable];
        (self.leases, self.stay) = (BTreeMap::new(), self.stay + 1);
        idle
    }
}
