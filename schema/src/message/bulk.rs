//! Leases of any amount, and what their holder says to an agent.

use super::{Account, Class};
use crate::pack::table;
use crate::{ClaimId, Resources};

table! {
    /// Changes a bulk lease, which holds any amount of resources and is not divided into slots. Only what no task uses is taken away.
    ResizeBulk, ResizeBulkArgs {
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
    /// Between an agent and the master's first shard: a part of a message between their extensions, which the core doesn't read.
    Tunnel, TunnelArgs {
        bytes: Vec<u8>,
        last: bool,
    }
}
