//! Taking resources from those who hold them. No task is ever killed for it: a recalled slot comes free when
//! its task ends, and the agent's reservation keeps it for the claim that it was recalled for.

use kaon_schema::{AgentId, ClaimId, LeaseId, Resources};

use super::books::{Books, Reservation};

/// How many claims or agents are weighed for one choice, so that its cost doesn't grow with the cluster.
const CANDIDATES: usize = 8;

/// Grants what has come free on a reserved agent. For a starving claim, recalls what is still missing.
pub(super) fn honour(books: &mut Books, id: AgentId) {
    let Some((agent, reservation)) =
        books.agents.get(&id).and_then(|agent| Some((agent, agent.reservation?)))
    else {
        return;
    };
    let slot = books.claims[&reservation.claim].terms.slot;
    let slots = agent.free.slots_of(slot).min(reservation.slots);
    if slots > 0 {
        books.reserve(id, Some(Reservation { slots: reservation.slots - slots, ..reservation }));
        books.grant(reservation.claim, id, slots);
    } else if reservation.urgent {
        // Nobody knows which tasks end first, so each lease is asked for all that is missing.
        let missing = slot - agent.free;
        for lease_id in agent.leases.clone() {
            let lease = &books.leases[&lease_id];
            if lease.settled {
                books.recall(
                    lease_id,
                    missing.slots_to_cover(books.slot_of(lease)).saturating_sub(lease.recalled),
                );
            }
        }
    }
}

/// Sets an agent aside for each claim that has nothing, longest waiting first. This is what lets a large task
/// through a stream of small ones, and makes jobs take turns when there are more of them than slots.
pub(super) fn for_the_starving(books: &mut Books) {
    let starving: Vec<ClaimId> = books.unaided.iter().take(CANDIDATES).map(|&(_, claim)| claim).collect();
    for claim in starving {
        if let Some(agent) = agent_to_set_aside(books, claim) {
            books.claims[&claim]
                .reserved_agents
                .clone()
                .into_iter()
                .for_each(|other| books.reserve(other, None));
            books.reserve(agent, Some(Reservation { claim, slots: 1, urgent: true }));
            honour(books, agent);
        }
    }
}

/// Prefers the agent with the least that is held by claims with nothing waiting: their tasks may be long, while
/// a claim that wants more has a stream of them.
fn agent_to_set_aside(books: &Books, id: ClaimId) -> Option<AgentId> {
    let claim = &books.claims[&id];
    let slot = claim.terms.slot;
    let suits = |id: &AgentId| {
        let agent = &books.agents[id];
        agent.total.covers(slot) && claim.welcomes(*id) && agent.reservation.is_none_or(|other| !other.urgent)
    };
    let cost = |id: &AgentId| {
        let agent = &books.agents[id];
        let streaming =
            agent.leases.iter().map(|id| &books.leases[id]).filter(|it| books.claims[&it.claim].unmet() > 0);
        let soon = streaming
            .fold(agent.free, |sum, lease| sum + books.slot_of(lease) * (lease.slots + lease.recalled));
        (slot - soon, slot - agent.free)
    };
    let holders =
        books.shares.richest().take(CANDIDATES).chain(books.shares.poorest_waiting().take(CANDIDATES));
    let held = holders.flat_map(|holder| books.claims[&holder].leases.iter().take(CANDIDATES));
    let roomy = books.roomiest().take(CANDIDATES).map(|(agent, _)| agent);
    let likely = held.map(|lease| books.leases[lease].agent).chain(roomy).filter(suits).min_by_key(cost);
    likely.or_else(|| books.agents.keys().copied().find(suits))
}

/// Moves slots from the richest claims to the poorest that wait, while the giver stays no poorer than the taker.
pub(super) fn for_fairness(books: &mut Books) {
    while let Some(transfer) = next_transfer(books) {
        let agent = books.leases[&transfer.lease].agent;
        let reserved = books.agents[&agent].reservation.map_or(0, |reservation| reservation.slots);
        books.recall(transfer.lease, transfer.slots);
        books.reserve(agent, Some(Reservation { claim: transfer.to, slots: reserved + 1, urgent: false }));
        honour(books, agent);
    }
}

/// Recalling `slots` of `lease` makes room for one more slot of the claim `to`.
struct Transfer {
    lease: LeaseId,
    slots: u32,
    to: ClaimId,
}

fn next_transfer(books: &Books) -> Option<Transfer> {
    let poorest =
        books.shares.poorest_waiting().take(CANDIDATES).filter(|id| books.claims[id].unpromised() > 0);
    let mut pairs =
        poorest.flat_map(|poor| books.shares.richest().take(CANDIDATES).map(move |rich| (rich, poor)));
    pairs.find_map(|(rich, poor)| {
        let (gain, unit) = (books.claims[&poor].terms.slot, books.claims[&rich].terms.slot);
        if rich == poor || !books.shares.is_fair_to_move(rich, unit, poor, gain) {
            return None;
        }
        books.claims[&rich].leases.iter().find_map(|&lease| {
            let slots = slots_to_make_room(books, lease, poor)?;
            books.shares.is_fair_to_move(rich, unit * slots, poor, gain).then_some(Transfer {
                lease,
                slots,
                to: poor,
            })
        })
    })
}

fn slots_to_make_room(books: &Books, id: LeaseId, poor: ClaimId) -> Option<u32> {
    let (lease, claim) = (&books.leases[&id], &books.claims[&poor]);
    let agent = &books.agents[&lease.agent];
    let reserved = match agent.reservation {
        None => 0,
        Some(reservation) if reservation.claim == poor && !reservation.urgent => reservation.slots,
        Some(_) => return None,
    };
    let leaving =
        agent.leases.iter().map(|id| &books.leases[id]).map(|lease| books.slot_of(lease) * lease.recalled);
    let missing =
        claim.terms.slot * (reserved + 1) - leaving.fold(agent.free, |sum: Resources, more| sum + more);
    let slots = missing.slots_to_cover(books.slot_of(lease));
    let enough = slots <= lease.slots && (books.slot_of(lease) * slots).covers(missing);
    (lease.settled && claim.welcomes(lease.agent) && enough).then_some(slots)
}
