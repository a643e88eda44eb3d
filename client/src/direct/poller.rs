//! Waits on a direct client's sockets: the master's, the agents', the executors', and a mailbox for the results of dials.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use kaon_runtime::{DialError, Link, Sender};
use kaon_schema::{AgentId, LeaseId};
use rustix::event::{Timespec, epoll};

/// The epoll tokens. Every other token is an agent's id.
pub(super) const MASTER: u64 = u64::MAX;
pub(super) const MAILBOX: u64 = u64::MAX - 1;
/// The token of an executor's wake socket is its descriptor, counted from the start of these.
pub(super) const WAKE_SOCKETS: Range<u64> = u64::MAX - (1 << 32)..MAILBOX;

/// What a dialing thread sends back.
pub(super) enum DialResult {
    /// The outcome of a dial, and the lease whose secret it showed.
    Agent(AgentId, LeaseId, Result<Link, DialError>),
    /// The outcome of dialing again, with the secret of this session.
    Resumed(AgentId, String, Option<Link>),
    Master(Link),
}

/// Waits on a holder's sockets without borrowing the holder, so that another thread may use that meanwhile.
#[derive(Clone)]
pub(crate) struct SocketPoller {
    pub(super) epoll: Arc<OwnedFd>,
    pub(super) waker: Sender<DialResult>,
    /// A copy of the mailbox's descriptor. Were the last one closed, epoll would forget that it has been woken.
    pub(super) _mailbox: Arc<OwnedFd>,
}

/// The sockets that a wait has found ready.
#[derive(Default)]
pub(crate) struct ReadySockets(Vec<epoll::Event>);

impl SocketPoller {
    /// A signal ends the wait early.
    pub fn wait(&self, time: Duration) -> ReadySockets {
        let (mut events, timeout) = (Vec::with_capacity(32), Timespec::try_from(time).ok());
        let _ = epoll::wait(&*self.epoll, rustix::buffer::spare_capacity(&mut events), timeout.as_ref());
        ReadySockets(events)
    }

    /// Ends the present wait, or the next.
    pub fn wake(&self) {
        self.waker.wake();
    }
}

impl ReadySockets {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_master(&self) -> bool {
        self.tokens().any(|token| token == MASTER)
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|event| { event.data }.u64())
    }
}
