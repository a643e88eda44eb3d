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
    /// Why it takes no more jobs, if etcd is nearly full.
    pub shortage: Option<String>,
}
