//! Sets an agent aside for a claim that has nothing.

use std::collections::BTreeSet;

use kaon_schema::{AgentId, ClaimId, Resources};

use super::{MAX_STARVING, gives_way, is_outranked, may_pass, serve_reservation, share_for};
use crate::allocator::CANDIDATES;
use crate::allocator::quotas::allowance;
use crate::allocator::search_budget::SearchBudget;
use crate::allocator::state::{AgentReservation, StarvationRank, TierClaim, TierState};

/// Sets an agent aside for each claim that has nothing, longest waiting first. This is what lets a large task
/// through a stream of small ones, and makes jobs take turns when there are more of them than slots.
pub(in crate::allocator) fn set_agents_aside(tier: &mut TierState, budget: &SearchBudget) {
    let first =
        |claims: &BTreeSet<StarvationRank>, most| Vec::from_iter(claims.iter().take(most).map(|it| it.claim));
    // The agent that was chosen may turn out to run a long task, while another has come clear.
    for claim in first(&tier.starving_with_agent, CANDIDATES) {
        if !may_have_agent(tier, claim) {
            drop_reservations(tier, claim);
        }
        let TierClaim { reserved_agents, set_aside: chosen, .. } = &tier.claims[&claim];
        let reserved = chosen.iter().chain(reserved_agents.iter().take(CANDIDATES));
        let least = reserved.map(|&agent| shortfall(tier, claim, agent).0).min();
        if least.is_some_and(|least| least != Resources::default())
            && budget.allows(CANDIDATES * CANDIDATES)
            && let Some(agent) =
                likely_agent(tier, claim).filter(|&it| Some(shortfall(tier, claim, it).0) < least)
        {
            set_aside(tier, claim, agent);
        }
    }
    // Those that fit nowhere must not hide the others, nor cost a search each.
    let (mut unplaceable, mut set_aside_count) = (Vec::<(Resources, bool)>::new(), 0);
    let starving = first(&tier.starving, MAX_STARVING).into_iter().enumerate();
    for (_, id) in starving.take_while(|&(steps, _)| budget.allows(steps)) {
        let claim = &tier.claims[&id];
        let (slot, is_service, is_constrained) =
            (claim.terms.slot, claim.is_service(), claim.is_constrained());
        if unplaceable
            .iter()
            .any(|&(lesser, was_service)| slot.covers(lesser) && (was_service || !is_service))
            || !may_have_agent(tier, id)
        {
            continue;
        }
        let any = || tier.attainable_for(id).find(|&agent| can_set_aside(tier, id, agent));
        match likely_agent(tier, id).or_else(any) {
            Some(agent) => {
                set_aside(tier, id, agent);
                set_aside_count += 1;
            }
            None if !is_constrained => unplaceable.push((slot, is_service)),
            None => {}
        }
        if set_aside_count == CANDIDATES {
            return;
        }
    }
}

fn set_aside(tier: &mut TierState, claim: ClaimId, agent: AgentId) {
    drop_reservations(tier, claim);
    tier.reserve(agent, Some(AgentReservation { claim, slots: 1, urgent: true }));
    serve_reservation(tier, agent);
}

fn can_set_aside(tier: &TierState, claim: ClaimId, id: AgentId) -> bool {
    let (claim, agent) = (&tier.claims[&claim], &tier.agents[&id]);
    let yields = |other: AgentReservation| {
        let ahead = &tier.claims[&other.claim];
        // It may be that nobody gives way to a preemptible claim.
        let is_firmer =
            ahead.terms.is_preemptible && !claim.terms.is_preemptible && ahead.terms.user != claim.terms.user;
        !other.urgent
            || (claim.is_service() && !ahead.is_service())
            || is_firmer
            || may_pass(claim, ahead, agent)
    };
    agent.attainable().covers(claim.terms.slot) && claim.accepts(id) && agent.reservation.is_none_or(yields)
}

/// What an agent lacks for a slot of the claim: once the streams of tasks on it have given way, and now. A claim
/// that wants more has such a stream, while the tasks of one that doesn't may be long, unless they are preemptible.
fn shortfall(tier: &TierState, claim: ClaimId, agent: AgentId) -> (Resources, Resources) {
    let (slot, agent) = (tier.claims[&claim].terms.slot, &tier.agents[&agent]);
    let has_stream = |giver: ClaimId| {
        let it = &tier.claims[&giver];
        (it.unmet() > 0 || it.terms.is_preemptible) && gives_way(tier, giver, claim)
    };
    let mut streaming = agent.leases.iter().filter(|(_, giver)| has_stream(**giver));
    let mut soon = agent.free;
    while !soon.covers(slot)
        && let Some(lease) = streaming.next().map(|(id, _)| &tier.leases[id])
    {
        soon += tier.slot_of(lease) * (lease.slots + lease.recalled);
    }
    (slot - soon, slot - agent.free)
}

/// The best of a few agents to set aside.
fn likely_agent(tier: &TierState, claim: ClaimId) -> Option<AgentId> {
    let holders =
        tier.shares.richest().take(CANDIDATES).chain(tier.shares.poorest_waiting().take(CANDIDATES));
    let holders = holders.chain(tier.shares.holding_of(tier.claims[&claim].terms.user).take(CANDIDATES / 2));
    let held = holders.flat_map(|holder| tier.claims[&holder].leases.iter().take(CANDIDATES));
    let rate = |agent| can_set_aside(tier, claim, agent).then(|| (shortfall(tier, claim, agent), agent));
    // Once streams alone would make room, only more room could be better, and the roomiest are weighed anyway.
    let mut has_streams = false;
    let held = held.filter_map(|lease| rate(tier.leases[lease].agent));
    let held =
        held.take_while(|((soon, _), _)| !std::mem::replace(&mut has_streams, *soon == Resources::NONE));
    let roomy = tier.fit_index.by_free_cpus().take(CANDIDATES).filter_map(rate);
    held.chain(roomy).min_by_key(|&(shortfall, _)| shortfall).map(|(_, agent)| agent)
}

/// Whether a starving claim may have an agent set aside. Otherwise a user could get any share by having many jobs.
fn may_have_agent(tier: &TierState, id: ClaimId) -> bool {
    let (claim, shares) = (&tier.claims[&id], &tier.shares);
    let (user, has) = (claim.terms.user, shares.used_by(claim.terms.user) - claim.terms.slot);
    let share = share_for(tier, claim, user, has);
    let is_owed_first = |other| {
        let is_rival = |first| allowance(tier, first) > 0 && tier.claims[&first].competes_with(&claim.terms);
        share_for(tier, claim, other, tier.usage(other).for_jobs) < share
            && shares.waiting_of(other).next().is_some_and(is_rival)
    };
    let is_behind = || shares.waiting_users().take(CANDIDATES).any(is_owed_first);
    allowance(tier, id) > 0 && !is_outranked(tier, id) && (claim.is_service() || !is_behind())
}

fn drop_reservations(tier: &mut TierState, claim: ClaimId) {
    for agent in tier.claims[&claim].reserved_agents.clone() {
        tier.reserve(agent, None);
    }
}
