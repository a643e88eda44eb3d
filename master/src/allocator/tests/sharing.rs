//! Weights, priorities, quotas, named resources and preemption.

use kaon_schema::message::{Holding, Obstacle};
use proptest::test_runner::RngSeed;

use super::*;

const CPU: Resources = Resources::new(MilliCpus::whole(1), 0);
const FLOOD: u32 = 1000;

fn preemptible(user: u32) -> ClaimTerms {
    ClaimTerms { is_preemptible: true, ..terms(user, CPU) }
}

impl World {
    fn limit_cpus(&mut self, user: u32, cpus: u32) {
        self.set_user(user, |it| it.quota = quota("cpus", cpus * 1000));
    }

    /// Opens a claim, and waits until nothing moves.
    fn arrive(&mut self, claim: u64, terms: ClaimTerms, slots: u32) {
        self.open_on(claim, terms, slots);
        self.settle();
    }

    /// What a user's leases have, with what was recalled.
    fn held_by(&self, user: u32) -> Resources {
        let own = self.leases.values().filter(|it| it.order.account.as_ref().unwrap().user == name(user));
        own.fold(Resources::NONE, |sum, lease| sum + lease.order.slot * lease.held)
    }

    fn obstacle(&mut self, claim: u64) -> Option<Obstacle> {
        self.allocator.explain(ClaimId(claim)).map(|reason| reason.obstacle)
    }
}

#[test]
fn shares_follow_a_change_of_weight() {
    let mut world = World::new(&[size(4, 0); 3]);
    [1, 2].into_iter().for_each(|user| world.arrive(user.into(), terms(user, CPU), FLOOD));
    for (weight, shares) in [(3, [3, 9]), (2, [4, 8]), (1, [6, 6])] {
        world.set_user(2, |it| it.weight = weight);
        world.settle();
        assert_eq!([1, 2].map(|claim| world.slots(claim)), shares);
    }
}

#[test]
fn a_user_with_more_jobs_than_slots_has_them_take_turns_in_their_own_share() {
    for (agents, share) in [(&[size(4, 0); 2][..], 4), (&[size(2, 0)], 1), (&[CPU; 4], 2)] {
        let mut world = World::new(agents);
        world.arrive(1, terms(2, CPU), FLOOD);
        (10..40).for_each(|claim| world.open(claim, 1, CPU, FLOOD));
        let had = world.run([1, 10, 39]);
        assert!(had[0].abs_diff(share * 200) < 10 && !had.contains(&0), "{had:?} on {agents:?}");
    }
}

#[test]
fn a_higher_priority_takes_all_of_its_users_share_and_none_of_anothers() {
    let mut world = World::new(&[size(4, 0); 2]);
    world.arrive(1, terms(1, CPU), FLOOD);
    world.arrive(2, terms(2, CPU), FLOOD);
    world.arrive(3, ClaimTerms { priority: 5, ..terms(1, CPU) }, FLOOD);
    assert_eq!([1, 2, 3].map(|claim| world.slots(claim)), [0, 4, 4]);
    assert!(world.allocator.explain(ClaimId(1)).unwrap().cure.contains("--priority"));
    world.allocator.on_claim_closed(ClaimId(3));
    world.settle();
    assert_eq!([1, 2].map(|claim| world.slots(claim)), [4, 4]);
}

#[test]
fn a_services_priority_passes_its_users_other_services_and_nobody_elses() {
    let service = |user, priority| ClaimTerms { class: Class::Service, priority, ..terms(user, CPU) };
    for (cpus, wanted) in [(1, [0, 0, 1, 0]), (2, [0, 0, 1, 1]), (3, [1, 0, 1, 1])] {
        // Whoever has the agent at first either may be recalled, or may not.
        for blocker in [terms(3, size(cpus, 0)), ClaimTerms { slot: size(cpus, 0), ..service(3, 0) }] {
            let mut world = World::new(&[size(cpus, 0)]);
            world.endless.push(9);
            world.arrive(9, blocker, 1);
            for (claim, user, priority) in [(1, 1, 0), (2, 1, 0), (3, 2, 0), (4, 1, 1)] {
                world.arrive(claim, service(user, priority), 1);
            }
            world.endless.clear();
            world.may_shrink_services = true;
            world.allocator.on_claim_closed(ClaimId(9));
            world.settle();
            assert_eq!([1, 2, 3, 4].map(|claim| world.slots(claim)), wanted, "on {cpus} cpus");
        }
    }
}

