//! Weighted dominant resource fairness between users. Between one user's claims, priority comes first, and then the same.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kaon_schema::{ClaimId, Resources};
use rustc_hash::FxHashMap;

use super::room::NeedId;
use crate::auth::{UserId, Users};

/// A claim's part in the order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Standing {
    pub user: UserId,
    pub priority: i32,
    pub used: Resources,
    /// Present while it wants more.
    pub waits_for: Option<NeedId>,
    /// Among equals, the lowest turn goes first.
    pub turn: u64,
}

type Rank = (Reverse<i32>, u64, u64, ClaimId);
/// A user's weighted share, and the turn of their first claim in line, so that equals take turns.
type Place = (u64, u64, UserId);

#[derive(Default)]
struct User {
    /// By their claims.
    used: Resources,
    weight: u32,
    place: Option<Place>,
    holding: BTreeSet<Rank>,
    waiting: BTreeSet<Rank>,
    /// How many of those wait for each.
    needs: BTreeMap<NeedId, u32>,
}

/// Keeps claims in order of their dominant share, at a cost that is logarithmic in their number.
#[derive(Default)]
pub(super) struct Shares {
    total: Resources,
    weights: Arc<Users>,
    standings: FxHashMap<ClaimId, Standing>,
    /// What users' jobs still have in leases of earlier stays, which are no claim's.
    former: FxHashMap<UserId, Resources>,
    users: FxHashMap<UserId, User>,
    holding: BTreeSet<Place>,
    waiting: BTreeSet<Place>,
    waiting_for: BTreeMap<NeedId, BTreeSet<Place>>,
}

impl Shares {
    pub fn total(&self) -> Resources {
        self.total
    }

    pub fn set_total(&mut self, total: Resources) {
        if total != self.total {
            self.reorder(total, self.weights.clone());
        }
    }

    pub fn set_weights(&mut self, weights: Arc<Users>) {
        self.reorder(self.total, weights);
    }

    fn reorder(&mut self, total: Resources, weights: Arc<Users>) {
        let old = std::mem::replace(self, Self { total, weights, ..Self::default() });
        self.former = old.former;
        old.standings.into_iter().for_each(|(claim, standing)| self.set(claim, Some(standing)));
    }

    pub fn set(&mut self, claim: ClaimId, new: Option<Standing>) {
        let old = match new {
            Some(standing) => self.standings.insert(claim, standing),
            None => self.standings.remove(&claim),
        };
        let Some(id) = old.or(new).map(|standing| standing.user).filter(|_| old != new) else { return };
        self.update(id, claim, old, new);
    }

    /// Changes what a user has in leases of earlier stays.
    pub fn change_former(&mut self, id: UserId, less: Resources, more: Resources) {
        let former = self.former.remove(&id).unwrap_or_default() - less + more;
        self.former.extend((former != Resources::NONE).then_some((id, former)));
        self.update(id, ClaimId::default(), None, None);
    }

    fn former(&self, id: UserId) -> Resources {
        self.former.get(&id).copied().unwrap_or_default()
    }

    /// Replaces one standing of a user's, if any is given, and puts the user in their place.
    fn update(&mut self, id: UserId, claim: ClaimId, old: Option<Standing>, new: Option<Standing>) {
        let rank = |it: &Standing| (Reverse(it.priority), it.used.dominant_share(self.total), it.turn, claim);
        let (weight, former) = (self.weight(id), self.former(id));
        let user = self.users.entry(id).or_insert_with(|| User { weight, ..User::default() });
        if let Some(place) = user.place {
            self.holding.remove(&place);
            self.waiting.remove(&place);
            for need in user.needs.keys() {
                self.waiting_for.get_mut(need).map(|users| users.remove(&place));
            }
        }
        if let Some(old) = &old {
            let rank = rank(old);
            user.used -= old.used;
            user.holding.remove(&rank);
            user.waiting.remove(&rank);
            old.waits_for.map(|need| user.needs.entry(need).and_modify(|claims| *claims -= 1));
        }
        if let Some(new) = &new {
            let rank = rank(new);
            user.used += new.used;
            user.holding.extend((new.used != Resources::NONE).then_some(rank));
            user.waiting.extend(new.waits_for.map(|_| rank));
            new.waits_for.inspect(|&need| *user.needs.entry(need).or_default() += 1);
        }
        let share = (user.used + former).dominant_share(self.total) / u64::from(weight);
        let place = *user.place.insert((share, user.waiting.first().map_or(0, |it| it.2), id));
        self.holding.extend((!user.holding.is_empty()).then_some(place));
        self.waiting.extend((!user.waiting.is_empty()).then_some(place));
        user.needs.retain(|&need, &mut claims| {
            let users = self.waiting_for.entry(need).or_default();
            users.extend((claims > 0).then_some(place));
            if users.is_empty() {
                self.waiting_for.remove(&need);
            }
            claims > 0
        });
        if user.holding.is_empty() && user.waiting.is_empty() {
            self.users.remove(&id);
        }
    }

