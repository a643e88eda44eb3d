//! The agents that are in the cluster.

pub(crate) mod agent_table;
pub(crate) mod guests;
pub(crate) mod membership;
