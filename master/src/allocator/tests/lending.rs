//! Claims that tasks open, and the cpus that those tasks lend while they wait.

use kaon_runtime::ConnId;
use kaon_schema::message::{Credential, FormerLease, Lend, Obstacle};

use super::*;
use crate::allocator::{TaskClient, TaskClientEvent};
use crate::mailbox::ParentState;

/// The connection on which this claim was opened.
fn client(claim: u64) -> TaskClient {
    TaskClient { shard: 0, conn: ConnId(claim) }
}

impl World {
    fn connect(&mut self, claim: u64, user: u32, agent: AgentId, lease: LeaseId) -> ParentState {
        let user = UserId::of(&name(user));
        self.allocator.on_task_client(client(claim), TaskClientEvent::Connected { user, agent, lease });
        self.allocator.take_parent_states().pop().unwrap().1
    }

    fn lease_of(&self, claim: u64) -> Option<(AgentId, LeaseId)> {
        self.leases.iter().find(|(_, it)| it.order.claim.0 == claim).map(|(&id, it)| (it.agent, id))
    }

    /// A task of user 1 in this lease opens a claim, and waits for it.
    fn open_in(&mut self, (agent, lease): (AgentId, LeaseId), claim: u64, slot: Resources, slots: u32) {
        assert_eq!(self.connect(claim, 1, agent, lease), ParentState::Held);
        let parent = Some(Arc::new(Credential { lease, ..Credential::default() }));
        self.open_on(claim, ClaimTerms { parent, ..terms(1, slot) }, slots);
        self.lend(claim, 1);
    }

    fn open_under(&mut self, parent: u64, claim: u64, slot: Resources, slots: u32) {
        self.open_in(self.lease_of(parent).unwrap(), claim, slot, slots);
        self.settle();
    }

    fn lend(&mut self, claim: u64, slots: u32) {
        self.allocator.on_task_client(client(claim), TaskClientEvent::Lends(slots));
    }

    /// Claim 1 of user 1 has these slots, and its tasks never end.
    fn with_root(agents: &[Resources], slot: Resources, slots: u32) -> Self {
        let mut world = Self::new(agents);
        world.endless.push(1);
        world.open(1, 1, slot, slots);
        world.settle();
        world
    }

    fn blocked(&mut self) -> Vec<u64> {
        let blocked = self.allocator.take_blocked();
        assert!(blocked.iter().all(|(_, reason)| reason.obstacle == Obstacle::Ancestors));
        blocked.iter().map(|(claim, _)| claim.0).collect()
    }
}

#[test]
fn a_chain_of_waiting_tasks_runs_on_one_cpu_within_a_quota_of_one() {
    let mut world = World::with_root(&[size(1, 0)], size(1, 0), 1);
    world.set_user(1, |user| user.quota = quota("cpus", 1000));
    (2..6).for_each(|claim| world.open_under(claim - 1, claim, size(1, 0), 9));
    assert_eq!([1, 5].map(|claim| world.lease_of(claim).is_some()), [true; 2]);
    assert_eq!(world.allocator.firm.usage(UserId::of(&name(1))).held, size(1, 0));
}

#[test]
fn lent_cpus_go_to_no_other_claim_and_are_recalled_when_their_task_runs_again() {
    let mut world = World::with_root(&[size(2, 0)], size(2, 0), 1);
    world.open(7, 1, size(1, 0), 9);
    world.open(8, 2, size(1, 0), 9);
    world.open_under(1, 2, size(1, 0), 9);
    world.lend(2, 99);
    world.settle();
    assert_eq!([2, 7, 8].map(|claim| world.slots(claim)), [2, 0, 0]);
    world.lend(2, 0);
    world.settle();
    assert_eq!((world.slots(2), world.evicted.len()), (0, 0));
}

#[test]
fn a_slot_may_borrow_a_part_of_its_cpus() {
    let mut world = World::with_root(&[size(2, 0)], size(1, 0), 1);
    world.open_under(1, 2, size(2, 0), 1);
    assert_eq!((world.slots(1), world.slots(2), world.allocator.leased(AgentId(0)).0), (1, 1, size(2, 0)));
}

