//! Takes resources back from their holders. Only a preemptible task is ever killed for it: a recalled slot comes free
//! when its task ends, and the agent's reservation keeps it for the claim that it was recalled for.
//!
//! A reservation keeps only what its slots need, and one that waits for a GPU lets claims for cpus pass. So a long wait
//! for one resource leaves no other idle.

pub(super) mod fairness;
pub(super) mod starvation;

use kaon_schema::message::Recall;
use kaon_schema::{AgentId, ClaimId, LeaseId, Named, Resources};

use super::CANDIDATES;
use super::state::{AgentReservation, TierAgent, TierClaim, TierState};
use crate::allocator::quotas::allowance;
use crate::auth::UserId;

/// How many starving claims are looked at, to find that many that can be helped.
const MAX_STARVING: usize = 256;

/// Grants what has come free on a reserved agent. For a starving claim, recalls what is still missing.
pub(super) fn serve_reservation(tier: &mut TierState, id: AgentId) {
    let Some((agent, reservation)) = tier.agents.get(&id).and_then(|agent| Some((agent, agent.reservation?)))
    else {
        return;
    };
    let slot = tier.claims[&reservation.claim].terms.slot;
    let allowance = allowance(tier, reservation.claim);
    let slots = agent.free.slots_of(slot).min(reservation.slots).min(allowance);
    if slots > 0 {
        tier.reserve(id, Some(AgentReservation { slots: reservation.slots - slots, ..reservation }));
        tier.grant(reservation.claim, id, slots);
    } else if allowance == 0 || !agent.attainable().covers(slot) {
        tier.reserve(id, None);
    } else if reservation.urgent {
        clear_room(tier, id, reservation.claim);
    }
}

/// Recalls what an agent lacks for one slot of a starving claim.
fn clear_room(tier: &mut TierState, id: AgentId, taker: ClaimId) {
    let (agent, slot) = (&tier.agents[&id], tier.claims[&taker].terms.slot);
    let may_give = |(&id, claim): (&LeaseId, &ClaimId)| {
        (tier.leases[&id].settled && !tier.claims[claim].is_pinned()).then_some(id)
    };
    let (mut missing, leases) = (slot - agent.free, Vec::from_iter(agent.leases.iter().filter_map(may_give)));
    for &id in &leases {
        let lease = &tier.leases[&id];
        let (unit, more) = (tier.slot_of(lease), lease.slots);
        let slots = missing.slots_to_cover(unit).min(lease.recalled + more);
        let more = slots.saturating_sub(lease.recalled);
        if slots > 0 && may_preempt(tier, lease.claim, unit * more, taker) {
            tier.recall_with(id, more, Recall::Evict);
            missing -= unit * slots;
        }
    }
    // Nobody knows which tasks end first, so each lease is asked for all that is missing.
    for id in leases {
        let lease = &tier.leases[&id];
        if gives_way(tier, lease.claim, taker) {
            let slots = missing.slots_to_cover(tier.slot_of(lease)).saturating_sub(lease.recalled);
            tier.recall(id, slots.min(recallable(tier, id, taker)));
        }
    }
}

/// How many of a lease's slots may be recalled for a claim. One that waits for the claim's own family can't come free first.
fn recallable(tier: &TierState, id: LeaseId, taker: ClaimId) -> u32 {
    let (lease, taker) = (&tier.leases[&id], &tier.claims[&taker]);
    let giver = &tier.claims[&lease.claim];
    if giver.is_pinned() {
        return 0;
    }
    let waiting = if giver.family == taker.family { tier.waiting_slots(id) } else { 0 };
    let slots = lease.slots.saturating_sub(waiting.saturating_sub(lease.recalled));
    // A borrower would get its last slot back at once, since its lenders can't end without it.
    if lease.borrowed.0 > 0 { slots.min(tier.running_slots(lease.claim).saturating_sub(1)) } else { slots }
}

