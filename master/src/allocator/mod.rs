//! The allocator decides who may use what. It hands out leases, and hears nothing of single tasks.
//!
//! Free resources go to the poorest claim that fits. When a claim is owed resources that others hold, the
//! allocator *reserves* an agent for it and recalls slots there; see [`reclaim`]. Services come before all that.
//!
//! Revocable claims are served in the same way from a second set of books, whose agents have what is spare.

mod books;
mod bulk;
mod effort;
mod explain;
mod quotas;
mod reclaim;
mod rig;
mod room;
mod shares;
mod thread;

#[cfg(test)]
mod tests;

use std::sync::Arc;

use kaon_dispatch::AllocatorRequest;
use kaon_schema::message::{AgentInfo, Allot, Class, Freed, Holding, OpenClaim, Reason, Resize, Slack};
use kaon_schema::{AgentId, ClaimId, Constraint, LeaseId, MilliCpus, Resources};

use rustc_hash::FxHashMap;

use self::books::Books;
pub use self::bulk::{Bulk, LEAST_BULK};
use self::effort::Effort;
pub use self::rig::AllocatorBench;
pub use self::thread::AllocatorLoop;
pub(crate) use self::thread::AllocatorMail;
use crate::auth::{UserId, Users};
use crate::mailbox::contention::{Contention, WaitingClaims};

/// What a claim is for. It never changes, but to get its user's default memory.
#[derive(Clone, Debug)]
pub(crate) struct ClaimTerms {
    pub user: UserId,
    /// The master shard whose dispatcher fills the leases.
    pub holder: u32,
    pub slot: Resources,
    /// Whether a client of that shard fills them instead.
    pub direct: bool,
    pub class: Class,
    pub on: Vec<Constraint>,
    /// Among its user's claims.
    pub priority: i32,
    pub is_preemptible: bool,
    /// Whether its leases are of any amount; see [`bulk`].
    pub is_bulk: bool,
}

impl ClaimTerms {
    /// For plain tasks that may run anywhere.
    pub fn new(user: UserId, holder: u32, slot: Resources) -> Self {
        let (direct, on, priority, is_preemptible, is_bulk) = Default::default();
        Self { user, holder, slot, direct, class: Class::Batch, on, priority, is_preemptible, is_bulk }
    }

    /// For a job's tasks, which a shard dispatches.
    pub fn of_job(user: UserId, holder: u32, claim: OpenClaim) -> Self {
        let OpenClaim { slot, revocable, on, priority, preemptible: is_preemptible } = claim;
        let class = if revocable { Class::Revocable } else { Class::Batch };
        Self { class, on, priority, is_preemptible, ..Self::new(user, holder, slot) }
    }

    pub fn bulk(user: UserId, holder: u32, class: Class) -> Self {
        Self { class, is_bulk: true, ..Self::new(user, holder, Resources::new(MilliCpus::whole(1), 0)) }
    }

    /// The least that it is granted.
    fn least(&self) -> Resources {
        if self.is_bulk { LEAST_BULK } else { self.slot }
    }

    /// Whether others' slots are recalled for it. What they free may be none of what a revocable bulk lease can have.
    fn may_reclaim(&self) -> bool {
        !self.is_bulk || self.class != Class::Revocable
    }
}

/// How many agents a service is spread among at each step.
const SPREAD: usize = 64;

pub(crate) struct Allocator {
    books: Books,
    spare: Books,
    slack: FxHashMap<AgentId, Slack>,
    effort: Effort,
}

impl Allocator {
    pub fn new(epoch: u32) -> Self {
        let first = LeaseId::first_of(epoch);
        Self {
            books: Books::new(epoch, first),
            spare: Books::new(epoch, LeaseId(first.0 + 1)),
            slack: FxHashMap::default(),
            effort: Effort::default(),
        }
    }

    pub fn on_users(&mut self, users: &Arc<Users>) {
        self.both().for_each(|books| books.set_users(users.clone()));
    }

    /// Why a claim doesn't get the slots that it wants.
    pub fn explain(&mut self, claim: ClaimId) -> Option<Reason> {
        explain::claim(self.books_of(claim), claim)
    }

    pub fn on_agent_joined(&mut self, agent: AgentId, incarnation: u64, info: &AgentInfo) {
        self.both().for_each(|books| books.add_agent(agent, incarnation, info.clone()));
    }

    pub fn on_vacant(&mut self, agent: AgentId, resources: Resources) {
        if let Some(occupied) = self.books.agents.get(&agent).map(|it| it.occupied) {
            self.books.set_occupied(agent, occupied - resources);
        }
    }

    pub fn on_holding(&mut self, agent: AgentId, holding: Holding) {
        let books = if holding.class == Class::Revocable { &mut self.spare } else { &mut self.books };
        books.set_former(agent, holding);
    }