#[test]
fn a_borrower_passes_a_reservation_that_waits_for_its_lender() {
    let mut world = World::with_root(&[size(1, 4)], size(1, 1), 1);
    world.open(9, 2, size(1, 4), 1);
    world.settle();
    world.open_under(1, 2, size(1, 1), 1);
    assert_eq!(world.slots(2), 1);
}

#[test]
fn a_claim_is_told_once_that_its_ancestors_have_the_memory() {
    let mut world = World::with_root(&[size(4, 5)], size(1, 2), 1);
    world.endless.push(2);
    world.open_under(1, 2, size(1, 2), 1);
    assert_eq!(world.blocked(), [0; 0]);
    world.open_under(2, 3, size(1, 2), 1);
    assert_eq!(world.blocked(), [3]);
    world.lend(3, 0);
    world.settle();
    assert_eq!(world.blocked(), [0; 0]);
}

#[test]
fn siblings_block_a_claim_only_once_they_all_wait() {
    let mut world = World::with_root(&[size(2, 2)], size(1, 1), 2);
    world.open_under(1, 2, size(1, 1), 1);
    assert_eq!(world.blocked(), [0; 0]);
    world.open_under(1, 3, size(1, 1), 1);
    assert_eq!(world.blocked(), [2, 3]);
}

#[test]
fn a_client_is_admitted_only_while_its_own_users_lease_is_held() {
    let mut world = World::with_root(&[size(1, 0)], size(1, 0), 1);
    let (agent, lease) = world.lease_of(1).unwrap();
    assert_eq!(
        [2, 1].map(|user| world.connect(2, user, agent, lease)),
        [ParentState::Ended, ParentState::Held]
    );
    world.endless.clear();
    world.allocator.on_claim_closed(ClaimId(1));
    world.settle();
    assert_eq!(world.allocator.take_parent_states(), [(client(2), ParentState::Ended)]);
    assert_eq!(world.connect(3, 1, agent, lease), ParentState::Ended);
}

#[test]
fn a_lease_from_before_the_masters_start_lends_too() {
    let (mut world, agent, lease) = (World::new(&[]), AgentId(0), LeaseId(5));
    world.agents.insert(agent, size(1, 0));
    world.allocator.on_agent_joined(agent, 0, &AgentInfo { resources: size(1, 0), ..AgentInfo::default() });
    world.allocator.await_former_leases(agent);
    assert_eq!(world.connect(2, 1, agent, lease), ParentState::Unknown);
    let former =
        |slots| vec![FormerLease { lease, slot: size(1, 0), slots, user: name(1), ..FormerLease::default() }];
    world.allocator.on_former_leases(agent, former(1));
    world.open_in((agent, lease), 2, size(1, 0), 9);
    world.settle();
    assert_eq!(world.slots(2), 1);
    world.allocator.on_former_leases(agent, former(0));
    world.settle();
    assert_eq!(
        (world.slots(2), world.allocator.take_parent_states()),
        (0, vec![(client(2), ParentState::Ended)])
    );
}

/// For a claim of user 1's one direct client.
fn direct(slot: Resources) -> ClaimTerms {
    ClaimTerms { direct: Some(ConnId(99)), ..terms(1, slot) }
}

fn lend_own(world: &mut World, claim: u64, lease: LeaseId, slots: u32) {
    world.allocator.on_lend(Lend { slots, claim: ClaimId(claim), lease });
    world.settle();
}

#[test]
fn a_direct_client_lends_to_its_own_claims_until_their_memory_is_used_up() {
    let mut world = World::new(&[size(1, 2)]);
    world.set_user(1, |user| user.quota = quota("cpus", 1000));
    world.open_on(1, direct(size(1, 1)), 9);
    world.settle();
    let (_, first) = world.lease_of(1).unwrap();
    lend_own(&mut world, 1, first, 1);
    assert_eq!((world.slots(1), world.blocked()), (2, vec![]));
    let second = *world.leases.keys().last().unwrap();
    lend_own(&mut world, 1, second, 1);
    assert_eq!((world.slots(1), world.blocked()), (2, vec![1]));
    lend_own(&mut world, 1, second, 0);
    lend_own(&mut world, 1, first, 0);
    assert_eq!(Vec::from_iter(world.leases.keys()), [&first]);
}

