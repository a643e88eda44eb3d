//! Bulk leases. A bulk claim gets all that an agent has on offer, whatever its size, and divides that up itself. Its
//! `slot` is only the step in which it is owed resources that others hold.
//!
//! Nothing is recalled from it. Its holder is a part of the master, and gives back what it doesn't use while others wait.

use std::collections::BTreeSet;

use kaon_schema::message::{Class, ResizeBulk};
use kaon_schema::{AgentId, ClaimId, MilliCpus, MilliItems, Resources};

use super::state::TierState;

/// Less is not worth a lease.
pub const LEAST_BULK: Resources = Resources::new(MilliCpus(10), 0);

/// What a bulk claim's holder says of one agent.
pub enum Bulk {
    /// No task uses this, so it is free at once.
    Release(Resources),
    /// It wants nothing there until more than this is free, or it says otherwise.
    Refuse(Option<Resources>),
}

/// A claim's bulk leases and refusals.
#[derive(Default)]
pub(super) struct BulkHoldings {
    pub sum: Resources,
    pub agents: BTreeSet<AgentId>,
    pub refused: BTreeSet<AgentId>,
    /// Whether it has refused every agent.
    pub has_refused_all: bool,
}

pub(super) fn on_request(tier: &mut TierState, claim: ClaimId, agent: AgentId, request: Bulk) {
    if !tier.agents.contains_key(&agent) || !tier.bulk_claims.contains(&claim) {
        return;
    }
    match request {
        Bulk::Release(less) => change(tier, claim, agent, Resources::NONE, less),
        Bulk::Refuse(refused) => refuse(tier, claim, agent, refused),
    }
}

/// What the claim would get there now.
pub(super) fn on_offer(tier: &TierState, claim: ClaimId, id: AgentId) -> Resources {
    let (agent, terms) = (&tier.agents[&id], &tier.claims[&claim].terms);
    let mut room =
        if agent.reservation.is_some_and(|it| it.claim == claim) { agent.free } else { agent.on_offer() };
    // What nobody leases is on offer to the firm claim, and would be so twice.
    if terms.class == Class::Revocable {
        let beyond = room - (agent.unused - agent.in_bulk());
        room -= beyond;
    }
    let over_quota = tier.quota(terms.user).map(|it| it.excess(tier.usage(terms.user).held + room));
    room -= over_quota.unwrap_or_default();
    // Its holder knows nothing of shares.
    Resources { named: room.named.map(|_, count| MilliItems(count.0 - count.share().0)), ..room }
}

pub(super) fn grant(tier: &mut TierState, claim: ClaimId, agent: AgentId) {
    change(tier, claim, agent, on_offer(tier, claim, agent), Resources::NONE);
}

/// Ends the refusals that no longer cover what is on offer.
pub(super) fn review_refusals(tier: &mut TierState) {
    for agent in std::mem::take(&mut tier.refused_and_changed) {
        let refusals = tier.agents.get(&agent).map(|it| it.refusals.clone()).unwrap_or_default();
        for (claim, refused) in refusals {
            if !refused.covers(on_offer(tier, claim, agent)) {
                refuse(tier, claim, agent, None);
            }
        }
    }
}

/// Sends a claim's Unix account to its agents again.
pub(super) fn renew(tier: &mut TierState, claim: ClaimId) {
    for agent in tier.claims[&claim].bulk.agents.clone() {
        change(tier, claim, agent, Resources::NONE, Resources::NONE);
    }
}

pub(super) fn close_claim(tier: &mut TierState, claim: ClaimId) {
    let BulkHoldings { agents, refused, .. } = &tier.claims[&claim].bulk;
    for agent in agents | refused {
        leave(tier, claim, agent);
    }
    tier.bulk_claims.remove(&claim);
}

pub(super) fn remove_agent(tier: &mut TierState, agent: AgentId) {
    for claim in tier.bulk_claims.clone() {
        leave(tier, claim, agent);
    }
    tier.bulk_resizes.retain(|(there, _)| *there != agent);
}

fn leave(tier: &mut TierState, claim: ClaimId, agent: AgentId) {
    refuse(tier, claim, agent, None);
    if let Some(&held) = tier.agents[&agent].bulk.get(&claim) {
        change(tier, claim, agent, Resources::NONE, held);
    }
}

fn refuse(tier: &mut TierState, claim: ClaimId, id: AgentId, refused: Option<Resources>) {
    tier.change_agent(id, |agent| match refused {
        Some(refused) => agent.refusals.insert(claim, refused),
        None => agent.refusals.remove(&claim),
    });
    tier.change_claim(claim, |claim| {
        if refused.is_some() {
            claim.bulk.refused.insert(id);
        } else {
            claim.bulk.refused.remove(&id);
        }
    });
    if refused.is_some() {
        tier.unreserve(claim, id);
    }
    tier.trim_reservations(claim);
}

fn change(tier: &mut TierState, claim: ClaimId, id: AgentId, more: Resources, less: Resources) {
    let old = tier.agents[&id].bulk.get(&claim).copied().unwrap_or_default();
    let less = old - (old - less);
    let new = old + more - less;
    tier.meter(claim, id, less.milli_cpus, more.milli_cpus);
    let incarnation = tier.change_agent(id, |agent| {
        agent.held = agent.held + more - less;
        if new == Resources::NONE {
            agent.bulk.remove(&claim);
        } else {
            agent.bulk.insert(claim, new);
        }
        agent.incarnation
    });
    let turn = (more != Resources::NONE).then(|| tier.take_turn());
    tier.change_claim(claim, |claim| {
        claim.bulk.sum = claim.bulk.sum + more - less;
        claim.turn = turn.unwrap_or(claim.turn);
        if new == Resources::NONE {
            claim.bulk.agents.remove(&id);
        } else {
            claim.bulk.agents.insert(id);
        }
    });
    tier.trim_reservations(claim);
    let terms = &tier.claims[&claim].terms;
    let account = tier.users.get(terms.user).map(|it| it.account()).unwrap_or_default();
    tier.bulk_resizes.push((
        id,
        ResizeBulk { epoch: tier.epoch, incarnation, claim, class: terms.class, account, more, less },
    ));
}
