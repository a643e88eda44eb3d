//! The Rust client of kaon. It needs no io_uring, and works from plain threads and from any async runtime.
//!
//! # Commands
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
//!
//! # Detached jobs
//!
//! ```no_run
//! use kaon_client::detached::Jobs;
//! use kaon_client::{Job, Options};
//!
//! let mut jobs = Jobs::connect(&Options::default())?;
//! let id = jobs.submit(Job::new(["make", "all"]), Some("nightly"))?;
//! println!("it {}", jobs.wait(id, None)?.state.word());
//! # Ok::<(), kaon_client::Error>(())
//! ```
//!
//! # Services and images
//!
//! ```no_run
//! use kaon_client::Options;
//! use kaon_client::images::{Images, Import};
//! use kaon_client::services::{Check, Probe, Service, Services};
//!
//! Images::connect(&Options::default())?.import(Import::open("web.tar".as_ref(), "web:2")?)?;
//! let mut web = Service::new("web", ["serve"]);
//! (web.image, web.instances, web.ports) = (Some("web:2".into()), Some(3), 1);
//! web.checks.push(Check::new(Probe::Http("/health".into())));
//! let mut services = Services::connect(&Options::default())?;
//! services.start(&web)?;
//! println!("it is {}", services.wait("web", None)?.state.word());
//! # Ok::<(), kaon_client::Error>(())
//! ```
//!
//! # Calls
//!
//! A [`Pool`] keeps a program of yours running on the agents, as [executors](executor), and sends it bytes.
//!
//! ```no_run
//! use kaon_client::{Client, Job, Options};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = Client::connect(&Options::default())?.into_pool(&Job::new(["/opt/bin/shout"]))?;
//! assert_eq!(pool.call("on a thread").wait()?, b"ON A THREAD");
//! assert_eq!(pool.call("in a task").await?, b"IN A TASK");
//! # Ok(()) }
//! ```

pub mod agents;
pub mod calls;
mod client;
pub mod detached;
pub mod embedded;
mod error;
pub mod executor;
mod feed;
mod fields;
mod holder;
pub mod images;
mod job;
pub mod json;
mod line;
mod peers;
mod pool;
mod rest;
mod result;
mod run;
mod scheduler;
pub mod services;
mod stdin;
pub mod trace;
pub mod users;
pub mod values;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use kaon_schema::message::{
    AgentInfo, AgentState, Denial, Dependency, Isolation, JobInfo, JobState, Obstacle, Reason, Unfit,
};
pub use kaon_schema::{
    Chunk, Constraint, JobId, Kind, MilliCpus, Named, Outcome, Range, Report, Resources, Row, Stream,
    TaskState, limits,
};

pub use crate::calls::{Blob, CallError};
pub use crate::client::{Client, Options};
pub use crate::error::Error;
pub use crate::holder::Traffic;
pub use crate::job::{
    BadJob, Dialect, Inputs, Job, OutputFiles, Param, Preview, ScriptBinder, Source, Tasks, Variable, Volume,
    fold_name, shell_operator,
};
pub use crate::line::{Line, Pause};
pub use crate::pool::{Call, Pool};
pub use crate::rest::Rest;
pub use crate::result::TaskResult;
pub use crate::run::{Event, Remote, Run};

/// A caller's panic, in a waker or in a misuse that is checked first, leaves what is locked whole.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
