//! The allocator against model agents, which check every order as real ones do.

mod bulk;
mod lending;
mod long_waits;
mod scale;
mod shared_items;
mod sharing;

use std::collections::BTreeMap;
use std::sync::Arc;

use kaon_dispatch::AllocatorRequest;
use kaon_schema::message::{AgentInfo, Class, Freed, PutUser, Recall, Resize, Role, Slack, UserInfo};
use kaon_schema::{AgentId, Amount, ClaimId, Kind, LeaseId, MilliCpus, MilliItems, Named, Resources};
use proptest::prelude::*;

use super::{Allocator, ClaimTerms, UserId, UserTable};

struct ModelLease {
    agent: AgentId,
    order: Resize,
    held: u32,
}

struct World {
    allocator: Allocator,
    agents: BTreeMap<AgentId, Resources>,
    leases: BTreeMap<LeaseId, ModelLease>,
    /// Holders answer once the allocator has come to rest.
    unfilled: Vec<(ClaimId, LeaseId)>,
    users: UserTable,
    /// The claims whose tasks never end by themselves.
    endless: Vec<u64>,
    /// The claim of each order that ended tasks.
    evicted: Vec<u64>,
    may_shrink_services: bool,
}

fn name(user: u32) -> String {
    format!("user-{user}")
}

fn terms(user: u32, slot: Resources) -> ClaimTerms {
    ClaimTerms::new(UserId::of(&name(user)), 0, slot)
}

fn size(cpus: u32, mem_bytes: u64) -> Resources {
    Resources::new(MilliCpus::whole(cpus), mem_bytes)
}

fn gpu() -> Kind {
    "gpu".parse().unwrap()
}

fn with_gpus(size: Resources, count: impl Into<MilliItems>) -> Resources {
    Resources { named: Named::new([(gpu(), count)]).unwrap(), ..size }
}

fn quota(name: &str, count: u32) -> Vec<Amount> {
    vec![Amount { name: name.into(), count: count.into() }]
}

impl World {
    fn new(agents: &[Resources]) -> Self {
        let mut world = Self {
            allocator: Allocator::new(1),
            agents: BTreeMap::new(),
            leases: BTreeMap::new(),
            unfilled: Vec::new(),
            users: UserTable::default(),
            endless: Vec::new(),
            evicted: Vec::new(),
            may_shrink_services: false,
        };
        (0..4).for_each(|user| world.set_user(user, |_| {}));
        (0..).zip(agents).for_each(|(id, &total)| world.join(id, total));
        world
    }

    fn set_user(&mut self, number: u32, change: impl FnOnce(&mut UserInfo)) {
        let old = self.users.named(&name(number)).map(|it| it.info.clone());
        let mut user = old.unwrap_or_else(|| UserInfo::new(name(number), Role::User));
        change(&mut user);
        self.users.put(PutUser { user, fingerprint: format!("{number:064}"), is_new: true }).unwrap();
        self.allocator.on_users(&Arc::new(self.users.clone()));
    }

    fn join(&mut self, id: u64, total: Resources) {
        self.agents.insert(AgentId(id), total);
        self.allocator.on_agent_joined(
            AgentId(id),
            0,
            &AgentInfo { name: id.to_string(), resources: total, ..AgentInfo::default() },
        );
        self.allocator.on_vacant(AgentId(id), total);
    }

    fn open(&mut self, claim: u64, user: u32, slot: Resources, slots: u32) {
        self.open_as(Class::Batch, claim, user, slot, slots);
    }

    fn open_as(&mut self, class: Class, claim: u64, user: u32, slot: Resources, slots: u32) {
        self.open_on(claim, ClaimTerms { class, ..terms(user, slot) }, slots);
    }

    fn open_on(&mut self, claim: u64, terms: ClaimTerms, slots: u32) {
        self.allocator.on_claim_opened(ClaimId(claim), terms);
        self.allocator.on_request(ClaimId(claim), AllocatorRequest::Demand { slots, avoid: Vec::new() });
    }

