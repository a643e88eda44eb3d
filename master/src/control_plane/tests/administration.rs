//! Users and drains.

use kaon_schema::message::{Drain, RevokeUser};

use super::*;
use crate::allocator::AllocatorMail;

fn revoke(name: &str) -> ControlRequest {
    ControlRequest::User(RevokeUser { name: name.into() }.into())
}

fn drain(agent: &str) -> ControlRequest {
    ControlRequest::Drain(Drain { agent: agent.into(), lifts: false }.into())
}

#[test]
fn revoking_a_user_cancels_their_jobs_and_refuses_their_open_connections() {
    let mut master = PlaneFixture::new();
    master.run_job();
    let sent = master.request("admin", revoke("ann"));
    assert!(sent.has_kill());
    assert!(
        sent.to_allocator
            .iter()
            .any(|mail| matches!(mail, AllocatorMail::Users(users) if users.named("ann").is_none()))
    );
    master.plane.on_event(ClusterEvent::ClientLeft(CLIENT), &mut master.shard);
    assert_eq!(denial(master.request("ann", detached(1, Detach::default()))), Some(Denial::Forbidden));
}

#[test]
fn a_built_in_token_cannot_be_revoked() {
    assert_eq!(denial(PlaneFixture::new().request("admin", revoke("agent"))), Some(Denial::Conflict));
}

#[test]
fn a_drain_is_stored_before_the_allocator_hears_of_it() {
    let mut master = PlaneFixture::new();
    assert_eq!(denial(master.request("admin", drain("unknown"))), Some(Denial::NotFound));
    master.send("admin", drain("node"));
    assert!(master.turn().to_allocator.is_empty());
    assert!(matches!(
        master.settle().to_allocator[..],
        [AllocatorMail::Drained(_, true), AllocatorMail::Confirm(CLIENT)]
    ));
    assert!(master.restart().plane.drains.names.contains("node"));
}
