//! Bulk leases, beside those in slots.

use super::*;
use crate::allocator::Bulk;

const BULK: ClaimId = ClaimId(9);
const AGENT: AgentId = AgentId(0);

fn with_bulk_claim(total: Resources) -> World {
    let mut world = World::new(&[total]);
    world.open_on(BULK.0, ClaimTerms::bulk(UserId::of(&name(0)), 0, Class::Batch), u32::MAX);
    world
}

/// What the bulk lease gains until all is at rest.
fn gain(world: &mut World) -> Resources {
    world.settle();
    world.allocator.take_bulk_resizes().iter().fold(Resources::NONE, |sum, (_, resize)| sum + resize.more)
}

#[test]
fn it_gets_all_that_is_free_and_hears_when_another_waits() {
    let mut world = with_bulk_claim(size(4, 100));
    assert_eq!((gain(&mut world), world.allocator.waiting().beside_bulk[0]), (size(4, 100), false));
    world.open(1, 1, size(1, 10), 1);
    assert_eq!(gain(&mut world), Resources::NONE);
    assert_eq!((world.slots(1), world.allocator.waiting().beside_bulk[0]), (0, true));
    world.allocator.on_bulk(BULK, AGENT, Bulk::Release(size(4, 100)));
    assert_eq!((gain(&mut world), world.slots(1)), (size(3, 90), 1));
}

#[test]
fn a_refusal_lasts_until_more_is_free() {
    let mut world = World::new(&[size(4, 0)]);
    world.open_as(Class::Service, 1, 1, size(1, 0), 1);
    world.open_on(BULK.0, ClaimTerms::bulk(UserId::of(&name(0)), 0, Class::Batch), u32::MAX);
    assert_eq!(gain(&mut world), size(3, 0));
    world.allocator.on_bulk(BULK, AGENT, Bulk::Refuse(Some(size(3, 0))));
    world.allocator.on_bulk(BULK, AGENT, Bulk::Release(size(3, 0)));
    assert_eq!(gain(&mut world), Resources::NONE);
    world.may_shrink_services = true;
    world.allocator.on_claim_closed(ClaimId(1));
    assert_eq!(gain(&mut world), size(4, 0));
}

#[test]
fn a_quota_caps_it_and_its_end_frees_all() {
    let mut world = with_bulk_claim(size(4, 0));
    world.set_user(0, |user| user.quota = quota("cpus", 1500));
    assert_eq!(gain(&mut world).milli_cpus, MilliCpus(1500));
    world.allocator.on_claim_closed(BULK);
    assert_eq!((gain(&mut world), world.allocator.leased(AGENT)), Default::default());
}

#[test]
fn revocable_slots_lie_over_what_it_only_offers() {
    let mut world = with_bulk_claim(size(4, 0));
    assert_eq!(gain(&mut world), size(4, 0));
    world.open_as(Class::Revocable, 1, 1, size(1, 0), 9);
    for used in [0, 3, 1] {
        world.allocator.on_slack(AGENT, Slack { used_in_bulk: size(used, 0), ..Slack::default() });
        world.settle();
        assert_eq!(world.slots(1), 4 - used);
    }
}
