//! Whoever holds leases on a shard, and fills them with tasks.

pub(crate) mod direct;
pub(crate) mod dispatchers;
pub(crate) mod wait_notice;
