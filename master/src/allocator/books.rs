//! The allocator's accounts of agents, claims and leases. Every change goes through here, which keeps the sums
//! and the indexes true. Policy lives elsewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kaon_schema::message::{AgentInfo, Allot, Class, Holding, Recall, Resize};
use kaon_schema::{AgentId, ClaimId, LeaseId, MilliCpus, Quota, Resources};
use rustc_hash::{FxHashMap, FxHashSet};

use super::ClaimTerms;
use super::bulk::{self, Holdings};
use super::reclaim::CANDIDATES;
use super::room::{Listing, NeedId, Room};
use super::shares::{Shares, Standing};
use crate::auth::{User, UserId, Users};

pub(super) struct Agent {
    pub incarnation: u64,
    pub info: AgentInfo,
    pub total: Resources,
    pub free: Resources,
    /// What these books can't lease: what its earlier stays still have, or in the spare books what is not spare.
    pub occupied: Resources,
    /// How much of that each user has, in each class.
    pub former: BTreeMap<(String, Class), Resources>,
    /// What their leases hold, and how much of that is services', and how much was recalled.
    pub held: Resources,
    for_services: Resources,
    recalled: Resources,
    pub leases: BTreeMap<LeaseId, ClaimId>,
    listing: Option<Listing>,
    pub reservation: Option<Reservation>,
    /// What that is for.
    promised: Resources,
    /// What each bulk claim has there, and what it has refused.
    pub bulk: BTreeMap<ClaimId, Resources>,
    pub refusals: BTreeMap<ClaimId, Resources>,
    /// In the spare books: what its services reserve and don't use.
    pub unused: Resources,
    /// Nothing more is granted there.
    is_draining: bool,
}

impl Agent {
    /// The most that recalls can bring free.
    pub fn attainable(&self) -> Resources {
        self.leasable() - self.for_services
    }

    /// What its leases have, without what was recalled.
    pub fn granted(&self) -> Resources {
        self.held - self.recalled
    }

    pub fn in_use(&self) -> Resources {
        self.occupied + self.held
    }

    /// What any claim may have. One that waits for a GPU, say, keeps few cpus from the others.
    pub fn on_offer(&self) -> Resources {
        self.free - self.promised
    }

    pub fn in_bulk(&self) -> Resources {
        self.bulk.values().fold(Resources::NONE, |sum, &held| sum + held)
    }

    fn leasable(&self) -> Resources {
        if self.is_draining { Resources::default() } else { self.total - self.occupied }
    }
}

/// A starving claim's place in their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub is_batch: bool,
    turn: u64,
    pub claim: ClaimId,
}

/// What comes free on the agent goes to this claim first, until it has had this many slots.
#[derive(Clone, Copy)]
pub(super) struct Reservation {
    pub claim: ClaimId,
    pub slots: u32,
    /// Whether it is for a claim that has nothing, and so takes from everyone on the agent.
    pub urgent: bool,
}

pub(super) struct Claim {
    pub terms: ClaimTerms,
    need: NeedId,
    wanted: u32,
    avoid: FxHashSet<AgentId>,
    /// The agents that meet its conditions, if it has any.
    eligible: BTreeSet<AgentId>,
    /// The sum of its leases' `slots`.
    granted: u32,
    /// The sum of its leases' `slots` and `recalled`.
    pub held: u32,
    pub reserved: u32,
    pub leases: BTreeSet<LeaseId>,
    /// The last that gave to a poorer claim. Those before it are likely to have nothing left to give.
    pub last_giver: LeaseId,
    pub reserved_agents: BTreeSet<AgentId>,
    /// The one of those whose reservation is urgent.
    pub set_aside: Option<AgentId>,
    pub bulk: Holdings,
    /// When it was last granted anything.
    pub turn: u64,
    closed: bool,
}

impl Claim {
    pub fn unmet(&self) -> u32 {
        if self.bulk.is_sated { 0 } else { self.wanted.saturating_sub(self.held) }
    }

    pub fn unpromised(&self) -> u32 {
        if self.terms.may_reclaim() { self.unmet().saturating_sub(self.reserved) } else { 0 }
    }

