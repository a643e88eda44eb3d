//! Evens out the shares of claims that all have something.

use kaon_schema::message::Recall;
use kaon_schema::{ClaimId, LeaseId};
use rustc_hash::FxHashSet;

use super::{may_pass, may_preempt, recallable, serve_reservation};
use crate::allocator::CANDIDATES;
use crate::allocator::quotas::allowance;
use crate::allocator::search_budget::SearchBudget;
use crate::allocator::state::{AgentReservation, TierClaim, TierState};

/// Moves slots from the richest claims to the poorest that wait, while the giver stays no poorer than the taker.
pub(in crate::allocator) fn rebalance(tier: &mut TierState, budget: &SearchBudget) {
    let mut searched_pairs = FxHashSet::default();
    while let Some(transfer) = next_transfer(tier, &mut searched_pairs, budget) {
        let agent = tier.leases[&transfer.lease].agent;
        let reserved =
            tier.agents[&agent].reservation.filter(|it| it.claim == transfer.to).map_or(0, |it| it.slots);
        tier.reserve(
            agent,
            Some(AgentReservation { claim: transfer.to, slots: reserved + 1, urgent: false }),
        );
        let lease = &tier.leases[&transfer.lease];
        let giver = lease.claim;
        let loss = tier.slot_of(lease) * transfer.slots;
        let recall = if transfer.slots > 0 && may_preempt(tier, giver, loss, transfer.to) {
            Recall::Evict
        } else {
            Recall::Finish
        };
        if let Some(giver) = tier.claims.get_mut(&giver) {
            giver.last_giver = transfer.lease;
        }
        tier.recall_with(transfer.lease, transfer.slots, recall);
        serve_reservation(tier, agent);
    }
}

/// Recalling `slots` of `lease` makes room for one more slot of the claim `to`.
struct SlotTransfer {
    lease: LeaseId,
    slots: u32,
    to: ClaimId,
}

/// `searched_pairs` has the givers and takers between which this pass has found none.
fn next_transfer(
    tier: &TierState,
    searched_pairs: &mut FxHashSet<(ClaimId, ClaimId)>,
    budget: &SearchBudget,
) -> Option<SlotTransfer> {
    let shares = &tier.shares;
    let may_gain =
        |id: &ClaimId| tier.claims[id].unpromised() > 0 && allowance(tier, *id) > tier.claims[id].reserved;
    // A few of each user, so that one with many jobs hides no other.
    let poorest =
        shares.waiting_users().take(CANDIDATES).flat_map(|user| shares.waiting_of(user).take(CANDIDATES / 2));
    let mut takers = poorest.filter(may_gain).take(CANDIDATES).peekable();
    takers.peek()?;
    let may_give = |id: &ClaimId| !tier.claims[id].terms.is_actor;
    // Each with its user's share after one slot has gone, which rules out most pairs at once.
    let mut richest = Vec::from_iter(shares.richest().filter(may_give).take(CANDIDATES).map(|id| {
        let terms = &tier.claims[&id].terms;
        (id, terms, shares.share_after(terms.user, |used| *used -= terms.slot))
    }));
    // Their slots come free at once.
    richest.sort_by_key(|(_, terms, _)| !terms.is_preemptible);
    let mut steps = 0;
    for poor in takers {
        let (user, gain) = (tier.claims[&poor].terms.user, tier.claims[&poor].terms.slot);
        let share = shares.share_after(user, |used| *used += gain);
        let richer =
            richest.iter().filter(|(_, terms, left)| terms.user == user || *left >= share).map(|it| it.0);
        for rich in richer
            .chain(shares.holding_of(user).filter(may_give).take(CANDIDATES / 2))
            .filter(|&rich| rich != poor)
        {
            let TierClaim { terms, leases, last_giver, .. } = &tier.claims[&rich];
            let is_fair = |slots| shares.is_fair_to_move(rich, terms.slot * slots, poor, gain);
            if searched_pairs.contains(&(rich, poor)) || !is_fair(1) {
                continue;
            }
            for &lease in leases.range(last_giver..).chain(leases.range(..last_giver)) {
                if !budget.allows(steps) {
                    return None;
                }
                steps += 1;
                if let Some(slots) = slots_to_make_room(tier, lease, poor).filter(|&slots| is_fair(slots)) {
                    return Some(SlotTransfer { lease, slots, to: poor });
                }
            }
            searched_pairs.insert((rich, poor));
        }
    }
    None
}

fn slots_to_make_room(tier: &TierState, id: LeaseId, poor: ClaimId) -> Option<u32> {
    let (lease, claim) = (&tier.leases[&id], &tier.claims[&poor]);
    let agent = &tier.agents[&lease.agent];
    let reserved = match agent.reservation {
        None => 0,
        Some(reservation) if reservation.claim == poor && !reservation.urgent => reservation.slots,
        Some(other) if may_pass(claim, &tier.claims[&other.claim], agent) => 0,
        Some(_) => return None,
    };
    let needed = claim.terms.slot * (reserved + 1);
    let missing = needed + agent.granted() + agent.stranded() - (agent.total - agent.occupied);
    let slots = missing.slots_to_cover(tier.slot_of(lease));
    let enough = slots <= recallable(tier, id, poor) && (tier.slot_of(lease) * slots).covers(missing);
    (lease.settled && claim.accepts(lease.agent) && enough && agent.attainable().covers(needed))
        .then_some(slots)
}
