//! The executor on io_uring. This is all that kaon asks of glommio.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_lite::{AsyncRead, AsyncWrite};
use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::shard::backend::choice::{UringError, probe_uring};

/// If its preemption timer fires between a poll of the ring and the first task, as it does for a thread that was
/// stopped or starved there, glommio goes to sleep with that task unrun. No task here runs for long.
const NEVER: Duration = Duration::from_secs(365 * 86_400);

/// glommio registers for `membarrier`, which takes some 15 ms once there are threads.
pub fn prepare_process() {
    // Where it fails, glommio falls back by itself.
    let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
}

pub struct UringExecutor(LocalExecutor);

impl UringExecutor {
    pub fn new() -> Result<Self, UringError> {
        // Where glommio finds io_uring lacking, it panics or ends the process.
        probe_uring()?;
        // Its buffers serve file I/O, of which there is none here.
        let builder = LocalExecutorBuilder::new(Placement::Unbound).io_memory(64 << 10).preempt_timer(NEVER);
        builder.make().map(Self).map_err(|error| UringError::Failed(error.into()))
    }

    pub fn run(&self, future: impl Future<Output = ()>) {
        self.0.run(future);
    }
}

pub fn spawn(future: impl Future<Output = ()> + 'static) {
    glommio::spawn_local(future).detach();
}

pub async fn sleep_until(deadline: Instant) {
    glommio::timer::Timer::new(deadline.saturating_duration_since(Instant::now())).await;
}

pub struct UringStream {
    /// glommio only polls, sends and receives on it, which is the same for TCP.
    stream: glommio::net::UnixStream,
    fd: RawFd,
}

impl UringStream {
    #[allow(unsafe_code)]
    pub fn new(socket: OwnedFd) -> Self {
        let fd = socket.as_raw_fd();
        // SAFETY: the descriptor is open, and its ownership passes to the stream.
        Self { fd, stream: unsafe { FromRawFd::from_raw_fd(socket.into_raw_fd()) } }
    }

    pub fn poll_read(&mut self, context: &mut Context<'_>, out: &mut [u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_read(context, out)
    }

    pub fn poll_write(&mut self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }
}

impl AsFd for UringStream {
    #[allow(unsafe_code)]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the stream owns the descriptor, and lives as long as this does.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}