    pub fn is_service(&self) -> bool {
        self.terms.class == Class::Service
    }

    /// A service starves for as long as it lacks anything.
    pub fn is_starving(&self) -> bool {
        let has_nothing = self.held == 0 && self.bulk.sum.milli_cpus == MilliCpus(0);
        self.unmet() > 0 && self.terms.may_reclaim() && (has_nothing || self.is_service())
    }

    fn place(&self, claim: ClaimId) -> Place {
        Place { is_batch: !self.is_service(), turn: self.turn, claim }
    }

    pub fn is_choosy(&self) -> bool {
        !self.avoid.is_empty() || !self.terms.on.is_empty() || !self.bulk.refused.is_empty()
    }

    /// Whether what it waits for could be the very resources that a claim on these terms takes.
    pub fn is_rival_of(&self, other: &ClaimTerms) -> bool {
        let is_shared = |(kind, _)| other.slot.named.get(kind) > 0;
        (self.terms.on.is_empty() || self.terms.on == other.on) && self.terms.slot.named.iter().all(is_shared)
    }

    pub fn welcomes(&self, agent: AgentId) -> bool {
        !self.avoid.contains(&agent)
            && !self.bulk.refused.contains(&agent)
            && (self.terms.on.is_empty() || self.eligible.contains(&agent))
    }
}

pub(super) struct Lease {
    pub claim: ClaimId,
    pub agent: AgentId,
    pub slots: u32,
    /// Slots that were recalled, and that the agent hasn't freed yet.
    pub recalled: u32,
    /// Whether its holder has had the chance to fill it. Recalling it sooner could pass a slot back and forth
    /// with no task ever running in it.
    pub settled: bool,
    /// What its next order says of the tasks in those slots.
    recall: Recall,
}

/// What one user's leases have, with services' and those of earlier stays.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Usage {
    pub granted: Resources,
    /// With what was recalled, and is not free yet.
    pub held: Resources,
    /// The same, without services'.
    pub for_jobs: Resources,
}

pub(super) struct Books {
    pub epoch: u32,
    pub agents: FxHashMap<AgentId, Box<Agent>>,
    /// Clusters have few sizes.
    by_size: BTreeMap<Resources, BTreeSet<AgentId>>,
    /// The sum of their sizes. Shares follow it at the next pass, since all change with it.
    pub total: Resources,
    pub claims: FxHashMap<ClaimId, Claim>,
    pub leases: FxHashMap<LeaseId, Lease>,
    pub shares: Shares,
    pub users: Arc<Users>,
    usage: FxHashMap<UserId, Usage>,
    /// Users with a quota whose claims have changed.
    pub limited_and_changed: BTreeSet<UserId>,
    /// Whether agents may yet tell of leases from before the master's start. Until then, no quota is known to have room.
    pub is_recovering: bool,
    /// Claims whose slots have no memory, although their users have a quota of it.
    pub without_mem: BTreeSet<ClaimId>,
    /// Claims that have conditions.
    conditional: BTreeSet<ClaimId>,
    pub room: Room,
    /// Starving claims that have no agent set aside yet.
    pub unaided: BTreeSet<Place>,
    /// Those that have.
    pub aided: BTreeSet<Place>,
    /// Agents whose free resources may have changed.
    pub changed: FxHashSet<AgentId>,
    pub reserved_and_changed: BTreeSet<AgentId>,
    pub bulk_claims: BTreeSet<ClaimId>,
    pub refused_and_changed: BTreeSet<AgentId>,
    /// What has changed of bulk leases in this pass, in order.
    pub allots: Vec<(AgentId, Allot)>,
    /// Leases that changed size in this pass, and the sizes that their agents know.
    resized: BTreeMap<LeaseId, u32>,
    next_lease: LeaseId,
    next_turn: u64,
}