    /// Returns whether there was any order.
    fn allocate(&mut self) -> bool {
        let mut any = self.pass(true);
        while self.allocator.is_cut_short() {
            any |= self.pass(false);
        }
        for (claim, lease) in self.unfilled.drain(..) {
            self.allocator.on_request(claim, AllocatorRequest::Filled(lease));
        }
        any
    }

    fn pass(&mut self, has_mail: bool) -> bool {
        let orders = self.allocator.allocate(has_mail);
        for (agent, order) in &orders {
            let (slots, held) =
                self.leases.get(&order.lease).map_or((0, 0), |old| (old.order.slots, old.held));
            let ends_tasks = order.recall != Recall::Finish && order.slots < held;
            self.evicted.extend(ends_tasks.then_some(order.claim.0));
            assert!(
                order.slots < slots || ends_tasks || (order.slots > slots && held == slots),
                "{order:?} after {slots} of {held}"
            );
            self.leases.insert(
                order.lease,
                ModelLease { agent: *agent, order: order.clone(), held: held.max(order.slots) },
            );
            assert!(
                order.class != Class::Service || order.slots > slots || self.may_shrink_services,
                "a service gave way"
            );
            let is_revocable = |order: &Resize| order.class == Class::Revocable;
            let on_agent = self
                .leases
                .values()
                .filter(|it| it.agent == *agent && is_revocable(&it.order) == is_revocable(order));
            let used =
                on_agent.fold(Resources::default(), |sum, lease| sum + lease.order.charge() * lease.held);
            assert!(self.agents[agent].covers(used), "{agent:?} is over-committed");
            let on_agent = self
                .leases
                .values()
                .filter(|it| it.agent == *agent && is_revocable(&it.order) == is_revocable(order));
            let (mut shared, mut whole) = (BTreeMap::<_, u64>::new(), 0);
            for ModelLease { order, held, .. } in on_agent {
                let gpus = (order.slot * *held).named.get(gpu());
                match order.slot.named.share() {
                    Some(_) => *shared.entry(order.shared_item).or_default() += gpus.0,
                    None => whole += gpus.whole(),
                }
            }
            assert!(shared.values().all(|&taken| taken <= 1000), "an item is over-committed");
            assert!(
                whole + shared.len() as u64 <= self.agents[agent].named.get(gpu()).whole(),
                "too many items"
            );
            self.unfilled.push((order.claim, order.lease));
        }
        !orders.is_empty()
    }

    /// Frees up to that many recalled slots of each lease. Returns whether there were any.
    fn free(&mut self, most: u32) -> bool {
        let mut any = false;
        self.leases.retain(|&id, lease| {
            let goes_on = self.endless.contains(&lease.order.claim.0) && lease.order.recall == Recall::Finish;
            let slots = if goes_on { 0 } else { most.min(lease.held - lease.order.slots) };
            lease.held -= slots;
            any |= slots > 0;
            self.allocator.on_freed(lease.agent, &Freed { lease: id, slots });
            lease.held > 0
        });
        any
    }

    fn settle(&mut self) {
        assert!(
            (0..1000).any(|_| !(self.allocate() | self.free(1) | self.allocate())),
            "it never comes to rest"
        );
    }

    /// Lets claims take turns, where that never comes to rest. Says what each has had, summed over the steps.
    fn run<const N: usize>(&mut self, claims: [u64; N]) -> [u32; N] {
        (0..200).fold([0; N], |sums, _| {
            self.free(1);
            self.allocate();
            std::array::from_fn(|at| sums[at] + self.slots(claims[at]))
        })
    }

    fn slots(&self, claim: u64) -> u32 {
        self.leases
            .values()
            .filter(|lease| lease.order.claim == ClaimId(claim))
            .map(|lease| lease.order.slots)
            .sum()
    }
}

#[test]
fn dominant_shares_come_out_equal() {
    // The example of the paper that introduced dominant resource fairness.
    let mut world = World::new(&[size(9, 18)]);
    world.open(1, 1, size(1, 4), 100);
    world.open(2, 2, size(3, 1), 100);
    world.settle();
    assert_eq!((world.slots(1), world.slots(2)), (3, 2));
}

