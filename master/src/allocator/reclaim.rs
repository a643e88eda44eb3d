//! Taking resources from those who hold them. No task is ever killed for it: a recalled slot comes free when
//! its task ends, and the agent's reservation keeps it for the claim that it was recalled for.

use std::collections::BTreeSet;

use kaon_schema::{AgentId, ClaimId, LeaseId, Resources};

use super::books::{Books, Claim, Place, Reservation};

/// How many claims or agents are weighed for one choice, so that its cost doesn't grow with the cluster.
const CANDIDATES: usize = 8;
/// How many starving claims are looked at, to find that many that can be helped.
const MOST_STARVING: usize = 256;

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
    } else if !agent.attainable().covers(slot) {
        books.reserve(id, None);
    } else if reservation.urgent {
        // Nobody knows which tasks end first, so each lease is asked for all that is missing.
        let missing = slot - agent.free;
        for lease_id in agent.leases.clone() {
            let lease = &books.leases[&lease_id];
            if lease.settled && !books.claims[&lease.claim].is_service() {
                books.recall(
                    lease_id,
                    missing.slots_to_cover(books.slot_of(lease)).saturating_sub(lease.recalled),
                );
            }
        }
    }
}

/// Sets what can't be leased of an agent, and recalls what its leases have of that, newest first. It is for revocable
/// ones, whose agent then evicts the tasks.
pub(super) fn withhold(books: &mut Books, id: AgentId, occupied: Resources) {
    if !books.agents[&id].occupied.covers(occupied) {
        // What was recalled for it may no longer be enough.
        books.reserve(id, None);
    }
    books.set_occupied(id, occupied);
    let mut excess = books.granted_on(id) - books.agents[&id].attainable();
    for lease in books.agents[&id].leases.clone().into_iter().rev() {
        let slot = books.slot_of(&books.leases[&lease]);
        let slots = excess.slots_to_cover(slot).min(books.leases[&lease].slots);
        books.recall(lease, slots);
        excess -= slot * slots;
    }
}

/// Sets an agent aside for each claim that has nothing, longest waiting first. This is what lets a large task
/// through a stream of small ones, and makes jobs take turns when there are more of them than slots.
pub(super) fn for_the_starving(books: &mut Books) {
    let first = |claims: &BTreeSet<Place>, most| Vec::from_iter(claims.iter().take(most).map(|it| it.claim));
    // The agent that was chosen may turn out to run a long task, while another has come clear.
    for claim in first(&books.aided, CANDIDATES) {
        let least =
            books.claims[&claim].reserved_agents.iter().map(|&agent| lack(books, claim, agent).0).min();
        if least.is_some_and(|least| least != Resources::default())
            && let Some(agent) =
                likely_agent(books, claim).filter(|&it| Some(lack(books, claim, it).0) < least)
        {
            set_aside(books, claim, agent);
        }
    }
    // Those that fit nowhere must not hide the others, nor cost a search each.
    let (mut hopeless, mut aided) = (Vec::<(Resources, bool)>::new(), 0);
    for id in first(&books.unaided, MOST_STARVING) {
        let claim = &books.claims[&id];
        let (slot, is_service, is_choosy) = (claim.terms.slot, claim.is_service(), claim.is_choosy());
        if hopeless.iter().any(|&(lesser, was_service)| slot.covers(lesser) && (was_service || !is_service)) {
            continue;
        }
        let any = || books.agents.keys().copied().find(|&agent| can_set_aside(books, id, agent));
        match likely_agent(books, id).or_else(any) {
            Some(agent) => {
                set_aside(books, id, agent);
                aided += 1;
            }
            None => hopeless.extend((!is_choosy).then_some((slot, is_service))),
        }
        if aided == CANDIDATES {
            return;
        }
    }
}

fn set_aside(books: &mut Books, claim: ClaimId, agent: AgentId) {
    books.claims[&claim].reserved_agents.clone().into_iter().for_each(|other| books.reserve(other, None));
    books.reserve(agent, Some(Reservation { claim, slots: 1, urgent: true }));
    honour(books, agent);
}

fn can_set_aside(books: &Books, claim: ClaimId, id: AgentId) -> bool {
    let (claim, agent) = (&books.claims[&claim], &books.agents[&id]);
    let yields = |other: Reservation| {
        !other.urgent || (claim.is_service() && !books.claims[&other.claim].is_service())
    };
    agent.attainable().covers(claim.terms.slot) && claim.welcomes(id) && agent.reservation.is_none_or(yields)
}

/// What an agent lacks for a slot of the claim: once the streams of tasks on it have given way, and now. A claim
/// that wants more has such a stream, while the tasks of one that doesn't may be long.
fn lack(books: &Books, claim: ClaimId, agent: AgentId) -> (Resources, Resources) {
    let (slot, agent) = (books.claims[&claim].terms.slot, &books.agents[&agent]);
    let has_stream = |claim: &Claim| claim.unmet() > 0 && !claim.is_service();
    let streaming =
        agent.leases.iter().map(|id| &books.leases[id]).filter(|it| has_stream(&books.claims[&it.claim]));
    let soon =
        streaming.fold(agent.free, |sum, lease| sum + books.slot_of(lease) * (lease.slots + lease.recalled));
    (slot - soon, slot - agent.free)
}

/// The best of a few agents to set aside.
fn likely_agent(books: &Books, claim: ClaimId) -> Option<AgentId> {
    let holders =
        books.shares.richest().take(CANDIDATES).chain(books.shares.poorest_waiting().take(CANDIDATES));
    let held = holders.flat_map(|holder| books.claims[&holder].leases.iter().take(CANDIDATES));
    let roomy = books.roomiest().take(CANDIDATES).map(|(agent, _)| agent);
    let agents = held.map(|lease| books.leases[lease].agent).chain(roomy);
    agents.filter(|&agent| can_set_aside(books, claim, agent)).min_by_key(|&agent| lack(books, claim, agent))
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
    let needed = claim.terms.slot * (reserved + 1);
    let missing = needed + books.granted_on(lease.agent) - (agent.total - agent.occupied);
    let slots = missing.slots_to_cover(books.slot_of(lease));
    let enough = slots <= lease.slots && (books.slot_of(lease) * slots).covers(missing);
    (lease.settled && claim.welcomes(lease.agent) && enough && agent.attainable().covers(needed))
        .then_some(slots)
}