impl Books {
    /// Its leases get every other id from this one.
    pub fn new(epoch: u32, first_lease: LeaseId) -> Self {
        Self {
            epoch,
            agents: FxHashMap::default(),
            by_size: BTreeMap::new(),
            total: Resources::NONE,
            claims: FxHashMap::default(),
            leases: FxHashMap::default(),
            shares: Shares::default(),
            users: Arc::default(),
            usage: FxHashMap::default(),
            limited_and_changed: BTreeSet::new(),
            is_recovering: false,
            without_mem: BTreeSet::new(),
            conditional: BTreeSet::new(),
            room: Room::default(),
            unaided: BTreeSet::new(),
            aided: BTreeSet::new(),
            changed: FxHashSet::default(),
            reserved_and_changed: BTreeSet::new(),
            bulk_claims: BTreeSet::new(),
            refused_and_changed: BTreeSet::new(),
            allots: Vec::new(),
            resized: BTreeMap::new(),
            next_lease: first_lease,
            next_turn: 0,
        }
    }

    /// The waiting claims of jobs, poorest first, from the first user for whom any agent has room.
    pub fn poorest_with_room(&self) -> impl Iterator<Item = ClaimId> {
        self.shares.poorest_waiting_from(|need| self.meeting(need).next().is_some())
    }

    /// The agents that have room for a slot of the claim, and what it could get there. Those with most cpus come first,
    /// and once more among the rest.
    pub fn with_room_for(&self, id: ClaimId) -> impl Iterator<Item = (AgentId, Resources)> {
        let claim = &self.claims[&id];
        let mut meeting = self.meeting(claim.need).peekable();
        let roomiest = self.room.roomiest().take(if meeting.peek().is_some() { CANDIDATES } else { 0 });
        let offer = move |agent| match claim.terms.is_bulk {
            true => (agent, bulk::on_offer(self, id, agent)),
            false => (agent, self.agents[&agent].on_offer()),
        };
        let welcome = roomiest.chain(meeting).filter(|&agent| claim.welcomes(agent));
        welcome.map(offer).filter(|(_, free)| free.covers(claim.terms.least()))
    }

    fn meeting(&self, need: NeedId) -> impl Iterator<Item = AgentId> {
        self.room.meeting(need, |id| {
            let agent = &self.agents[&id];
            (&agent.info, agent.on_offer())
        })
    }

    /// The agents on which recalls could make room for one of its slots.
    pub fn attainable_for(&self, id: ClaimId) -> impl Iterator<Item = AgentId> {
        let claim = &self.claims[&id];
        let is_open = claim.terms.on.is_empty();
        let sizes = self
            .by_size
            .iter()
            .take_while(move |_| is_open)
            .filter(|(size, _)| size.covers(claim.terms.slot));
        let likely = sizes.flat_map(|(_, agents)| agents).chain(&claim.eligible).copied();
        likely.filter(|agent| {
            claim.welcomes(*agent) && self.agents[agent].attainable().covers(claim.terms.slot)
        })
    }

    pub fn slot_of(&self, lease: &Lease) -> Resources {
        self.claims[&lease.claim].terms.slot
    }

    pub fn usage(&self, user: UserId) -> Usage {
        self.usage.get(&user).copied().unwrap_or_default()
    }

    /// Each user whose leases have anything, and what, in no order.
    pub fn holders(&self) -> impl Iterator<Item = (UserId, Resources)> {
        self.usage.iter().map(|(&user, usage)| (user, usage.held))
    }

    /// Absent for a user who has none.
    pub fn quota(&self, user: UserId) -> Option<&Quota> {
        self.users.get(user).map(|it| &it.quota).filter(|quota| !quota.is_unlimited())
    }

