//! The state of the election, as a leader's shards know it.

use std::time::Instant;

use kaon_schema::message::Masters;

/// What a leader's shards know of its leadership.
#[derive(PartialEq)]
pub struct Term {
    /// What it tells its peers.
    pub masters: Masters,
    /// Until then, no other master can be elected.
    pub sure_until: Instant,
    /// Until then, what it knows is current: no other can be elected, or every standby has just said that none has been.
    pub current_until: Instant,
    /// Why it can't reach etcd, if it can't.
    pub outage: Option<String>,
    /// Why it takes no more jobs, if etcd is nearly full.
    pub shortage: Option<String>,
}