#[test]
fn what_a_call_lends_does_not_go_to_its_own_pool() {
    let mut world = World::new(&[size(1, 0)]);
    world.open_on(1, direct(size(1, 0)), 9);
    world.settle();
    world.open_under(1, 2, size(1, 0), 0);
    assert_eq!(world.slots(1), 1);
}

#[test]
fn an_actor_keeps_its_slot_from_services_other_users_and_a_lower_quota() {
    let mut world = World::new(&[size(2, 0)]);
    (1..=2).for_each(|claim| world.open_on(claim, ClaimTerms { is_actor: true, ..direct(size(1, 0)) }, 1));
    world.settle();
    world.open(3, 2, size(1, 0), 9);
    world.open_as(Class::Service, 4, 2, size(1, 0), 1);
    world.set_user(1, |user| user.quota = quota("cpus", 1000));
    world.settle();
    assert_eq!([1, 2, 3, 4].map(|claim| world.slots(claim)), [1, 1, 0, 0]);
    world.allocator.on_draining(AgentId(0), true);
    world.settle();
    assert!(world.leases.is_empty());
}

#[test]
fn an_actor_that_takes_no_cpus_starts_beside_a_full_pool_and_leaves_it_whole() {
    let mut world = World::new(&[size(2, 0)]);
    let actor = ClaimTerms { is_actor: true, takes_no_cpus: true, ..direct(size(1, 0)) };
    for (claim, terms, slots) in [(1, actor.clone(), 1), (2, direct(size(1, 0)), 9), (3, actor, 1)] {
        world.open_on(claim, terms, slots);
        world.settle();
    }
    assert_eq!([1, 2, 3].map(|claim| world.slots(claim)), [1, 2, 1]);
}

proptest! {
    #[test]
    fn no_more_is_borrowed_than_is_lent_and_nothing_leaks(
        events in prop::collection::vec((0..8u8, 0..6usize, 1..3u32, 0..3u32), 0..60),
    ) {
        let mut world = World::new(&[size(2, 4), size(3, 4)]);
        world.open(1, 1, size(1, 0), 4);
        let (mut claims, mut lent) = (vec![1], BTreeMap::new());
        for ((kind, pick, cpus, count), next) in events.into_iter().zip(2..) {
            let claim = claims[pick % claims.len()];
            match (kind, world.lease_of(claim)) {
                (0 | 1, Some(parent)) => {
                    world.open_in(parent, next, size(cpus, count.into()), 2);
                    claims.push(next);
                    lent.insert(next, (parent.1, 1));
                }
                (2 | 3, _) => {
                    world.lend(claim, count);
                    lent.entry(claim).and_modify(|it| it.1 = count);
                }
                (4, _) => world.allocator.on_claim_closed(ClaimId(claim)),
                (5, _) => world.set_user(1, |user| user.quota = quota("cpus", (cpus + count) * 1000)),
                _ => _ = world.free(cpus),
            }
            // A new lease is recalled only once it has been filled.
            prop_assert!((0..100).any(|_| !world.allocate()));
            world.check_indexes();
            for &agent in world.agents.keys() {
                let mut spare = 0;
                for (id, ModelLease { order, held, .. }) in world.leases.iter().filter(|it| it.1.agent == agent) {
                    let waiting = lent.values().filter(|it| it.0 == *id).map(|it| it.1).sum::<u32>().min(*held);
                    spare += order.slot.milli_cpus.0 as i64 * i64::from(waiting);
                    spare -= order.borrowed_milli_cpus.0 as i64 * i64::from(order.slots);
                }
                prop_assert!(spare >= 0);
            }
        }
        claims.into_iter().for_each(|claim| world.allocator.on_claim_closed(ClaimId(claim)));
        world.settle();
        let tier = &world.allocator.firm;
        prop_assert!(tier.claims.is_empty() && tier.families.is_empty() && tier.holders().next().is_none());
    }
}
