//! The old name of `kaon_stats`.

// TEMPORARY
pub use kaon_stats::{self as statistics, Estimate, Samples, flame};
