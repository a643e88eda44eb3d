//! The agents that are in the cluster.

pub(crate) mod guests;
pub(crate) mod membership;
pub(crate) mod roster;