#[test]
fn a_latecomer_gets_its_share_and_gives_it_back() {
    let mut world = World::new(&[size(4, 0); 3]);
    world.open(1, 1, size(1, 0), 1000);
    world.settle();
    world.open(2, 1, size(1, 0), 1000);
    world.settle();
    assert_eq!((world.slots(1), world.slots(2)), (6, 6));
    world.allocator.on_claim_closed(ClaimId(2));
    world.settle();
    assert_eq!(world.slots(1), 12);
}

#[test]
fn a_user_gains_nothing_by_running_more_jobs() {
    let mut world = World::new(&[size(12, 0)]);
    (1..=3).for_each(|claim| world.open(claim, 1, size(1, 0), 100));
    world.open(4, 2, size(1, 0), 100);
    world.settle();
    assert_eq!([1, 2, 3, 4].map(|claim| world.slots(claim)), [2, 2, 2, 6]);
}

#[test]
fn one_agent_is_set_aside_for_a_large_task_and_the_others_stay_busy() {
    let mut world = World::new(&[size(4, 0); 3]);
    world.open(1, 1, size(1, 0), 1000);
    world.settle();
    world.open(2, 1, size(4, 0), 1);
    while world.slots(2) == 0 {
        assert!(world.allocate() | world.free(1), "the large task starves");
        assert_eq!(world.slots(1), 8);
    }
}

#[test]
fn a_large_task_stops_waiting_for_a_long_one_once_another_agent_has_only_short_ones() {
    let mut world = World::new(&[size(2, 0); 2]);
    for (claim, slots) in [(1, 1), (2, 1), (3, 1000)] {
        world.open(claim, 1, size(1, 0), slots);
        world.settle();
    }
    world.open(4, 1, size(2, 0), 1);
    world.allocate();
    // The task whose slot was recalled never ends, and the other does.
    let (endless, ending) = if world.slots(1) == 0 { (1, 2) } else { (2, 1) };
    world.leases.retain(|_, lease| lease.order.claim != ClaimId(endless));
    world.settle();
    world.allocator.on_claim_closed(ClaimId(ending));
    world.settle();
    assert_eq!((world.slots(4), world.slots(3)), (1, 1));
}

#[test]
fn more_jobs_than_slots_take_turns() {
    let mut world = World::new(&[size(1, 0)]);
    (1..=3).for_each(|claim| world.open(claim, 1, size(1, 0), 10));
    let mut served = Vec::new();
    while served.len() < 6 {
        assert!(world.allocate() | world.free(1), "a job starves");
        served.extend((1..=3).filter(|&claim| world.slots(claim) > 0));
    }
    assert_eq!(served, [1, 2, 3, 1, 2, 3]);
}

#[test]
fn a_service_takes_all_that_it_needs_from_jobs_and_gives_way_to_none() {
    let mut world = World::new(&[size(4, 0); 2]);
    world.open(1, 1, size(1, 0), 1000);
    world.settle();
    world.open_as(Class::Service, 2, 1, size(1, 0), 7);
    world.settle();
    assert_eq!((world.slots(1), world.slots(2)), (1, 7));
    // No agent is set aside for what could fit only in the service's place.
    world.open(3, 2, size(2, 0), 1);
    world.settle();
    assert_eq!([1, 2, 3].map(|claim| world.slots(claim)), [1, 7, 0]);
}

#[test]
fn claims_that_fit_nowhere_hide_none_that_does() {
    for class in [Class::Batch, Class::Service] {
        let mut world = World::new(&[size(2, 0)]);
        world.open(1, 1, size(1, 0), 1000);
        (10..30).for_each(|claim| world.open_as(Class::Service, claim, 1, size(50 - claim as u32, 0), 1));
        world.settle();
        world.open_as(class, 2, 1, size(2, 0), 1);
        while world.slots(2) == 0 {
            assert!(world.allocate() | world.free(1), "it starves");
        }
    }
}

#[test]
fn a_service_is_spread_over_agents_of_any_size() {
    let mut world = World::new(&[size(64, 0), size(2, 0), size(2, 0)]);
    world.open_as(Class::Service, 1, 1, size(1, 0), 6);
    world.settle();
    assert_eq!(Vec::from_iter(world.leases.values().map(|lease| lease.held)), [2, 2, 2]);
}