    /// How many more slots a claim's user may have for it. A slot of their first claim in line is kept for that, while it
    /// starves or lacks the room. Otherwise tasks that are smaller, or easier to place, would always take it.
    pub fn allowance(&self, id: ClaimId) -> u32 {
        let claim = &self.claims[&id];
        let Some(User { quota, .. }) = self.users.runner(claim.terms.user) else { return 0 };
        if quota.is_unlimited() {
            return u32::MAX;
        }
        // A service that runs keeps its terms until its next version.
        if self.is_recovering || (self.without_mem.contains(&id) && !(claim.is_service() && claim.held > 0)) {
            return 0;
        }
        let held = self.usage(claim.terms.user).held;
        // A reservation moves its claim back in line, and must not undo itself by that.
        let must_yield = !claim.is_service() && claim.reserved == 0;
        let first = self.first_in_line(claim.terms.user).filter(|&first| first != id && must_yield);
        let is_kept = |it: &&Claim| it.is_starving() || quota.slots_left(held, it.terms.slot) == 0;
        let kept = first.map(|it| &self.claims[&it]).filter(is_kept).map(|it| it.terms.slot);
        quota.slots_left(held + kept.unwrap_or_default(), claim.terms.slot)
    }

    /// Of a user's waiting claims that their quota and some agent could let run: a service's, else one that has an agent
    /// set aside, else the poorest.
    pub fn first_in_line(&self, user: UserId) -> Option<ClaimId> {
        let ahead = self.starving_services().chain(self.aided.iter().copied()).map(|it| it.claim);
        let mut line =
            ahead.filter(|id| self.claims[id].terms.user == user).chain(self.shares.waiting_of(user));
        line.find(|&id| self.fits_quota(id) && self.fits_an_agent(id))
    }

    /// Whether its user's quota has room for one of its slots, with nothing else in it.
    pub fn fits_quota(&self, id: ClaimId) -> bool {
        let ClaimTerms { user, slot, .. } = self.claims[&id].terms;
        self.quota(user).is_none_or(|quota| quota.slots_left(Resources::NONE, slot) > 0)
            && !self.without_mem.contains(&id)
    }

    /// Whether recalls could make room for one of its slots.
    pub fn fits_an_agent(&self, id: ClaimId) -> bool {
        self.attainable_for(id).next().is_some()
    }

    /// In no order.
    pub fn starving_services(&self) -> impl Iterator<Item = Place> {
        [&self.unaided, &self.aided]
            .into_iter()
            .flat_map(|it| it.iter().take_while(|it| !it.is_batch))
            .copied()
    }

    /// A user who may run nothing any more loses all at once. One whose account has changed gives up the leases that have the old one.
    pub fn set_users(&mut self, users: Arc<Users>) {
        let old = std::mem::replace(&mut self.users, users.clone());
        self.shares.set_weights(users.clone());
        self.limited_and_changed.extend(self.usage.keys());
        for id in Vec::from_iter(self.claims.iter().filter(|(_, it)| !it.is_service()).map(|(&id, _)| id)) {
            let user = self.claims[&id].terms.user;
            let recall = match (old.runner(user), users.runner(user)) {
                (Some(_), None) => Recall::Revoke,
                (Some(old), Some(new)) if old.account() != new.account() => Recall::Finish,
                _ => continue,
            };
            bulk::renew(self, id);
            self.claims[&id]
                .leases
                .clone()
                .into_iter()
                .for_each(|lease| self.recall_so(lease, u32::MAX, recall));
            if recall == Recall::Revoke {
                self.set_demand(id, 0, Vec::new());
            }
        }
        self.without_mem = self.claims.keys().copied().filter(|&id| self.escapes_quota(id)).collect();
        let jobs = self.without_mem.iter().map(|id| &self.claims[id]).filter(|claim| !claim.is_service());
        for lease in Vec::from_iter(jobs.flat_map(|claim| &claim.leases).copied()) {
            self.recall(lease, u32::MAX);
        }
    }

    fn escapes_quota(&self, id: ClaimId) -> bool {
        let terms = &self.claims[&id].terms;
        !terms.is_bulk && self.users.get(terms.user).is_some_and(|user| user.escapes_quota(terms.slot))
    }

    /// Gives a claim that is `without_mem` its user's default, once it holds no slot of the old size.
    pub fn try_default_mem(&mut self, id: ClaimId) {
        let Claim { terms, held, reserved_agents, need: old_need, .. } = &self.claims[&id];
        let slot = self.users.get(terms.user).map_or(terms.slot, |user| user.with_default_mem(terms.slot));
        if *held > 0 || slot == terms.slot {
            return;
        }
        let (need, old_need) = (self.room.add_claim(slot, &terms.on), *old_need);
        for agent in reserved_agents.clone() {
            self.reserve(agent, None);
        }
        self.change_claim(id, |claim| (claim.terms.slot, claim.need) = (slot, need));
        self.room.remove_claim(old_need);
        self.without_mem.remove(&id);
    }

