//! How the client commands reach a cluster, and check that its agents suit a job.

pub mod agent_checks;
pub mod connect;
pub mod enforcement;
