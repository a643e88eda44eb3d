//! Taking resources from those who hold them. Only a preemptible task is ever killed for it: a recalled slot comes free
//! when its task ends, and the agent's reservation keeps it for the claim that it was recalled for.

use std::collections::BTreeSet;

use kaon_schema::message::Recall;
use kaon_schema::{AgentId, ClaimId, LeaseId, Named, Resources};
use rustc_hash::FxHashSet;

use super::books::{Agent, Books, Claim, Place, Reservation};
use super::effort::Effort;
use crate::auth::UserId;

/// How many claims or agents are weighed for one choice, so that its cost doesn't grow with the cluster.
pub(super) const CANDIDATES: usize = 8;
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
    let allowance = books.allowance(reservation.claim);
    let slots = agent.free.slots_of(slot).min(reservation.slots).min(allowance);
    if slots > 0 {
        books.reserve(id, Some(Reservation { slots: reservation.slots - slots, ..reservation }));
        books.grant(reservation.claim, id, slots);
    } else if allowance == 0 || !agent.attainable().covers(slot) {
        books.reserve(id, None);
    } else if reservation.urgent {
        clear_room(books, id, reservation.claim);
    }
}

/// Recalls what an agent lacks for one slot of a starving claim.
fn clear_room(books: &mut Books, id: AgentId, taker: ClaimId) {
    let (agent, slot) = (&books.agents[&id], books.claims[&taker].terms.slot);
    let may_give = |(&id, claim): (&LeaseId, &ClaimId)| {
        (books.leases[&id].settled && !books.claims[claim].is_service()).then_some(id)
    };
    let (mut missing, leases) = (slot - agent.free, Vec::from_iter(agent.leases.iter().filter_map(may_give)));
    for &id in &leases {
        let lease = &books.leases[&id];
        let (unit, more) = (books.slot_of(lease), lease.slots);
        let slots = missing.slots_to_cover(unit).min(lease.recalled + more);
        let more = slots.saturating_sub(lease.recalled);
        if slots > 0 && may_preempt(books, lease.claim, unit * more, taker) {
            books.recall_so(id, more, Recall::Evict);
            missing -= unit * slots;
        }
    }
    // Nobody knows which tasks end first, so each lease is asked for all that is missing.
    for id in leases {
        let lease = &books.leases[&id];
        if gives_way(books, lease.claim, taker) {
            books.recall(id, missing.slots_to_cover(books.slot_of(lease)).saturating_sub(lease.recalled));
        }
    }
}

/// Whether slots of `giver` are recalled for a starving claim. The jobs of a user who has their share take turns in that.
fn gives_way(books: &Books, giver: ClaimId, taker: ClaimId) -> bool {
    let (rich, poor) = (&books.claims[&giver], &books.claims[&taker]);
    let share = |it: &Claim| share_for(books, poor, it.terms.user, books.usage(it.terms.user).for_jobs);
    let takes_all = poor.terms.slot.milli_cpus >= books.usage(rich.terms.user).for_jobs.milli_cpus;
    match () {
        () if rich.is_service() || poor.is_service() => !rich.is_service(),
        () if rich.terms.user == poor.terms.user => {
            rich.terms.priority <= poor.terms.priority || rich.unmet() == 0
        }
        // A preemptible task that took a user's last slots, or a poorer one's, would be evicted for their next task.
        () if poor.terms.is_preemptible && !rich.terms.is_preemptible && takes_all => false,
        () if rich.unmet() > 0 || poor.terms.is_preemptible => share(poor) == 0 || share(rich) > share(poor),
        () => true,
    }
}

/// A user's weighted share, for a claim that has nothing. Whoever has the only GPU must still get a cpu.
fn share_for(books: &Books, claim: &Claim, user: UserId, used: Resources) -> u64 {
    let named = if claim.terms.slot.named.is_empty() { Named::NONE } else { used.named };
    books.shares.weigh(user, Resources { named, ..used })
}