    /// Takes an agent's word on what one user still has there of its earlier stays.
    pub fn set_former(&mut self, id: AgentId, Holding { user: name, class, resources: new }: Holding) {
        let Some(agent) = self.agents.get_mut(&id) else { return };
        let (user, key, new) = (UserId::of(&name), (name, class), agent.total - (agent.total - new));
        let old = agent.former.remove(&key).unwrap_or_default();
        agent.former.extend((new != Resources::NONE).then_some((key, new)));
        let usage = self.usage.entry(user).or_default();
        (usage.granted, usage.held) = (usage.granted - old + new, usage.held - old + new);
        if class != Class::Service {
            usage.for_jobs = usage.for_jobs - old + new;
            self.shares.change_former(user, old, new);
        }
        if *usage == Usage::default() {
            self.usage.remove(&user);
        }
        self.limited_and_changed.insert(user);
    }

    pub fn add_agent(&mut self, id: AgentId, incarnation: u64, info: AgentInfo) {
        for claim in &self.conditional {
            self.claims
                .entry(*claim)
                .and_modify(|it| it.eligible.extend(info.meets(&it.terms.on).then_some(id)));
        }
        let total = info.resources;
        let (free, held, for_services, recalled, leases, listing, reservation) = Default::default();
        let agent = Agent {
            incarnation,
            info,
            total,
            free,
            occupied: total,
            former: BTreeMap::new(),
            held,
            for_services,
            recalled,
            leases,
            listing,
            reservation,
            promised: Resources::NONE,
            bulk: BTreeMap::new(),
            refusals: BTreeMap::new(),
            unused: Resources::NONE,
            is_draining: false,
        };
        self.agents.insert(id, Box::new(agent));
        self.by_size.entry(total).or_default().insert(id);
        self.total += total;
        self.bulk_claims.clone().into_iter().for_each(|claim| self.change_claim(claim, |_| {}));
    }

    /// An agent begins wholly occupied.
    pub fn set_occupied(&mut self, id: AgentId, occupied: Resources) {
        self.change_agent(id, |agent| agent.occupied = occupied);
    }

    /// Recalls all but the slots of services, which move by themselves.
    pub fn set_draining(&mut self, id: AgentId, is_draining: bool) {
        self.change_agent(id, |agent| agent.is_draining = is_draining);
        self.reserve(id, None);
        for (lease, claim) in self.agents[&id].leases.clone() {
            if is_draining && !self.claims[&claim].is_service() {
                self.recall(lease, u32::MAX);
            }
        }
    }

    pub fn remove_agent(&mut self, id: AgentId) {
        let Some(agent) = self.agents.get(&id) else { return };
        let total = agent.total;
        for lease in agent.leases.clone().into_keys() {
            self.recall(lease, u32::MAX);
            self.resized.remove(&lease);
            self.free(id, lease, u32::MAX);
        }
        for (user, class) in self.agents[&id].former.clone().into_keys() {
            self.set_former(id, Holding { user, class, resources: Resources::NONE });
        }
        bulk::remove_agent(self, id);
        self.reserve(id, None);
        self.set_occupied(id, total);
        self.changed.remove(&id);
        for claim in &self.conditional {
            self.claims.entry(*claim).and_modify(|it| _ = it.eligible.remove(&id));
        }
        self.agents.remove(&id);
        if self.by_size.get_mut(&total).is_some_and(|agents| agents.remove(&id) && agents.is_empty()) {
            self.by_size.remove(&total);
        }
        self.total -= total;
        self.bulk_claims.clone().into_iter().for_each(|claim| self.change_claim(claim, |_| {}));
    }

