//! The allocator decides who may use what. It hands out leases, and hears nothing of single tasks.
//!
//! Free resources go to the poorest claim that fits. When a claim is owed resources that others hold, the
//! allocator *reserves* an agent for it and recalls slots there; see [`reclaim`].

mod books;
mod reclaim;
mod shares;
mod thread;

#[cfg(test)]
mod tests;

use kaon_dispatch::Request;
use kaon_schema::message::{Freed, Resize};
use kaon_schema::{AgentId, ClaimId, LeaseId, Resources};

use self::books::Books;
pub use self::thread::AllocatorLoop;
pub(crate) use self::thread::Mail;

/// Whose fair share a claim counts toward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct UserId(pub u32);

/// What a claim is for. It never changes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub user: UserId,
    /// The master shard whose dispatcher fills the leases.
    pub holder: u32,
    pub slot: Resources,
    /// Whether a client of that shard fills them instead.
    pub direct: bool,
}

/// Which claims want more than they have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Waiting {
    #[default]
    None,
    One(ClaimId),
    Many,
}

impl Waiting {
    pub fn includes_other_than(self, claim: ClaimId) -> bool {
        self != Self::None && self != Self::One(claim)
    }
}

pub(crate) struct Allocator {
    books: Books,
}

impl Allocator {
    pub fn new(epoch: u32) -> Self {
        Self { books: Books::new(epoch) }
    }

    pub fn on_agent_joined(&mut self, agent: AgentId, incarnation: u64, resources: Resources) {
        self.books.add_agent(agent, incarnation, resources);
    }

    pub fn on_vacant(&mut self, agent: AgentId, resources: Resources) {
        self.books.vacate(agent, resources);
    }

    pub fn on_agent_lost(&mut self, agent: AgentId) {
        self.books.remove_agent(agent);
    }

    pub fn on_freed(&mut self, agent: AgentId, freed: &Freed) {
        self.books.free(agent, freed.lease, freed.slots);
    }

    pub fn on_claim_opened(&mut self, claim: ClaimId, terms: Terms) {
        self.books.open_claim(claim, terms);
    }

    pub fn on_claim_closed(&mut self, claim: ClaimId) {
        self.books.close_claim(claim);
    }

    pub fn on_claim_emptied(&mut self, claim: ClaimId) {
        self.books.empty_claim(claim);
    }

    /// The claim of a lease, if that is on this agent.
    pub fn claim_of(&self, lease: LeaseId, agent: AgentId) -> Option<ClaimId> {
        self.books.leases.get(&lease).filter(|lease| lease.agent == agent).map(|lease| lease.claim)
    }

    pub fn on_request(&mut self, claim: ClaimId, request: Request) {
        let slots_of =
            |lease| self.books.leases.get(&lease).filter(|it| it.claim == claim).map(|it| it.slots);
        match request {
            Request::Demand { slots, avoid } => self.books.set_demand(claim, slots, avoid),
            Request::Filled(lease) if slots_of(lease).is_some() => self.books.settle(lease),
            Request::Release { lease, keep } => {
                if let Some(slots) = slots_of(lease) {
                    self.books.recall(lease, slots.saturating_sub(keep));
                }
            }
            Request::Filled(_) => {}
        }
    }

    /// Acts on all that it has heard. Returns the orders for agents, at most one per lease.
    pub fn allocate(&mut self) -> Vec<(AgentId, Resize)> {
        let changed = std::mem::take(&mut self.books.reserved_and_changed);
        changed.into_iter().for_each(|agent| reclaim::honour(&mut self.books, agent));
        self.grant_what_is_free();
        reclaim::for_the_starving(&mut self.books);
        // An agent that is no longer set aside may have room.
        self.grant_what_is_free();
        reclaim::for_fairness(&mut self.books);
        self.books.take_orders()
    }

    pub fn waiting(&self) -> Waiting {
        let mut waiting = self.books.shares.poorest_waiting();
        match (waiting.next(), waiting.next()) {
            (None, _) => Waiting::None,
            (Some(claim), None) => Waiting::One(claim),
            _ => Waiting::Many,
        }
    }

    /// Progressive filling: the poorest claim that fits anywhere gets a slot, again and again.
    fn grant_what_is_free(&mut self) {
        let books = &mut self.books;
        while books.roomiest().next().is_some() {
            let mut placeable = books.shares.poorest_waiting().filter_map(|id| {
                let claim = &books.claims[&id];
                let roomy =
                    books.roomiest().take_while(|(_, free)| free.milli_cpus >= claim.terms.slot.milli_cpus);
                let mut fitting =
                    roomy.filter(|(agent, free)| free.covers(claim.terms.slot) && claim.welcomes(*agent));
                fitting
                    .next()
                    .map(|(agent, free)| (id, agent, free.slots_of(claim.terms.slot).min(claim.unmet())))
            });
            let Some((claim, agent, most)) = placeable.next() else { return };
            let alone = placeable.next().is_none();
            drop(placeable);
            books.grant(claim, agent, if alone { most } else { 1 });
        }
    }
}