    /// Poorest first.
    pub fn waiting_users(&self) -> impl Iterator<Item = UserId> {
        self.waiting.iter().map(|place| place.2)
    }

    /// Richest first.
    fn holding_users(&self) -> impl Iterator<Item = UserId> {
        self.holding.iter().rev().map(|place| place.2)
    }

    /// In the order that they are served.
    pub fn waiting_of(&self, user: UserId) -> impl Iterator<Item = ClaimId> {
        self.users.get(&user).into_iter().flat_map(|it| &it.waiting).map(|rank| rank.3)
    }

    /// In the order that they give way.
    pub fn holding_of(&self, user: UserId) -> impl Iterator<Item = ClaimId> {
        self.users.get(&user).into_iter().flat_map(|it| it.holding.iter().rev()).map(|rank| rank.3)
    }

    pub fn poorest_waiting(&self) -> impl Iterator<Item = ClaimId> {
        self.waiting_users().flat_map(|user| self.waiting_of(user))
    }

    /// The same, without the users ahead of the first who waits for a need that can be met.
    pub fn poorest_waiting_from(&self, can_meet: impl Fn(NeedId) -> bool) -> impl Iterator<Item = ClaimId> {
        let first =
            self.waiting_for.iter().filter(|(need, _)| can_meet(**need)).filter_map(|it| it.1.first()).min();
        let users = first.into_iter().flat_map(|first| self.waiting.range(first..));
        users.flat_map(|place| self.waiting_of(place.2))
    }

    pub fn richest(&self) -> impl Iterator<Item = ClaimId> {
        self.holding_users().flat_map(|user| self.holding_of(user))
    }

    /// What a user has, and is promised.
    pub fn used_by(&self, user: UserId) -> Resources {
        self.users.get(&user).map(|it| it.used).unwrap_or_default() + self.former(user)
    }

    pub fn weight(&self, user: UserId) -> u32 {
        self.weights.get(user).map_or(1, |it| it.info.weight)
    }

    /// The share that these resources are to a user.
    pub fn weigh(&self, user: UserId, used: Resources) -> u64 {
        used.dominant_share(self.total) / u64::from(self.weight(user))
    }

    /// A user's share, were what they have to change so.
    pub fn share_after(&self, id: UserId, change: impl FnOnce(&mut Resources)) -> u64 {
        let user = self.users.get(&id);
        let mut used = *user.map_or(&Resources::NONE, |it| &it.used);
        if let Some(&former) = self.former.get(&id) {
            used += former;
        }
        change(&mut used);
        used.dominant_share(self.total) / u64::from(user.map_or_else(|| self.weight(id), |it| it.weight))
    }

    /// Whether `rich` could lose `loss` and `poor` gain `gain`, and `rich` still have no less than `poor`.
    pub fn is_fair_to_move(&self, rich: ClaimId, loss: Resources, poor: ClaimId, gain: Resources) -> bool {
        let (rich, poor) = (&self.standings[&rich], &self.standings[&poor]);
        if rich.user != poor.user {
            let has = self.share_after(rich.user, |used| *used -= loss);
            return has >= self.share_after(poor.user, |used| *used += gain);
        }
        let share = |used: Resources| used.dominant_share(self.total);
        (poor.priority, share(rich.used - loss)) >= (rich.priority, share(poor.used + gain))
    }
}
