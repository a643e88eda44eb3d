//! Slots that have a share of one GPU. The model agents check that no item is over-committed.

use kaon_schema::SharedItemId;
use kaon_schema::message::FormerLease;

use super::*;

fn share(thousandths: u64) -> Resources {
    with_gpus(size(1, 0), MilliItems(thousandths))
}

#[test]
fn shares_fill_each_gpu_and_never_span_two() {
    for (thousandths, slots) in [(250, 8), (333, 6), (334, 4), (600, 2), (1, 2000)] {
        let mut world = World::new(&[with_gpus(size(9999, 0), 2)]);
        world.open(1, 1, share(thousandths), 9999);
        world.settle();
        assert_eq!((world.slots(1), world.leases.len()), (slots, 2));
    }
}

#[test]
fn different_jobs_share_one_gpu_and_leave_the_other_whole() {
    let mut world = World::new(&[with_gpus(size(9, 0), 2)]);
    for (claim, thousandths) in [(1, 500), (2, 250), (3, 250), (4, 1000)] {
        world.open(claim, claim as u32 % 2, share(thousandths), 1);
        world.settle();
    }
    assert_eq!([1, 2, 3, 4].map(|claim| world.slots(claim)), [1; 4]);
}

#[test]
fn a_whole_gpu_is_cleared_of_a_stream_of_shares() {
    let mut world = World::new(&[with_gpus(size(9, 0), 2)]);
    world.open(1, 1, share(250), 1000);
    world.settle();
    world.open(2, 2, share(1000), 1);
    world.settle();
    assert_eq!((world.slots(1), world.slots(2)), (4, 1));
}

#[test]
fn shares_count_exactly_toward_a_quota() {
    let mut world = World::new(&[with_gpus(size(9, 0), 2)]);
    world.set_user(1, |user| user.quota = quota("gpu", 1));
    world.open(1, 1, share(300), 9);
    world.settle();
    assert_eq!(world.slots(1), 3);
}

#[test]
fn the_rest_of_a_gpu_that_is_shared_from_before_the_masters_start_is_leased() {
    let (mut world, agent, total) = (World::new(&[]), AgentId(0), with_gpus(size(9, 0), 1));
    world.agents.insert(agent, total);
    world.allocator.on_agent_joined(agent, 0, &AgentInfo { resources: total, ..AgentInfo::default() });
    world.allocator.await_former_leases(agent);
    let former =
        FormerLease { slot: share(250), slots: 1, shared_item: SharedItemId(5), ..FormerLease::default() };
    world.allocator.on_former_leases(agent, vec![former]);
    world.allocator.on_vacant(agent, total - share(250));
    world.open(1, 1, share(250), 9);
    world.settle();
    assert_eq!(world.slots(1), 3);
    assert!(world.leases.values().all(|it| it.order.shared_item == SharedItemId(5)));
}