/// Whether slots of `giver` are recalled for a starving claim. The jobs of a user who has their share take turns in that.
fn gives_way(tier: &TierState, giver: ClaimId, taker: ClaimId) -> bool {
    let (rich, poor) = (&tier.claims[&giver], &tier.claims[&taker]);
    let share = |it: &TierClaim| share_for(tier, poor, it.terms.user, tier.usage(it.terms.user).for_jobs);
    let takes_all = poor.terms.slot.milli_cpus >= tier.usage(rich.terms.user).for_jobs.milli_cpus;
    if rich.is_pinned() || poor.is_service() {
        return !rich.is_pinned();
    }
    if rich.terms.user == poor.terms.user {
        return rich.terms.priority <= poor.terms.priority || rich.unmet() == 0;
    }
    // A preemptible task that took a user's last slots, or a poorer one's, would be evicted for their next task.
    // So would one that has been preempted for running long.
    let is_evictable = |it: &TierClaim| it.terms.is_preemptible || it.was_preempted;
    if is_evictable(poor) && !is_evictable(rich) && takes_all {
        return false;
    }
    if rich.unmet() > 0 || poor.terms.is_preemptible {
        return share(poor) == 0 || share(rich) > share(poor);
    }
    true
}

/// A user's weighted share, for a claim that has nothing. Whoever has the only GPU must still get a cpu.
fn share_for(tier: &TierState, claim: &TierClaim, user: UserId, used: Resources) -> u64 {
    let named = if claim.terms.slot.named.is_empty() { Named::NONE } else { used.named };
    tier.shares.weigh(user, Resources { named, ..used })
}

/// Whether tasks of `giver` are killed for a slot that is reserved for `taker`. Two preemptible claims must not
/// kill each other's tasks by turns, so one of those needs a share that is smaller even afterwards.
fn may_preempt(tier: &TierState, giver: ClaimId, loss: Resources, taker: ClaimId) -> bool {
    let (rich, poor) = (&tier.claims[&giver].terms, &tier.claims[&taker]);
    let has_nothing = || !poor.terms.is_preemptible && tier.usage(poor.terms.user).held == Resources::NONE;
    let is_owed = || has_nothing() || tier.shares.is_fair_to_move(giver, loss, taker, Resources::NONE);
    // A bulk claim asks for more whether or not it has work.
    rich.is_preemptible
        && !poor.terms.is_bulk
        && (poor.is_service() || (rich.user != poor.terms.user && is_owed()))
}

/// Whether a claim of the same user with a higher priority waits for what this one could take.
pub(super) fn is_outranked(tier: &TierState, id: ClaimId) -> bool {
    let claim @ TierClaim { terms, .. } = &tier.claims[&id];
    let outranks = |other: &ClaimId| {
        let other = &tier.claims[other];
        other.terms.priority > terms.priority && other.terms.user == terms.user && other.competes_with(terms)
    };
    if claim.is_service() {
        let mut ahead = tier.starving_services().take(MAX_STARVING).map(|it| it.claim).filter(outranks);
        return ahead.any(|other| allowance(tier, other) > 0 && tier.fits_an_agent(other));
    }
    tier.shares.waiting_of(terms.user).take(CANDIDATES).any(|other| outranks(&other))
}

/// Sets what can't be leased of an agent, and recalls what its leases have of that, newest first. It is for revocable
/// ones, whose agent then evicts the tasks.
pub(super) fn withhold(tier: &mut TierState, id: AgentId, occupied: Resources) {
    if !tier.agents[&id].occupied.covers(occupied) {
        // What was recalled for it may no longer be enough.
        tier.reserve(id, None);
    }
    tier.set_occupied(id, occupied);
    let mut excess = tier.agents[&id].granted() - tier.agents[&id].attainable();
    for lease in tier.agents[&id].leases.clone().into_keys().rev() {
        let slot = tier.slot_of(&tier.leases[&lease]);
        let slots = excess.slots_to_cover(slot).min(tier.leases[&lease].slots);
        tier.recall(lease, slots);
        excess -= slot * slots;
    }
}

/// Whether the claim that an agent is reserved for lacks a named resource there, which `claim` has no use for. A wait
/// for a GPU may be long, and the cpus are shared out meanwhile.
fn may_pass(claim: &TierClaim, ahead: &TierClaim, agent: &TierAgent) -> bool {
    claim.terms.slot.named.is_empty() && !(ahead.terms.slot - agent.free).named.is_empty()
}
