//! What can go wrong for a client.

use std::io;
use std::path::PathBuf;

use kaon_runtime::{AccessError, DialError, LinkError};

use crate::{BadJob, Denial};

/// Why a client can't do what it was asked.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Job(#[from] BadJob),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error("no cluster is configured")]
    NoCluster,
    #[error(
        "this process is in no task that may reach its cluster: KAON_LEASE or KAON_LEASE_MASTER is missing or damaged"
    )]
    NoLease,
    #[error("KAON_NO_LOCAL forbids an embedded cluster")]
    LocalForbidden,
    #[error("can't use the cluster that {} names\n  {cause}", access.display())]
    Unreachable { access: PathBuf, cause: Box<DialError> },
    #[error("can't start an embedded cluster with {}: {cause}", program.display())]
    Embedded { program: PathBuf, cause: LinkError },
    #[error("{}", link_ended(.0))]
    Link(#[from] LinkError),
    #[error("{message}")]
    Denied { kind: Denial, message: String },
    #[error(transparent)]
    Input(io::Error),
    #[error("can't pass stdin on to the task: {0}")]
    Stdin(io::Error),
    #[error("the request was abandoned, and may or may not have taken effect")]
    Interrupted,
    #[error("this process is out of threads or descriptors: {0}")]
    Exhausted(io::Error),
}

impl Error {
    /// What to do when a master is [unreachable](Self::Unreachable) because it doesn't let the client in.
    pub const HINT_FOR_REFUSAL: &str =
        "ask an admin for a new access file, or use the access.toml that this master wrote";
}

fn link_ended(cause: &LinkError) -> String {
    match cause {
        LinkError::Refused(why) => format!("the master refuses: {why}"),
        other => format!("lost the master: {other}"),
    }
}