#[test]
fn revocable_claims_get_what_is_spare_and_lose_it_with_that() {
    let mut world = World::new(&[size(8, 0)]);
    world.open_as(Class::Service, 1, 1, size(1, 0), 6);
    world.open_as(Class::Revocable, 2, 1, size(1, 0), 1000);
    for (unused, withheld, wanted) in [(0, 0, 2), (5, 0, 7), (5, 3, 4), (5, 8, 0), (1, 0, 3)] {
        world.allocator.on_slack(
            AgentId(0),
            Slack { unused: size(unused, 0), withheld: size(withheld, 0), ..Slack::default() },
        );
        world.settle();
        assert_eq!(world.slots(2), wanted);
    }
    world.open(3, 1, size(1, 0), 1000);
    world.settle();
    assert_eq!((world.slots(2), world.slots(3)), (1, 2));
}

proptest! {
    #[test]
    fn no_agent_is_over_committed_and_nothing_leaks(
        events in prop::collection::vec((0..12u8, 0..6u64, 1..5u32, 0..9u32), 0..80),
    ) {
        let (mut world, mut next_id) = (World::new(&[size(4, 8)]), 100);
        world.may_shrink_services = true;
        let mut claims: BTreeMap<u64, u64> = BTreeMap::new();
        for (kind, pick, cpus, count) in events {
            next_id += 1;
            let agent = world.agents.keys().copied().nth(pick as usize);
            match (kind, claims.get(&pick).map(|&id| ClaimId(id))) {
                (0, _) => world.join(next_id, with_gpus(size(cpus, count.into()), pick as u32 % 3)),
                (1, _) => agent.into_iter().for_each(|agent| {
                    world.agents.remove(&agent);
                    world.leases.retain(|_, lease| lease.agent != agent);
                    world.allocator.on_agent_lost(agent);
                }),
                (2..6, None) => {
                    claims.insert(pick, next_id);
                    let slot = with_gpus(size(cpus, pick % 3), MilliItems([0, 1000, 0, 250, 0, 1000, 600, 0, 500][count as usize]));
                    let (class, priority) = (Class::ALL[next_id as usize % 3], count as i32 % 3);
                    let is_preemptible = class == Class::Batch && cpus % 2 == 1;
                    world.open_on(next_id, ClaimTerms { class, priority, is_preemptible, ..terms(pick as u32 % 2, slot) }, count);
                }
                (2, Some(claim)) => {
                    claims.remove(&pick);
                    world.allocator.on_claim_closed(claim);
                }
                (3 | 4, Some(claim)) => {
                    let avoid = agent.filter(|_| kind == 4).into_iter().collect();
                    world.allocator.on_request(claim, AllocatorRequest::Demand { slots: count, avoid });
                }
                (5, Some(claim)) => world.leases.keys().for_each(|&lease| {
                    world.allocator.on_request(claim, AllocatorRequest::Release { lease, keep: count / 4 });
                }),
                (6, _) => agent.into_iter().for_each(|agent| {
                    world.allocator.on_slack(agent, Slack { unused: size(cpus, pick), withheld: size(count / 4, 0), ..Slack::default() });
                }),
                (7, _) => world.set_user(pick as u32 % 2, |user| {
                    (user.weight, user.quota) = (cpus, if count < 6 { quota("cpus", count * 1000) } else { Vec::new() });
                }),
                _ => _ = world.free(cpus),
            }
            world.allocate();
            world.check_indexes();
        }
        claims.into_values().for_each(|claim| world.allocator.on_claim_closed(ClaimId(claim)));
        world.settle();
        prop_assert!(world.leases.is_empty() && world.allocator.tiers().all(|tier| tier.claims.is_empty()));
        world.open(1, 2, size(1, 0), u32::MAX);
        world.settle();
        prop_assert_eq!(world.slots(1), world.agents.values().map(|total| total.slots_of(size(1, 0))).sum::<u32>());
    }
}
