//! The agents of the cluster: who may join, which are there, and which are drained.

pub(crate) mod agent_index;
pub(crate) mod agent_table;
pub(crate) mod drains;
pub(crate) mod membership;
