//! How kaon times commands, and the statistics of its benchmarks.
//!
//! A client sends a [`Plan`] to the [`runner`] on an agent, and gets a [`Record`] of raw measurements back.

pub mod flame;
mod plan;
mod record;
pub mod runner;
pub mod statistics;

pub use crate::plan::{Contender, Plan};
pub use crate::record::{Environment, Record, Series};
pub use crate::statistics::{Estimate, Samples};

/// The version of plans and records. A client and an agent must have the same.
pub const VERSION: u32 = 1;