    /// The users who may run no tasks, and whose jobs have leases of earlier stays on an agent.
    pub fn revoked_holders(&self, agent: AgentId) -> impl Iterator<Item = &str> {
        let both = [&self.books, &self.spare].into_iter().filter_map(move |books| books.agents.get(&agent));
        let holders =
            both.flat_map(|agent| agent.former.keys()).filter(|(_, class)| *class != Class::Service);
        holders.map(|(name, _)| &**name).filter(|name| self.books.users.runner(UserId::of(name)).is_none())
    }

    /// While agents may yet tell of leases from before the master's start, users with a quota get no more.
    pub fn set_recovering(&mut self, is_recovering: bool) {
        self.both().for_each(|books| books.is_recovering = is_recovering);
    }

    pub fn on_slack(&mut self, agent: AgentId, slack: Slack) {
        if self.books.agents.contains_key(&agent) {
            self.slack.insert(agent, slack);
            self.books.changed.insert(agent);
        }
    }

    /// The agent must have joined.
    pub fn on_draining(&mut self, agent: AgentId, is_draining: bool) {
        self.both().for_each(|books| books.set_draining(agent, is_draining));
    }

    pub fn on_agent_lost(&mut self, agent: AgentId) {
        self.both().for_each(|books| books.remove_agent(agent));
        self.slack.remove(&agent);
    }

    pub fn on_freed(&mut self, agent: AgentId, freed: &Freed) {
        self.both().for_each(|books| books.free(agent, freed.lease, freed.slots));
    }

    pub fn on_claim_opened(&mut self, claim: ClaimId, terms: ClaimTerms) {
        let books = if terms.class == Class::Revocable { &mut self.spare } else { &mut self.books };
        books.open_claim(claim, terms);
    }

    pub fn on_claim_closed(&mut self, claim: ClaimId) {
        self.books_of(claim).close_claim(claim);
    }

    pub fn on_claim_emptied(&mut self, claim: ClaimId) {
        self.books_of(claim).empty_claim(claim);
    }

    /// The claim of a lease, if that is on this agent.
    pub fn claim_of(&self, lease: LeaseId, agent: AgentId) -> Option<ClaimId> {
        let lease = self.books.leases.get(&lease).or(self.spare.leases.get(&lease));
        lease.filter(|lease| lease.agent == agent).map(|lease| lease.claim)
    }

    pub fn on_request(&mut self, claim: ClaimId, request: AllocatorRequest) {
        let books = self.books_of(claim);
        let slots_of = |lease| books.leases.get(&lease).filter(|it| it.claim == claim).map(|it| it.slots);
        match request {
            AllocatorRequest::Demand { slots, avoid } => books.set_demand(claim, slots, avoid),
            AllocatorRequest::Filled(lease) if slots_of(lease).is_some() => books.settle(lease),
            AllocatorRequest::Release { lease, keep } => {
                if let Some(slots) = slots_of(lease) {
                    books.recall(lease, slots.saturating_sub(keep));
                }
            }
            AllocatorRequest::Filled(_) => {}
        }
    }

    pub fn on_bulk(&mut self, claim: ClaimId, agent: AgentId, request: Bulk) {
        bulk::on_request(self.books_of(claim), claim, agent, request);
    }

    /// The orders about bulk leases. They go ahead of the others, which may be for what these have freed.
    pub fn take_allots(&mut self) -> Vec<(AgentId, Allot)> {
        self.both().flat_map(|books| books.allots.drain(..)).collect()
    }

    /// Acts on all that it has heard. Returns the orders for agents, at most one per lease.
    pub fn allocate(&mut self, has_news: bool) -> Vec<(AgentId, Resize)> {
        self.effort.begin_pass(has_news);
        let mut orders = allocate(&mut self.books, &self.effort);
        // With no revocable claim, the changes gather: at most one for each agent.
        if !self.spare.claims.is_empty() {
            std::mem::take(&mut self.books.changed).into_iter().for_each(|agent| self.measure_spare(agent));
            orders.extend(allocate(&mut self.spare, &self.effort));
        }
        orders
    }

    /// Whether another pass could find more to do, even with no news.
    pub fn is_cut_short(&self) -> bool {
        self.effort.is_cut_short()
    }

    /// What an agent's leases have, but the revocable ones, and how many it has of any class.
    pub fn leased(&self, agent: AgentId) -> (Resources, u32) {
        let Some((firm, spare)) = self.books.agents.get(&agent).zip(self.spare.agents.get(&agent)) else {
            return Default::default();
        };
        (firm.in_use(), [firm, spare].map(|it| (it.leases.len() + it.bulk.len()) as u32).iter().sum())
    }

    /// How many leases are not revocable, and how many are.
    pub fn leases(&self) -> [usize; 2] {
        [self.books.leases.len(), self.spare.leases.len()]
    }