/// Whether tasks of `giver` are killed for a slot that is reserved for `taker`. Two preemptible claims must not
/// kill each other's tasks by turns, so one of those needs a share that is smaller even afterwards.
fn may_preempt(books: &Books, giver: ClaimId, loss: Resources, taker: ClaimId) -> bool {
    let (rich, poor) = (&books.claims[&giver].terms, &books.claims[&taker]);
    let has_nothing = || !poor.terms.is_preemptible && books.usage(poor.terms.user).held == Resources::NONE;
    let is_owed = || has_nothing() || books.shares.is_fair_to_move(giver, loss, taker, Resources::NONE);
    // A bulk claim asks for more whether or not it has work.
    rich.is_preemptible
        && !poor.terms.is_bulk
        && (poor.is_service() || (rich.user != poor.terms.user && is_owed()))
}

/// Whether a claim of the same user with a higher priority waits for what this one could take.
pub(super) fn is_outranked(books: &Books, id: ClaimId) -> bool {
    let claim @ Claim { terms, .. } = &books.claims[&id];
    let outranks = |other: &ClaimId| {
        let other = &books.claims[other];
        other.terms.priority > terms.priority && other.terms.user == terms.user && other.is_rival_of(terms)
    };
    if claim.is_service() {
        let mut ahead = books.starving_services().take(MOST_STARVING).map(|it| it.claim).filter(outranks);
        return ahead.any(|other| books.allowance(other) > 0 && books.fits_an_agent(other));
    }
    books.shares.waiting_of(terms.user).take(CANDIDATES).any(|other| outranks(&other))
}

/// Whether a starving claim may have an agent set aside. Otherwise a user could get any share by having many jobs.
fn deserves_aid(books: &Books, id: ClaimId) -> bool {
    let (claim, shares) = (&books.claims[&id], &books.shares);
    let (user, has) = (claim.terms.user, shares.used_by(claim.terms.user) - claim.terms.slot);
    let share = share_for(books, claim, user, has);
    let is_owed_first = |other| {
        let is_rival = |first| books.allowance(first) > 0 && books.claims[&first].is_rival_of(&claim.terms);
        share_for(books, claim, other, books.usage(other).for_jobs) < share
            && shares.waiting_of(other).next().is_some_and(is_rival)
    };
    let is_behind = || shares.waiting_users().take(CANDIDATES).any(is_owed_first);
    books.allowance(id) > 0 && !is_outranked(books, id) && (claim.is_service() || !is_behind())
}

/// Sets what can't be leased of an agent, and recalls what its leases have of that, newest first. It is for revocable
/// ones, whose agent then evicts the tasks.
pub(super) fn withhold(books: &mut Books, id: AgentId, occupied: Resources) {
    if !books.agents[&id].occupied.covers(occupied) {
        // What was recalled for it may no longer be enough.
        books.reserve(id, None);
    }
    books.set_occupied(id, occupied);
    let mut excess = books.agents[&id].granted() - books.agents[&id].attainable();
    for lease in books.agents[&id].leases.clone().into_keys().rev() {
        let slot = books.slot_of(&books.leases[&lease]);
        let slots = excess.slots_to_cover(slot).min(books.leases[&lease].slots);
        books.recall(lease, slots);
        excess -= slot * slots;
    }
}

