//! Keeps users within their quotas, and lets the claims of one who is at theirs take turns in it.

use kaon_schema::{ClaimId, Resources};

use super::books::Books;
use super::reclaim::CANDIDATES;
use crate::auth::UserId;

pub(super) fn enforce(books: &mut Books) {
    for user in std::mem::take(&mut books.limited_and_changed) {
        // A quota that was lowered.
        while recall_excess(books, user, None) {}
        if let Some(first) = books.first_in_line(user) {
            while recall_excess(books, user, Some(first)) {}
        }
    }
    books.limited_and_changed.clear();
}

/// Recalls some of what a user has beyond their quota, with one more slot for `taker`. Returns whether it did.
fn recall_excess(books: &mut Books, user: UserId, taker: Option<ClaimId>) -> bool {
    let Some(quota) = books.quota(user) else { return false };
    let gain = taker.map_or(Resources::NONE, |it| books.claims[&it].terms.slot);
    let excess = quota.excess(books.usage(user).granted + gain);
    let owes = |giver: ClaimId, loss| {
        let Some(taker) = taker else { return true };
        let (poor, rich) = (&books.claims[&taker], &books.claims[&giver]);
        let has_turn = poor.is_service() || (poor.held == 0 && poor.terms.priority >= rich.terms.priority);
        giver != taker && (has_turn || books.shares.is_fair_to_move(giver, loss, taker, gain))
    };
    let found = books.shares.holding_of(user).take(CANDIDATES).find_map(|giver| {
        let slot = books.claims[&giver].terms.slot;
        let slots =
            Some(excess.slots_to_cover(slot)).filter(|&slots| slots > 0 && owes(giver, slot * slots))?;
        let may_give = |id: &&_| books.leases[*id].settled && books.leases[*id].slots > 0;
        books.claims[&giver].leases.iter().find(may_give).map(|&lease| (lease, slots))
    });
    found.inspect(|&(lease, slots)| books.recall(lease, slots)).is_some()
}
