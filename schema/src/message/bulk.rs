//! Leases of any amount, and what their holder says to an agent.

use super::{Account, Class};
use crate::pack::table;
use crate::{ClaimId, Resources};

table! {
    /// Changes a bulk claim's lease on an agent, which has no slots, but any amount. Only what no task uses is taken away.
    Allot, AllotArgs {
        epoch: u32,
        incarnation: u64,
        claim: ClaimId,
        class: Class,
        account: Account,
        more: Resources,
        less: Resources,
    }
}

table! {
    /// Between an agent and the master's first shard: a part of a JSON list of notes about Mesos frameworks.
    Tunnel, TunnelArgs {
        bytes: Vec<u8>,
        last: bool,
    }
}
