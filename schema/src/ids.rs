//! Identifiers. All are counters.

use crate::pack::number;

/// The master's shard that has the store, and so every detached job.
pub const STORE_SHARD: u32 = 0;

number! {
    /// One job.
    JobId
}

number! {
    /// One session of an agent in the cluster. An agent that rejoins gets a new one.
    AgentId
}

number! {
    /// One dispatcher's standing request for slots of one size.
    ClaimId
}

number! {
    /// Some slots on one agent. Counted under the master's epoch, so no two starts of a master share one.
    LeaseId
}

number! {
    /// One item of an agent, such as a GPU, for as long as any lease has a share of it. It is the id of the first such
    /// lease, and 0 in a lease that has no share.
    SharedItemId
}

impl LeaseId {
    /// The first lease of an epoch.
    pub fn first_of(epoch: u32) -> Self {
        Self(u64::from(epoch) << 44)
    }
}

/// Whether an agent may have this name. It goes into file names, variables, logs and tables.
pub fn is_agent_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=crate::limits::NAME_BYTES).contains(&name.len()) && name.bytes().all(allowed)
}

/// The master shard that an agent of this name joins, modulo their number: the 32-bit FNV-1a hash of the name.
pub fn home_shard(name: &str) -> u32 {
    name.bytes().fold(0x811c_9dc5, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