    pub fn open_claim(&mut self, id: ClaimId, mut terms: ClaimTerms) {
        // A service's, or a job's that was stored before its user had a quota.
        if let Some(user) = self.users.get(terms.user).filter(|_| !terms.is_bulk) {
            terms.slot = user.with_default_mem(terms.slot);
            self.without_mem.extend(user.escapes_quota(terms.slot).then_some(id));
        }
        let (avoid, leases, reserved_agents) = Default::default();
        let (wanted, granted, held, reserved, turn) = (0, 0, 0, 0, self.take_turn());
        let meeting = self.agents.iter().filter(|(_, agent)| agent.info.meets(&terms.on));
        let eligible =
            if terms.on.is_empty() { BTreeSet::new() } else { meeting.map(|(&id, _)| id).collect() };
        self.bulk_claims.extend(terms.is_bulk.then_some(id));
        self.conditional.extend((!terms.on.is_empty()).then_some(id));
        let claim = Claim {
            need: self.room.add_claim(terms.least(), &terms.on),
            bulk: Holdings::default(),
            eligible,
            terms,
            wanted,
            avoid,
            granted,
            held,
            reserved,
            leases,
            last_giver: LeaseId(0),
            reserved_agents,
            set_aside: None,
            turn,
            closed: false,
        };
        self.claims.insert(id, claim);
        self.change_claim(id, |_| {});
    }

    /// Recalls all that the claim has, and ends its demand.
    pub fn empty_claim(&mut self, id: ClaimId) {
        let leases = self.claims.get(&id).map(|claim| claim.leases.clone());
        leases.into_iter().flatten().for_each(|lease| self.recall(lease, u32::MAX));
        self.set_demand(id, 0, Vec::new());
    }

    /// The claim is forgotten once its agents have freed its leases.
    pub fn close_claim(&mut self, id: ClaimId) {
        if self.claims.contains_key(&id) {
            self.empty_claim(id);
            bulk::close_claim(self, id);
            self.change_claim(id, |claim| claim.closed = true);
        }
    }

    pub fn set_demand(&mut self, id: ClaimId, wanted: u32, avoid: Vec<AgentId>) {
        if self.claims.contains_key(&id) {
            self.change_claim(id, |claim| {
                (claim.wanted, claim.avoid) = (wanted, avoid.iter().copied().collect())
            });
            avoid.into_iter().for_each(|agent| self.unreserve(id, agent));
            self.trim_reservations(id);
        }
    }

    /// Grants slots that are free. Only a lease with no recall under way grows, so `Freed` is never ambiguous.
    pub fn grant(&mut self, claim: ClaimId, agent: AgentId, slots: u32) {
        if self.claims[&claim].terms.is_bulk {
            return bulk::grant(self, claim, agent);
        }
        let is_steady = |&(id, of): &(&LeaseId, &ClaimId)| *of == claim && self.leases[id].recalled == 0;
        let steady = self.agents[&agent].leases.iter().find(is_steady).map(|(&id, _)| id);
        let id = steady.unwrap_or(self.next_lease);
        self.next_lease.0 += 2 * u64::from(steady.is_none());
        let lease = self.leases.entry(id).or_insert(Lease {
            claim,
            agent,
            slots: 0,
            recalled: 0,
            settled: false,
            recall: Recall::Finish,
        });
        self.resized.entry(id).or_insert(lease.slots);
        (lease.slots, lease.settled) = (lease.slots + slots, false);

        let (slot, turn) = (self.claims[&claim].terms.slot, self.take_turn());
        let is_service = self.claims[&claim].is_service();
        self.change_agent(agent, |agent| {
            assert!(agent.free.covers(slot * slots), "only what is free is granted");
            agent.held += slot * slots;
            agent.for_services += slot * (slots * u32::from(is_service));
            agent.leases.insert(id, claim);
        });
        self.change_claim(claim, |claim| {
            (claim.granted, claim.held, claim.turn) = (claim.granted + slots, claim.held + slots, turn);
            claim.leases.insert(id);
        });
        self.trim_reservations(claim);
    }

