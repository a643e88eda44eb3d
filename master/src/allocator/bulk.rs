//! Bulk leases. A bulk claim gets all that an agent has on offer, whatever its size, and divides that up itself. Its
//! `slot` is only the step in which it is owed resources that others hold.
//!
//! Nothing is recalled from it. Its holder is a part of the master, and gives back what it doesn't use while others wait.

use std::collections::BTreeSet;

use kaon_schema::message::{Allot, Class};
use kaon_schema::{AgentId, ClaimId, MilliCpus, Resources};

use super::books::Books;

/// Less is not worth a lease.
pub const LEAST_BULK: Resources = Resources::new(MilliCpus(10), 0);

/// What a bulk claim's holder says of one agent.
pub enum Bulk {
    /// No task uses this, so it is free at once.
    Release(Resources),
    /// It wants nothing there until more than this is free, or it says otherwise.
    Refuse(Option<Resources>),
}

/// One claim's part of the books.
#[derive(Default)]
pub(super) struct Holdings {
    pub sum: Resources,
    pub agents: BTreeSet<AgentId>,
    pub refused: BTreeSet<AgentId>,
    /// Whether it has refused every agent.
    pub is_sated: bool,
}

pub(super) fn on_request(books: &mut Books, claim: ClaimId, agent: AgentId, request: Bulk) {
    if !books.agents.contains_key(&agent) || !books.bulk_claims.contains(&claim) {
        return;
    }
    match request {
        Bulk::Release(less) => change(books, claim, agent, Resources::NONE, less),
        Bulk::Refuse(refused) => refuse(books, claim, agent, refused),
    }
}

/// What the claim would get there now.
pub(super) fn on_offer(books: &Books, claim: ClaimId, id: AgentId) -> Resources {
    let (agent, terms) = (&books.agents[&id], &books.claims[&claim].terms);
    let mut room =
        if agent.reservation.is_some_and(|it| it.claim == claim) { agent.free } else { agent.on_offer() };
    // What nobody leases is on offer to the firm claim, and would be so twice.
    if terms.class == Class::Revocable {
        let beyond = room - (agent.unused - agent.in_bulk());
        room -= beyond;
    }
    let over_quota = books.quota(terms.user).map(|it| it.excess(books.usage(terms.user).held + room));
    room - over_quota.unwrap_or_default()
}

pub(super) fn grant(books: &mut Books, claim: ClaimId, agent: AgentId) {
    change(books, claim, agent, on_offer(books, claim, agent), Resources::NONE);
}

/// Ends the refusals that no longer cover what is on offer.
pub(super) fn review_refusals(books: &mut Books) {
    for agent in std::mem::take(&mut books.refused_and_changed) {
        let refusals = books.agents.get(&agent).map(|it| it.refusals.clone()).unwrap_or_default();
        for (claim, refused) in refusals {
            if !refused.covers(on_offer(books, claim, agent)) {
                refuse(books, claim, agent, None);
            }
        }
    }
}

/// Has a claim's agents hear of its account anew.
pub(super) fn renew(books: &mut Books, claim: ClaimId) {
    let agents = books.claims[&claim].bulk.agents.clone();
    agents.into_iter().for_each(|agent| change(books, claim, agent, Resources::NONE, Resources::NONE));
}

pub(super) fn close_claim(books: &mut Books, claim: ClaimId) {
    let Holdings { agents, refused, .. } = &books.claims[&claim].bulk;
    (agents | refused).into_iter().for_each(|agent| leave(books, claim, agent));
    books.bulk_claims.remove(&claim);
}

pub(super) fn remove_agent(books: &mut Books, agent: AgentId) {
    books.bulk_claims.clone().into_iter().for_each(|claim| leave(books, claim, agent));
    books.allots.retain(|(there, _)| *there != agent);
}

fn leave(books: &mut Books, claim: ClaimId, agent: AgentId) {
    refuse(books, claim, agent, None);
    if let Some(&held) = books.agents[&agent].bulk.get(&claim) {
        change(books, claim, agent, Resources::NONE, held);
    }
}

fn refuse(books: &mut Books, claim: ClaimId, id: AgentId, refused: Option<Resources>) {
    books.change_agent(id, |agent| match refused {
        Some(refused) => agent.refusals.insert(claim, refused),
        None => agent.refusals.remove(&claim),
    });
    books.change_claim(claim, |claim| {
        _ = if refused.is_some() { claim.bulk.refused.insert(id) } else { claim.bulk.refused.remove(&id) };
    });
    if refused.is_some() {
        books.unreserve(claim, id);
    }
    books.trim_reservations(claim);
}

fn change(books: &mut Books, claim: ClaimId, id: AgentId, more: Resources, less: Resources) {
    let old = books.agents[&id].bulk.get(&claim).copied().unwrap_or_default();
    let less = old - (old - less);
    let new = old + more - less;
    let incarnation = books.change_agent(id, |agent| {
        agent.held = agent.held + more - less;
        _ = if new == Resources::NONE { agent.bulk.remove(&claim) } else { agent.bulk.insert(claim, new) };
        agent.incarnation
    });
    let turn = (more != Resources::NONE).then(|| books.take_turn());
    books.change_claim(claim, |claim| {
        (claim.bulk.sum, claim.turn) = (claim.bulk.sum + more - less, turn.unwrap_or(claim.turn));
        _ = if new == Resources::NONE { claim.bulk.agents.remove(&id) } else { claim.bulk.agents.insert(id) };
    });
    books.trim_reservations(claim);
    let terms = &books.claims[&claim].terms;
    let account = books.users.get(terms.user).map(|it| it.account()).unwrap_or_default();
    books.allots.push((
        id,
        Allot { epoch: books.epoch, incarnation, claim, class: terms.class, account, more, less },
    ));
}