#[test]
fn a_quota_holds_on_an_idle_cluster_and_follows_a_change() {
    let mut world = World::new(&[size(8, 0)]);
    world.limit_cpus(1, 6);
    [1, 2].into_iter().for_each(|claim| world.arrive(claim, terms(1, CPU), FLOOD));
    for cpus in [6, 2, 4] {
        world.limit_cpus(1, cpus);
        world.settle();
        assert_eq!([1, 2].map(|claim| world.slots(claim)), [cpus / 2; 2]);
        assert_eq!(world.obstacle(1), Some(Obstacle::Quota));
    }
    assert!(world.evicted.is_empty());
}

#[test]
fn jobs_of_any_size_take_turns_in_a_quota() {
    let mut world = World::new(&[size(8, 0)]);
    world.limit_cpus(1, 2);
    [(1, 1), (2, 1), (3, 2)].into_iter().for_each(|(claim, cpus)| world.open(claim, 1, size(cpus, 0), FLOOD));
    let had = world.run([1, 2, 3]);
    assert!(had.iter().all(|&slots| slots > 20), "{had:?}");
}

#[test]
fn a_service_takes_its_part_of_a_quota_from_its_users_jobs() {
    let mut world = World::new(&[size(8, 0)]);
    world.limit_cpus(1, 4);
    world.arrive(1, terms(1, CPU), FLOOD);
    world.arrive(2, ClaimTerms { class: Class::Service, ..terms(1, CPU) }, 3);
    assert_eq!([1, 2].map(|claim| world.slots(claim)), [1, 3]);
}

#[test]
fn room_in_a_quota_is_kept_for_a_job_that_must_wait_for_an_agent_too() {
    let mut world = World::new(&[size(8, 0), size(1, 0)]);
    let on_the_small = |user| ClaimTerms { on: vec!["name=1".parse().unwrap()], ..terms(user, CPU) };
    world.limit_cpus(1, 2);
    world.arrive(1, on_the_small(2), 1);
    world.arrive(2, terms(1, CPU), FLOOD);
    world.open_on(3, on_the_small(1), 1);
    assert_ne!(world.run([3]), [0]);
}

#[test]
fn a_claim_that_fits_nowhere_keeps_none_of_a_quota() {
    let mut world = World::new(&[size(2, 0); 2]);
    world.limit_cpus(1, 3);
    world.arrive(1, terms(1, size(3, 0)), 1);
    world.arrive(2, terms(1, CPU), FLOOD);
    assert_eq!(world.slots(2), 3);
}

#[test]
fn gpus_are_shared_by_their_own_count_and_within_their_own_quota() {
    let mut world = World::new(&[size(8, 0), with_gpus(size(16, 0), 4)]);
    [1, 2].into_iter().for_each(|user| world.arrive(user.into(), terms(user, with_gpus(CPU, 1)), FLOOD));
    assert_eq!([1, 2].map(|claim| world.slots(claim)), [2, 2]);
    world.set_user(1, |it| it.quota = quota("gpu", 1));
    world.arrive(3, terms(1, CPU), 10);
    assert_eq!([1, 2, 3].map(|claim| world.slots(claim)), [1, 3, 10]);
}

