//! Asks threads that wait for sockets to stop, and to give back what they were working on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

/// It is readable while it is set.
pub struct PauseFlag {
    is_set: AtomicBool,
    event: OwnedFd,
}

impl PauseFlag {
    /// One that isn't set.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            is_set: AtomicBool::new(false),
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    /// Asks for a pause.
    pub fn set(&self) {
        self.is_set.store(true, Ordering::Release);
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// Ends the pause.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.is_set.store(false, Ordering::Release);
    }

    /// Whether a pause is asked for.
    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    /// Sleeps until the socket is readable, and returns true, or until a pause is asked for.
    pub fn wait_for(&self, socket: impl AsFd) -> bool {
        let mut polled = [PollFd::new(&socket, PollFlags::IN), PollFd::new(self, PollFlags::IN)];
        while poll(&mut polled, None) == Err(rustix::io::Errno::INTR) {}
        !self.is_set()
    }
}

impl AsFd for PauseFlag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// A thread that works on a `T` until it is paused. If this is dropped, it goes on for the rest of the process's life.
pub struct PausableThread<T> {
    flag: Arc<PauseFlag>,
    thread: JoinHandle<T>,
}

impl<T: Send + 'static> PausableThread<T> {
    /// `body` must return soon after the flag is set.
    pub fn spawn(name: &str, body: impl FnOnce(&PauseFlag) -> T + Send + 'static) -> io::Result<Self> {
        let flag = Arc::new(PauseFlag::new()?);
        let threads_flag = flag.clone();
        Ok(Self {
            flag,
            thread: thread::Builder::new().name(name.into()).spawn(move || body(&threads_flag))?,
        })
    }

    /// Ends the thread, and returns what it had.
    pub fn pause(self) -> T {
        self.flag.set();
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