    pub fn waiting(&self) -> Contention {
        fn in_slots(books: &Books) -> impl Iterator<Item = ClaimId> {
            books.shares.poorest_waiting().filter(|id| !books.bulk_claims.contains(id))
        }
        let wanting = |books| {
            let mut waiting = in_slots(books).filter(|&id| books.allowance(id) > 0);
            match (waiting.next(), waiting.next()) {
                (None, _) => WaitingClaims::None,
                (Some(claim), None) => WaitingClaims::One(claim),
                _ => WaitingClaims::Many,
            }
        };
        let beside_bulk = |books: &Books| {
            let mut all = in_slots(books).chain(books.starving_services().map(|it| it.claim));
            !books.bulk_claims.is_empty() && all.any(|id| books.fits_quota(id) && books.fits_an_agent(id))
        };
        let both = [&self.books, &self.spare];
        Contention { jobs: both.map(wanting), beside_bulk: both.map(beside_bulk) }
    }

    /// What nobody leases is spare, and so is what services don't use, and what is only on offer to a framework.
    fn measure_spare(&mut self, id: AgentId) {
        let (agent, Slack { unused, withheld, used_in_bulk }) =
            (&self.books.agents[&id], self.slack.get(&id).cloned().unwrap_or_default());
        let within_total = |resources: Resources| agent.total - (agent.total - resources);
        let in_use = agent.total - (agent.free + (agent.in_bulk() - used_in_bulk)) - within_total(unused);
        let occupied = within_total(in_use + within_total(withheld));
        self.spare.change_agent(id, |agent| agent.unused = unused);
        reclaim::withhold(&mut self.spare, id, occupied);
    }

    fn both(&mut self) -> impl Iterator<Item = &mut Books> {
        [&mut self.books, &mut self.spare].into_iter()
    }

    fn books_of(&mut self, claim: ClaimId) -> &mut Books {
        if self.spare.claims.contains_key(&claim) { &mut self.spare } else { &mut self.books }
    }
}

fn allocate(books: &mut Books, effort: &Effort) -> Vec<(AgentId, Resize)> {
    books.shares.set_total(books.total);
    for claim in books.without_mem.clone() {
        books.try_default_mem(claim);
    }
    bulk::review_refusals(books);
    let changed = std::mem::take(&mut books.reserved_and_changed);
    changed.into_iter().for_each(|agent| reclaim::honour(books, agent));
    grant_what_is_free(books);
    reclaim::for_the_starving(books, effort);
    // An agent that is no longer set aside may have room.
    grant_what_is_free(books);
    reclaim::for_fairness(books, effort);
    quotas::enforce(books);
    books.take_orders()
}

/// Progressive filling: the poorest claim that fits anywhere gets a slot, again and again.
fn grant_what_is_free(books: &mut Books) {
    grant_to_services(books);
    loop {
        let mut placeable = books.poorest_with_room().filter_map(|id| {
            let (claim, (agent, free)) = (&books.claims[&id], books.with_room_for(id).next()?);
            let slots = free.slots_of(claim.terms.least()).min(claim.unmet()).min(books.allowance(id));
            (slots > 0).then_some((id, agent, slots))
        });
        let Some((claim, agent, most)) = placeable.next() else { return };
        let alone = most > 1 && placeable.next().is_none();
        drop(placeable);
        books.grant(claim, agent, if alone { most } else { 1 });
    }
}

/// The longest waiting first. One that a service of its own user outranks lets all others pass.
fn grant_to_services(books: &mut Books) {
    let mut starving = Vec::from_iter(books.starving_services());
    starving.sort_unstable();
    let mut left = Vec::from_iter(starving.into_iter().map(|place| place.claim));
    left.retain(|&id| grant_unless_outranked(books, id));
    left.sort_by_key(|id| std::cmp::Reverse(books.claims[id].terms.priority));
    left.into_iter().for_each(|id| _ = grant_unless_outranked(books, id));
}

/// Each slot goes to the agent where its service has the fewest. Returns whether it had to leave room to another.
fn grant_unless_outranked(books: &mut Books, id: ClaimId) -> bool {
    if books.allowance(id) == 0 || books.with_room_for(id).next().is_none() {
        return false;
    }
    if reclaim::is_outranked(books, id) {
        return true;
    }
    let mut slots = FxHashMap::<AgentId, u32>::default();
    for lease in books.claims[&id].leases.iter().map(|lease| &books.leases[lease]) {
        *slots.entry(lease.agent).or_default() += lease.slots;
    }
    while books.claims[&id].unmet().min(books.allowance(id)) > 0
        && let Some(agent) = books
            .with_room_for(id)
            .take(SPREAD)
            .map(|it| it.0)
            .min_by_key(|it| slots.get(it).copied().unwrap_or(0))
    {
        *slots.entry(agent).or_default() += 1;
        books.grant(id, agent, 1);
    }
    false
}

// TEMPORARY
#[deprecated(note = "use AllocatorMail")]
#[allow(dead_code, missing_docs)]
pub(crate) type Mail = AllocatorMail;
#[deprecated(note = "use ClaimTerms")]
#[allow(dead_code, missing_docs)]
pub(crate) type Terms = ClaimTerms;
#[deprecated(note = "use Contention")]
#[allow(dead_code, missing_docs)]
pub(crate) type Waiting = Contention;

// TEMPORARY
#[deprecated(note = "use AllocatorBench")]
#[allow(dead_code, missing_docs)]
pub type Rig = AllocatorBench;
