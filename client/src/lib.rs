//! The Rust client of kaon. It needs no io_uring and no async runtime.
//!
//! ```no_run
//! use kaon_client::{Client, Event, Job, Options, Tasks};
//!
//! let mut client = Client::connect(&Options::default())?;
//! let mut job = Job::new(["echo", "hello", "{index}"]);
//! job.tasks = Tasks::count(1000);
//! let mut run = client.run(job)?;
//! while let Some(event) = run.next_event()? {
//!     if let Event::Finished(result) = event {
//!         println!("task {} {}", result.report.index, result.state().word());
//!     }
//! }
//! # Ok::<(), kaon_client::Error>(())
//! ```

mod client;
pub mod embedded;
mod error;
mod feed;
mod job;
mod rest;
mod result;
mod run;

pub use kaon_schema::message::{AgentInfo, AgentState};
pub use kaon_schema::{Chunk, JobId, MilliCpus, Outcome, Range, Report, Resources, Stream};

pub use crate::client::{Client, Options};
pub use crate::error::Error;
pub use crate::job::{BadJob, Inputs, Job, Tasks, Variable};
pub use crate::rest::Rest;
pub use crate::result::{TaskResult, TaskState};
pub use crate::run::{Event, Remote, Run};
