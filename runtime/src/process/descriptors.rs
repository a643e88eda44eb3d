//! Shares out a daemon's descriptors, so that no number of connections leaves it without any for its own files.
//!
//! The kernel gives out the lowest free number. So a kind of connection that is kept only below some number leaves all
//! above that to others, and nothing has to be counted.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit};

/// How often a connection that waits for a descriptor tries again.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// What a connection is for. Each kind leaves some descriptors to the next, and the last to the daemon itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionPurpose {
    /// A client waits for an event, and could as well come back later.
    Waiting,
    /// A client does anything else.
    Client,
    /// It may be an agent's or an executor's, or is brief.
    Cluster,
}

impl ConnectionPurpose {
    /// Whether a connection for this may keep the descriptor.
    pub(crate) fn may_keep(self, socket: impl AsFd) -> bool {
        u64::try_from(socket.as_fd().as_raw_fd()).is_ok_and(|number| number < self.ceiling(limit()))
    }

    /// The same, after moving the socket to a lower number if that helps.
    pub(crate) fn try_to_keep(self, socket: &mut OwnedFd) -> bool {
        if self.may_keep(&socket) {
            return true;
        }
        match socket.try_clone() {
            Ok(lower) if self.may_keep(&lower) => {
                *socket = lower;
                true
            }
            _ => false,
        }
    }

    fn ceiling(self, limit: u64) -> u64 {
        let (own, for_cluster) = ((limit / 8).clamp(10, 1024), (limit / 8).clamp(6, 1024));
        match self {
            Self::Waiting => limit / 2,
            Self::Client => limit.saturating_sub(own + for_cluster),
            Self::Cluster => limit.saturating_sub(own),
        }
    }
}

/// This process's limit on open files.
pub(crate) fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises the limit on open files to its maximum. Returns the old limit, which tasks get: a high one breaks `select`.
pub fn raise_descriptor_limit() -> Option<u64> {
    let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nofile);
    if let Err(error) = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "can't raise the limit on open files");
    }
    current
}
