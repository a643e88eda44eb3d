//! Apache Mesos's v1 messages in JSON, and what they mean in kaon's terms. No I/O.
//!
//! The master's gateway speaks the [`scheduler`] API, an agent speaks the [`executor`] API, and the two tell each other
//! [`notes`]. What only a framework and its executors need to understand passes through as it came.

#![allow(missing_docs, reason = "the fields are Mesos's, under its names")]

mod bag;
pub mod executor;
mod json;
pub mod monitoring;
pub mod notes;
pub mod scheduler;
pub mod snapshot;
mod status;
mod task;
mod template;
pub mod transport;

pub use crate::bag::{Bag, Resource, Summary};
pub use crate::json::{Id, Raw, raw};
pub use crate::status::{Reason, Source, State, Status};
pub use crate::task::{ExecutorInfo, Parsed, TaskInfo, Uri};
pub use crate::template::Process;

/// The release of Mesos whose API this is. Clients want digits and dots.
pub const VERSION: &str = "1.11.0";
