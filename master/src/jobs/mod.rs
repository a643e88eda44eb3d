//! Detached jobs, which outlive their clients and the master. No I/O.
//!
//! [`records`] has the jobs and the [`marks`] of their tasks. [`feeds`] runs the unfinished ones on the shard's
//! dispatchers, as far as their [`gates`] allow, and [`recovery`] finds the tasks that an earlier start sent out.

pub(crate) mod feeds;
pub(crate) mod gates;
pub(crate) mod job;
pub(crate) mod marks;
mod patience;
pub(crate) mod positions;
pub(crate) mod records;
pub(crate) mod recovery;
