//! Dominant resource fairness on two levels: between users, then between one user's claims.

use std::collections::BTreeSet;

use kaon_schema::{ClaimId, Resources};
use rustc_hash::FxHashMap;

use super::UserId;

/// A claim's part in the order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Standing {
    pub user: UserId,
    pub used: Resources,
    pub waiting: bool,
    /// Among equals, the lowest turn goes first.
    pub turn: u64,
}

type Rank = (u64, u64, ClaimId);

#[derive(Default)]
struct User {
    used: Resources,
    all: BTreeSet<Rank>,
    waiting: BTreeSet<Rank>,
}

/// Keeps claims in order of their dominant share, at a cost that is logarithmic in their number.
#[derive(Default)]
pub(super) struct Shares {
    total: Resources,
    standings: FxHashMap<ClaimId, Standing>,
    users: FxHashMap<UserId, User>,
    all: BTreeSet<(u64, UserId)>,
    waiting: BTreeSet<(u64, UserId)>,
}

impl Shares {
    pub fn total(&self) -> Resources {
        self.total
    }

    pub fn set_total(&mut self, total: Resources) {
        let old = std::mem::replace(self, Self { total, ..Self::default() });
        old.standings.into_iter().for_each(|(claim, standing)| self.set(claim, Some(standing)));
    }

    pub fn set(&mut self, claim: ClaimId, new: Option<Standing>) {
        let old = match new {
            Some(standing) => self.standings.insert(claim, standing),
            None => self.standings.remove(&claim),
        };
        let Some(id) = old.or(new).map(|standing| standing.user).filter(|_| old != new) else { return };
        let rank = |standing: Standing| (standing.used.dominant_share(self.total), standing.turn, claim);
        let user = self.users.entry(id).or_default();
        let old_place = (user.used.dominant_share(self.total), id);
        self.all.remove(&old_place);
        self.waiting.remove(&old_place);
        if let Some(old) = old {
            user.used -= old.used;
            user.all.remove(&rank(old));
            user.waiting.remove(&rank(old));
        }
        if let Some(new) = new {
            user.used += new.used;
            user.all.insert(rank(new));
            user.waiting.extend(new.waiting.then(|| rank(new)));
        }
        let place = (user.used.dominant_share(self.total), id);
        self.waiting.extend((!user.waiting.is_empty()).then_some(place));
        if user.all.is_empty() {
            self.users.remove(&id);
        } else {
            self.all.insert(place);
        }
    }

    pub fn poorest_waiting(&self) -> impl Iterator<Item = ClaimId> {
        self.waiting.iter().flat_map(|(_, user)| &self.users[user].waiting).map(|rank| rank.2)
    }

    pub fn richest(&self) -> impl Iterator<Item = ClaimId> {
        self.all.iter().rev().flat_map(|(_, user)| self.users[user].all.iter().rev()).map(|rank| rank.2)
    }

    /// Whether `rich` could lose `loss` and `poor` gain `gain`, and `rich` still have no less than `poor`.
    pub fn is_fair_to_move(&self, rich: ClaimId, loss: Resources, poor: ClaimId, gain: Resources) -> bool {
        let (rich, poor) = (self.standings[&rich], self.standings[&poor]);
        let (has, lacks) = if rich.user == poor.user {
            (rich.used, poor.used)
        } else {
            (self.users[&rich.user].used, self.users[&poor.user].used)
        };
        (has - loss).dominant_share(self.total) >= (lacks + gain).dominant_share(self.total)
    }
}
