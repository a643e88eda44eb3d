//! Leases of any amount, and what their holder says to an agent.

use super::{Account, Class};
use crate::pack::table;
use crate::{ClaimId, Resources};

table! {
    /// Resizes a bulk lease, which holds any amount of resources and is not divided into slots. Only resources that
    /// no task uses are taken away.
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
    /// Carries part of a message between an agent's extension and the extension on the master's shard 0. Only the
    /// extensions read it.
    Tunnel, TunnelArgs {
        bytes: Vec<u8>,
        last: bool,
    }
}