#[test]
fn an_agents_cpus_are_shared_out_while_a_task_waits_for_its_gpu() {
    let mut world = World::new(&[with_gpus(size(8, 0), 1)]);
    world.endless.push(1);
    [1, 2].into_iter().for_each(|claim| world.arrive(claim, terms(1, with_gpus(CPU, 1)), 1));
    world.arrive(3, terms(2, CPU), FLOOD);
    assert_eq!([2, 3].map(|claim| world.slots(claim)), [0, 6]);
    world.arrive(4, terms(3, CPU), FLOOD);
    assert_eq!([3, 4].map(|claim| world.slots(claim)), [4, 3]);
    world.endless.clear();
    world.allocator.on_claim_closed(ClaimId(1));
    world.settle();
    assert_eq!(world.slots(2), 1);
}

#[test]
fn preemptible_tasks_are_evicted_for_anothers_share_and_no_further() {
    let mut world = World::new(&[size(4, 0); 2]);
    world.endless.extend([1, 2]);
    world.arrive(1, preemptible(1), FLOOD);
    world.arrive(2, terms(2, CPU), FLOOD);
    assert_eq!([1, 2].map(|user| world.held_by(user)), [size(4, 0); 2]);
    assert!(world.evicted.iter().all(|&claim| claim == 1));
}

#[test]
fn a_starved_user_gets_the_slot_of_a_preemptible_task_before_any_other() {
    for agents in [&[size(2, 0)][..], &[size(1, 0); 2]] {
        let mut world = World::new(agents);
        world.endless.extend([1, 2]);
        world.arrive(1, terms(1, CPU), 1);
        world.arrive(2, preemptible(1), 1);
        world.arrive(3, terms(2, CPU), 1);
        assert_eq!((world.slots(3), &world.evicted[..]), (1, &[2][..]));
    }
}

#[test]
fn an_evicted_task_does_not_take_back_the_slot_that_it_would_lose_again() {
    let mut world = World::new(&[CPU]);
    world.arrive(1, preemptible(1), 1);
    world.arrive(2, terms(2, CPU), FLOOD);
    assert_eq!((world.run([1, 2]), &world.evicted[..]), ([0, 200], &[1][..]));
}

#[test]
fn no_task_is_evicted_for_its_own_user_nor_by_turns() {
    for latecomer in [ClaimTerms { priority: 9, ..terms(1, CPU) }, preemptible(2)] {
        let mut world = World::new(&[CPU]);
        world.endless.push(1);
        world.arrive(1, preemptible(1), FLOOD);
        world.arrive(2, latecomer, FLOOD);
        assert_eq!((world.slots(2), world.evicted.len()), (0, 0));
        assert_eq!(world.obstacle(2), Some(Obstacle::Turn));
    }
}

#[test]
fn a_user_who_may_no_longer_run_tasks_loses_all_at_once_and_gets_no_more() {
    let mut world = World::new(&[size(4, 0)]);
    world.endless.push(1);
    world.arrive(1, terms(1, CPU), FLOOD);
    world.set_user(1, |it| it.role = Role::Viewer);
    world.arrive(2, terms(1, CPU), FLOOD);
    assert!(world.leases.is_empty());
}

