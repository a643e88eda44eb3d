//! This process's cpus, threads, descriptors and attributes.

pub(crate) mod adaptive_yield;
pub mod attributes;
pub(crate) mod blocking;
pub(crate) mod busy_poll;
pub mod cores;
#[cfg(feature = "shards")]
pub(crate) mod descriptors;
#[cfg(feature = "shards")]
pub(crate) mod pause;
pub(crate) mod spin_wait;
pub(crate) mod threads;