/// Sets an agent aside for each claim that has nothing, longest waiting first. This is what lets a large task
/// through a stream of small ones, and makes jobs take turns when there are more of them than slots.
pub(super) fn for_the_starving(books: &mut Books, effort: &Effort) {
    let first = |claims: &BTreeSet<Place>, most| Vec::from_iter(claims.iter().take(most).map(|it| it.claim));
    // The agent that was chosen may turn out to run a long task, while another has come clear.
    for claim in first(&books.aided, CANDIDATES) {
        if !deserves_aid(books, claim) {
            books.claims[&claim]
                .reserved_agents
                .clone()
                .into_iter()
                .for_each(|agent| books.reserve(agent, None));
        }
        let Claim { reserved_agents, set_aside: chosen, .. } = &books.claims[&claim];
        let reserved = chosen.iter().chain(reserved_agents.iter().take(CANDIDATES));
        let least = reserved.map(|&agent| lack(books, claim, agent).0).min();
        if least.is_some_and(|least| least != Resources::default())
            && effort.allows(CANDIDATES * CANDIDATES)
            && let Some(agent) =
                likely_agent(books, claim).filter(|&it| Some(lack(books, claim, it).0) < least)
        {
            set_aside(books, claim, agent);
        }
    }
    // Those that fit nowhere must not hide the others, nor cost a search each.
    let (mut hopeless, mut aided) = (Vec::<(Resources, bool)>::new(), 0);
    let unaided = first(&books.unaided, MOST_STARVING).into_iter().enumerate();
    for (_, id) in unaided.take_while(|&(looks, _)| effort.allows(looks)) {
        let claim = &books.claims[&id];
        let (slot, is_service, is_choosy) = (claim.terms.slot, claim.is_service(), claim.is_choosy());
        if hopeless.iter().any(|&(lesser, was_service)| slot.covers(lesser) && (was_service || !is_service))
            || !deserves_aid(books, id)
        {
            continue;
        }
        let any = || books.attainable_for(id).find(|&agent| can_set_aside(books, id, agent));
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
        let ahead = &books.claims[&other.claim];
        // It may be that nobody gives way to a preemptible claim.
        let is_firmer =
            ahead.terms.is_preemptible && !claim.terms.is_preemptible && ahead.terms.user != claim.terms.user;
        !other.urgent
            || (claim.is_service() && !ahead.is_service())
            || is_firmer
            || may_pass(claim, ahead, agent)
    };
    agent.attainable().covers(claim.terms.slot) && claim.welcomes(id) && agent.reservation.is_none_or(yields)
}

/// Whether the claim that an agent is reserved for lacks a named resource there, which `claim` has no use for. A wait
/// for a GPU may be long, and the cpus are shared out meanwhile.
fn may_pass(claim: &Claim, ahead: &Claim, agent: &Agent) -> bool {
    claim.terms.slot.named.is_empty() && !(ahead.terms.slot - agent.free).named.is_empty()
}

/// What an agent lacks for a slot of the claim: once the streams of tasks on it have given way, and now. A claim
/// that wants more has such a stream, while the tasks of one that doesn't may be long, unless they are preemptible.
fn lack(books: &Books, claim: ClaimId, agent: AgentId) -> (Resources, Resources) {
    let (slot, agent) = (books.claims[&claim].terms.slot, &books.agents[&agent]);
    let has_stream = |giver: ClaimId| {
        let it = &books.claims[&giver];
        (it.unmet() > 0 || it.terms.is_preemptible) && gives_way(books, giver, claim)
    };
    let mut streaming = agent.leases.iter().filter(|(_, giver)| has_stream(**giver));
    let mut soon = agent.free;
    while !soon.covers(slot)
        && let Some(lease) = streaming.next().map(|(id, _)| &books.leases[id])
    {
        soon += books.slot_of(lease) * (lease.slots + lease.recalled);
    }
    (slot - soon, slot - agent.free)
}

/// The best of a few agents to set aside.
fn likely_agent(books: &Books, claim: ClaimId) -> Option<AgentId> {
    let holders =
        books.shares.richest().take(CANDIDATES).chain(books.shares.poorest_waiting().take(CANDIDATES));
    let holders =
        holders.chain(books.shares.holding_of(books.claims[&claim].terms.user).take(CANDIDATES / 2));
    let held = holders.flat_map(|holder| books.claims[&holder].leases.iter().take(CANDIDATES));
    let rate = |agent| can_set_aside(books, claim, agent).then(|| (lack(books, claim, agent), agent));
    // Once streams alone would make room, only more room could be better, and the roomiest are weighed anyway.
    let mut has_streams = false;
    let held = held.filter_map(|lease| rate(books.leases[lease].agent));
    let held =
        held.take_while(|((soon, _), _)| !std::mem::replace(&mut has_streams, *soon == Resources::NONE));
    let roomy = books.room.roomiest().take(CANDIDATES).filter_map(rate);
    held.chain(roomy).min_by_key(|&(lack, _)| lack).map(|(_, agent)| agent)
}