    pub fn settle(&mut self, id: LeaseId) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        lease.settled = true;
        let (agent, claim) = (lease.agent, lease.claim);
        self.change_agent(agent, |_| {});
        self.change_claim(claim, |_| {});
    }

    /// Recalls up to that many slots. They stay held until the agent frees them.
    pub fn recall(&mut self, id: LeaseId, slots: u32) {
        let Some(lease) = self.leases.get_mut(&id).filter(|lease| lease.slots > 0 && slots > 0) else {
            return;
        };
        let (slots, claim) = (slots.min(lease.slots), lease.claim);
        self.resized.entry(id).or_insert(lease.slots);
        (lease.slots, lease.recalled) = (lease.slots - slots, lease.recalled + slots);
        self.agents
            .entry(lease.agent)
            .and_modify(|agent| agent.recalled += self.claims[&claim].terms.slot * slots);
        self.change_claim(claim, |claim| claim.granted -= slots);
    }

    /// The same, with what becomes of the tasks in all its recalled slots.
    pub fn recall_so(&mut self, id: LeaseId, slots: u32, recall: Recall) {
        self.recall(id, slots);
        if let Some(lease) = self.leases.get_mut(&id).filter(|it| it.recalled > 0 && recall != Recall::Finish)
        {
            lease.recall = recall;
            self.resized.entry(id).or_insert(lease.slots);
        }
    }

    /// Takes an agent's word that recalled slots are free. It can free no more than was recalled from it.
    pub fn free(&mut self, agent: AgentId, id: LeaseId, slots: u32) {
        let Some(lease) = self.leases.get_mut(&id).filter(|lease| lease.agent == agent) else { return };
        let (slots, claim) = (slots.min(lease.recalled), lease.claim);
        lease.recalled -= slots;
        let spent = lease.slots + lease.recalled == 0;
        if spent {
            self.leases.remove(&id);
            self.resized.remove(&id);
        }
        let (slot, is_service) = (self.claims[&claim].terms.slot, self.claims[&claim].is_service());
        self.change_agent(agent, |agent| {
            agent.held -= slot * slots;
            agent.recalled -= slot * slots;
            agent.for_services -= slot * (slots * u32::from(is_service));
            if spent {
                agent.leases.remove(&id);
            }
        });
        self.change_claim(claim, |claim| {
            claim.held -= slots;
            if spent {
                claim.leases.remove(&id);
            }
        });
    }

    /// Replaces an agent's reservation.
    pub fn reserve(&mut self, agent: AgentId, new: Option<Reservation>) {
        let new = new.filter(|new| new.slots > 0);
        let promised = new.map(|it| self.claims[&it.claim].terms.slot * it.slots).unwrap_or_default();
        let old = self.change_agent(agent, |agent| {
            agent.promised = promised;
            std::mem::replace(&mut agent.reservation, new)
        });
        if let Some(old) = old {
            self.change_claim(old.claim, |claim| {
                claim.reserved -= old.slots;
                claim.reserved_agents.remove(&agent);
                claim.set_aside.take_if(|it| *it == agent);
            });
        }
        if let Some(new) = new {
            self.change_claim(new.claim, |claim| {
                claim.reserved += new.slots;
                claim.reserved_agents.insert(agent);
                claim.set_aside = claim.set_aside.or(new.urgent.then_some(agent));
            });
        }
    }

    pub fn take_orders(&mut self) -> Vec<(AgentId, Resize)> {
        let resized = std::mem::take(&mut self.resized);
        let order = |(id, known): (LeaseId, u32)| {
            let lease = self.leases.get_mut(&id)?;
            let recall = std::mem::take(&mut lease.recall);
            if lease.slots == known && recall == Recall::Finish {
                return None;
            }
            let ClaimTerms { user, holder, slot, direct, class, .. } = self.claims[&lease.claim].terms;
            let (epoch, incarnation) = (self.epoch, self.agents[&lease.agent].incarnation);
            let resize = Resize {
                lease: id,
                epoch,
                incarnation,
                holder,
                claim: lease.claim,
                slot,
                slots: lease.slots,
                direct,
                class,
                account: Some(self.users.get(user).map(|it| it.account()).unwrap_or_default()),
                recall,
            };
            Some((lease.agent, resize))
        };
        resized.into_iter().filter_map(order).collect()
    }

    /// Drops an agent's reservation, if that is for this claim.
    pub fn unreserve(&mut self, id: ClaimId, agent: AgentId) {
        if self.claims[&id].reserved_agents.contains(&agent) {
            self.reserve(agent, None);
        }
    }

    /// Drops or shrinks the reservations that a claim no longer needs.
    pub fn trim_reservations(&mut self, id: ClaimId) {
        let claim = &self.claims[&id];
        if let Some(agent) = claim.set_aside.filter(|_| !claim.is_starving()) {
            self.reserve(agent, None);
        }
        while let claim = &self.claims[&id]
            && let excess @ 1.. = claim.reserved.saturating_sub(claim.unmet())
            && let Some(&agent) = claim.reserved_agents.first()
            && let Some(old) = self.agents[&agent].reservation
        {
            self.reserve(agent, Some(Reservation { slots: old.slots.saturating_sub(excess), ..old }));
        }
    }

    pub fn change_agent<T>(&mut self, id: AgentId, change: impl FnOnce(&mut Agent) -> T) -> T {
        let agent = self.agents.get_mut(&id).expect("leases and reservations are on known agents");
        let offered = agent.on_offer();
        let result = change(agent);
        agent.free = agent.leasable() - agent.held;
        self.changed.insert(id);
        self.reserved_and_changed.extend(agent.reservation.map(|_| id));
        self.refused_and_changed.extend((!agent.refusals.is_empty()).then_some(id));
        let on_offer = agent.on_offer();
        if on_offer != offered {
            self.room.relist(id, &mut agent.listing, on_offer.milli_cpus);
        }
        result
    }

    pub fn change_claim(&mut self, id: ClaimId, change: impl FnOnce(&mut Claim)) {
        let claim = self.claims.get_mut(&id).expect("leases and reservations are for known claims");
        self.unaided.remove(&claim.place(id));
        self.aided.remove(&claim.place(id));
        let (user, slot, granted, held) = (claim.terms.user, claim.terms.slot, claim.granted, claim.held);
        let in_bulk = claim.bulk.sum;
        change(claim);
        claim.bulk.is_sated = claim.terms.is_bulk && claim.bulk.refused.len() >= self.agents.len();
        if (granted, held, in_bulk) != (claim.granted, claim.held, claim.bulk.sum) {
            let usage = self.usage.entry(user).or_default();
            let [old, new] = [slot * held + in_bulk, slot * claim.held + claim.bulk.sum];
            usage.granted = usage.granted - slot * granted - in_bulk + slot * claim.granted + claim.bulk.sum;
            usage.held = usage.held - old + new;
            if !claim.is_service() {
                usage.for_jobs = usage.for_jobs - old + new;
            }
            if *usage == Usage::default() {
                self.usage.remove(&user);
            }
        }
        self.limited_and_changed
            .extend(self.users.get(user).filter(|it| !it.quota.is_unlimited()).map(|_| user));
        if claim.closed && claim.held == 0 {
            self.room.remove_claim(claim.need);
            self.conditional.remove(&id);
            self.without_mem.remove(&id);
            self.claims.remove(&id);
            return self.shares.set(id, None);
        }
        if claim.is_starving() {
            let starving = if claim.set_aside.is_some() { &mut self.aided } else { &mut self.unaided };
            starving.insert(claim.place(id));
        }
        if claim.is_service() {
            return;
        }
        // A share counts what is promised and not what is leaving, so no imbalance is corrected twice.
        let used = claim.terms.slot * (claim.granted + claim.reserved) + claim.bulk.sum;
        self.shares.set(
            id,
            Some(Standing {
                user,
                priority: claim.terms.priority,
                used,
                waits_for: (claim.unmet() > 0).then_some(claim.need),
                turn: claim.turn,
            }),
        );
    }

    pub fn take_turn(&mut self) -> u64 {
        self.next_turn += 1;
        self.next_turn
    }
}
