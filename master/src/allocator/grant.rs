//! Grants free resources: first to services, then to the poorest claim that fits.

use kaon_schema::{AgentId, ClaimId};
use rustc_hash::FxHashMap;

use super::quotas::allowance;
use super::reclaim;
use super::state::TierState;

/// How many agents a service is spread among at each step.
const SPREAD: usize = 64;

/// Progressive filling: the poorest claim that fits anywhere gets a slot, again and again.
pub(super) fn free_resources(tier: &mut TierState) {
    grant_to_services(tier);
    loop {
        let mut placeable = tier.poorest_with_room().filter_map(|id| {
            let (claim, (agent, free)) = (&tier.claims[&id], tier.with_room_for(id).next()?);
            let slots = free.slots_of(claim.terms.least()).min(claim.unmet()).min(allowance(tier, id));
            (slots > 0).then_some((id, agent, slots))
        });
        let Some((claim, agent, most)) = placeable.next() else { return };
        let alone = most > 1 && placeable.next().is_none();
        drop(placeable);
        tier.grant(claim, agent, if alone { most } else { 1 });
    }
}

/// The longest waiting first. One that a service of its own user outranks lets all others pass.
fn grant_to_services(tier: &mut TierState) {
    let mut starving = Vec::from_iter(tier.starving_services());
    starving.sort_unstable();
    let mut left = Vec::from_iter(starving.into_iter().map(|rank| rank.claim));
    left.retain(|&id| grant_unless_outranked(tier, id));
    left.sort_by_key(|id| std::cmp::Reverse(tier.claims[id].terms.priority));
    for id in left {
        grant_unless_outranked(tier, id);
    }
}

/// Each slot goes to the agent where its service has the fewest. Returns whether it had to leave room to another.
fn grant_unless_outranked(tier: &mut TierState, id: ClaimId) -> bool {
    if allowance(tier, id) == 0 || tier.with_room_for(id).next().is_none() {
        return false;
    }
    if reclaim::is_outranked(tier, id) {
        return true;
    }
    let mut slots = FxHashMap::<AgentId, u32>::default();
    for lease in tier.claims[&id].leases.iter().map(|lease| &tier.leases[lease]) {
        *slots.entry(lease.agent).or_default() += lease.slots;
    }
    while tier.claims[&id].unmet().min(allowance(tier, id)) > 0
        && let Some(agent) = tier
            .with_room_for(id)
            .take(SPREAD)
            .map(|it| it.0)
            .min_by_key(|it| slots.get(it).copied().unwrap_or(0))
    {
        *slots.entry(agent).or_default() += 1;
        tier.grant(id, agent, 1);
    }
    false
}