#[test]
fn a_new_unix_account_gets_new_leases() {
    let mut world = World::new(&[size(4, 0)]);
    world.arrive(1, terms(1, CPU), FLOOD);
    let old = *world.leases.keys().next().unwrap();
    world.set_user(1, |it| it.unix_user = "nobody".into());
    world.settle();
    assert!(world.slots(1) == 4 && !world.leases.contains_key(&old) && world.evicted.is_empty());
    assert!(world.leases.values().all(|it| it.order.account.as_ref().unwrap().unix_user == "nobody"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn floods_get_shares_by_weight_in_whatever_order_they_come(
        weights in prop::collection::vec(1..5u32, 2..4),
        agents in 1..4usize,
        is_preemptible: bool,
    ) {
        let mut world = World::new(&vec![size(weights.iter().sum(), 0); agents]);
        for (user, &weight) in (0..).zip(&weights) {
            world.set_user(user, |it| it.weight = weight);
            world.arrive(user.into(), ClaimTerms { is_preemptible, ..terms(user, CPU) }, FLOOD);
        }
        for (claim, weight) in (0..).zip(weights) {
            prop_assert_eq!(world.slots(claim), weight * agents as u32);
        }
    }

    #[test]
    fn no_quota_is_passed_no_firm_task_is_evicted_and_no_user_starves(
        jobs in prop::collection::vec((0..3u32, 1..4u32, 0..2u32, any::<bool>()), 1..6),
        most in 3..7u32,
    ) {
        let mut world = World::new(&[with_gpus(size(4, 0), 1), size(4, 0)]);
        world.limit_cpus(0, most);
        let mut unserved = Vec::new();
        for (claim, &(user, cpus, gpus, is_preemptible)) in (0..).zip(&jobs) {
            world.open_on(claim, ClaimTerms { is_preemptible, ..terms(user, with_gpus(size(cpus, 0), gpus)) }, FLOOD);
            unserved.push(claim);
            for _ in 0..100 {
                world.allocate();
                prop_assert!(MilliCpus::whole(most) >= world.held_by(0).milli_cpus);
                unserved.retain(|&claim| world.slots(claim) == 0);
                world.free(1);
            }
        }
        prop_assert!(world.evicted.iter().all(|&claim| jobs[claim as usize].3));
        // A job may wait behind other users if it is preemptible, or its user has a share through another.
        let is_contended = jobs.iter().any(|job| job.0 != jobs[0].0);
        for claim in unserved {
            let has_share = |(other, job): (u64, &(u32, _, _, _))| job.0 == jobs[claim as usize].0 && other < claim;
            prop_assert!(is_contended && (jobs[claim as usize].3 || (0..).zip(&jobs).any(has_share)), "claim {claim} starves");
        }
    }
}

/// Has a user hold that many cpus of agent 0 from an earlier session.
fn hold_from_before(world: &mut World, user: u32, cpus: u32) {
    let holding = Holding { user: name(user), class: Class::Batch, resources: CPU * cpus };
    world.allocator.on_holding(AgentId(0), holding);
}

#[test]
fn leases_of_an_earlier_stay_count_toward_a_quota_until_they_or_their_agent_are_gone() {
    let mut world = World::new(&[size(4, 0); 2]);
    world.limit_cpus(1, 3);
    world.allocator.set_recovering(true);
    world.arrive(1, ClaimTerms { on: vec!["name=1".parse().unwrap()], ..terms(1, CPU) }, FLOOD);
    assert_eq!((world.slots(1), world.obstacle(1)), (0, Some(Obstacle::Master)));
    world.allocator.set_recovering(false);
    for (inherited, granted) in [(3, 0), (2, 1)] {
        hold_from_before(&mut world, 1, inherited);
        world.settle();
        assert_eq!(world.slots(1), granted);
    }
    world.allocator.on_agent_lost(AgentId(0));
    world.settle();
    assert_eq!(world.slots(1), 3);
}

#[test]
fn leases_of_an_earlier_stay_count_toward_a_share() {
    let mut world = World::new(&[size(4, 0), size(8, 0)]);
    world.allocator.firm.set_occupied(AgentId(0), size(4, 0));
    hold_from_before(&mut world, 1, 4);
    [1, 2].into_iter().for_each(|user| world.arrive(user.into(), terms(user, CPU), FLOOD));
    assert_eq!([1, 2].map(|claim| world.slots(claim)), [2, 6]);
}

#[test]
fn a_job_from_before_a_quota_of_memory_waits_for_a_default_and_then_has_that() {
    let mut world = World::new(&[size(8, 100)]);
    world.arrive(1, terms(1, CPU), FLOOD);
    world.set_user(1, |it| it.quota = quota("mem", 30));
    world.settle();
    assert_eq!((world.slots(1), world.obstacle(1)), (0, Some(Obstacle::Quota)));
    world.set_user(1, |it| it.default_mem_bytes = 10);
    world.settle();
    assert_eq!(world.held_by(1), size(3, 30));
}