/// Moves slots from the richest claims to the poorest that wait, while the giver stays no poorer than the taker.
pub(super) fn for_fairness(books: &mut Books, effort: &Effort) {
    let mut fruitless = FxHashSet::default();
    while let Some(transfer) = next_transfer(books, &mut fruitless, effort) {
        let agent = books.leases[&transfer.lease].agent;
        let reserved =
            books.agents[&agent].reservation.filter(|it| it.claim == transfer.to).map_or(0, |it| it.slots);
        books.reserve(agent, Some(Reservation { claim: transfer.to, slots: reserved + 1, urgent: false }));
        let (giver, loss) = (
            books.leases[&transfer.lease].claim,
            books.slot_of(&books.leases[&transfer.lease]) * transfer.slots,
        );
        let recall = if transfer.slots > 0 && may_preempt(books, giver, loss, transfer.to) {
            Recall::Evict
        } else {
            Recall::Finish
        };
        books.claims.entry(giver).and_modify(|giver| giver.last_giver = transfer.lease);
        books.recall_so(transfer.lease, transfer.slots, recall);
        honour(books, agent);
    }
}

/// Recalling `slots` of `lease` makes room for one more slot of the claim `to`.
struct Transfer {
    lease: LeaseId,
    slots: u32,
    to: ClaimId,
}

/// `fruitless` has the givers and takers between which this pass has found none.
fn next_transfer(
    books: &Books,
    fruitless: &mut FxHashSet<(ClaimId, ClaimId)>,
    effort: &Effort,
) -> Option<Transfer> {
    let shares = &books.shares;
    let may_gain =
        |id: &ClaimId| books.claims[id].unpromised() > 0 && books.allowance(*id) > books.claims[id].reserved;
    // A few of each user, so that one with many jobs hides no other.
    let poorest =
        shares.waiting_users().take(CANDIDATES).flat_map(|user| shares.waiting_of(user).take(CANDIDATES / 2));
    let mut takers = poorest.filter(may_gain).take(CANDIDATES).peekable();
    takers.peek()?;
    // Each with its user's share after one slot has gone, which rules out most pairs at once.
    let mut richest = Vec::from_iter(shares.richest().take(CANDIDATES).map(|id| {
        let terms = &books.claims[&id].terms;
        (id, terms, shares.share_after(terms.user, |used| *used -= terms.slot))
    }));
    // Their slots come free at once.
    richest.sort_by_key(|(_, terms, _)| !terms.is_preemptible);
    let mut looks = 0..;
    for poor in takers {
        let (user, gain) = (books.claims[&poor].terms.user, books.claims[&poor].terms.slot);
        let share = shares.share_after(user, |used| *used += gain);
        let richer =
            richest.iter().filter(|(_, terms, left)| terms.user == user || *left >= share).map(|it| it.0);
        for rich in richer.chain(shares.holding_of(user).take(CANDIDATES / 2)).filter(|&rich| rich != poor) {
            let Claim { terms, leases, last_giver, .. } = &books.claims[&rich];
            let is_fair = |slots| shares.is_fair_to_move(rich, terms.slot * slots, poor, gain);
            if fruitless.contains(&(rich, poor)) || !is_fair(1) {
                continue;
            }
            for &lease in leases.range(last_giver..).chain(leases.range(..last_giver)) {
                looks.next().filter(|&looks| effort.allows(looks))?;
                if let Some(slots) = slots_to_make_room(books, lease, poor).filter(|&slots| is_fair(slots)) {
                    return Some(Transfer { lease, slots, to: poor });
                }
            }
            fruitless.insert((rich, poor));
        }
    }
    None
}

fn slots_to_make_room(books: &Books, id: LeaseId, poor: ClaimId) -> Option<u32> {
    let (lease, claim) = (&books.leases[&id], &books.claims[&poor]);
    let agent = &books.agents[&lease.agent];
    let reserved = match agent.reservation {
        None => 0,
        Some(reservation) if reservation.claim == poor && !reservation.urgent => reservation.slots,
        Some(other) if may_pass(claim, &books.claims[&other.claim], agent) => 0,
        Some(_) => return None,
    };
    let needed = claim.terms.slot * (reserved + 1);
    let missing = needed + agent.granted() - (agent.total - agent.occupied);
    let slots = missing.slots_to_cover(books.slot_of(lease));
    let enough = slots <= lease.slots && (books.slot_of(lease) * slots).covers(missing);
    (lease.settled && claim.welcomes(lease.agent) && enough && agent.attainable().covers(needed))
        .then_some(slots)
}
