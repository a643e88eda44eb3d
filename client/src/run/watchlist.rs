//! The descriptors that a run waits for beside its connection.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

const EVENTS_AT_ONCE: usize = 64;

/// It becomes readable whenever one of them gets more to read, or more room. Clones share the list.
#[derive(Clone)]
pub(super) struct Watchlist(Arc<OwnedFd>);

impl Watchlist {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(epoll::create(CreateFlags::CLOEXEC)?)))
    }

    pub fn add_reader(&self, descriptor: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(self, descriptor, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?)
    }

    /// [`Self::acknowledge`] gives its `token`.
    pub fn add_writer(&self, descriptor: impl AsFd, token: u64) -> io::Result<()> {
        Ok(epoll::add(self, descriptor, EventData::new_u64(token), EventFlags::OUT | EventFlags::ET)?)
    }

    /// Closing a descriptor doesn't remove it while another process has the same file open.
    pub fn remove(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(self, descriptor);
    }

    /// Call it when this was readable. Returns the tokens of the writers that may go on.
    pub fn acknowledge(&self) -> impl Iterator<Item = u64> + use<> {
        let mut events = Vec::with_capacity(EVENTS_AT_ONCE);
        let _ = epoll::wait(self, rustix::buffer::spare_capacity(&mut events), Some(&Timespec::default()));
        events
            .into_iter()
            .filter(|event| !{ event.flags }.contains(EventFlags::IN))
            .map(|event| event.data.u64())
    }
}

impl AsFd for Watchlist {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
