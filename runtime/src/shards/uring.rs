//! The io_uring back end: an executor, a stream and a timer. This is all that kaon asks of glommio.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::thread::{MembarrierCommand, membarrier};

/// Call first in `main`. glommio registers for `membarrier`, which takes some 15 ms once there are threads.
pub fn prepare_process() {
    // glommio catches a waker's panic, which would leave a shard running on half-changed state.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    // Where it fails, glommio falls back by itself.
    let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
}

/// If its preemption timer fires between a poll of the ring and the first task, as it does for a thread that was
/// stopped or starved there, glommio goes to sleep with that task unrun. A shard yields by itself, and needs no timer.
const NEVER: Duration = Duration::from_secs(365 * 86_400);

pub(super) struct Executor(LocalExecutor);

impl Executor {
    pub fn new() -> io::Result<Self> {
        // glommio's own pinning escapes the affinity mask, so the thread is pinned before it gets here. Its
        // buffers serve file I/O, which shards never do.
        let builder = LocalExecutorBuilder::new(Placement::Unbound).io_memory(64 << 10).preempt_timer(NEVER);
        Ok(Self(builder.make()?))
    }

    pub fn run(&self, future: impl Future<Output = ()>) {
        self.0.run(future);
    }
}

/// Runs a future beside the shard's turns. It must not hold the core for long.
pub(super) fn spawn(future: impl Future<Output = ()> + 'static) {
    glommio::spawn_local(future).detach();
}

/// Any stream socket: glommio only polls, sends and receives on it, which is the same for TCP.
pub(super) type Stream = glommio::net::UnixStream;

#[allow(unsafe_code)]
pub(super) fn stream(socket: OwnedFd) -> Stream {
    // SAFETY: the descriptor is open, and its ownership passes to the stream.
    unsafe { Stream::from_raw_fd(socket.into_raw_fd()) }
}

/// A stream whose socket can also be used without the ring.
pub(super) struct Socket {
    pub stream: Stream,
    fd: RawFd,
}

impl Socket {
    pub fn new(socket: OwnedFd) -> Self {
        Self { fd: socket.as_raw_fd(), stream: stream(socket) }
    }
}

impl AsFd for Socket {
    #[allow(unsafe_code)]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the stream owns the descriptor, and lives as long as this does.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

pub(super) struct Timer(glommio::timer::Timer);

impl Timer {
    pub fn at(deadline: Instant) -> Self {
        Self(glommio::timer::Timer::new(deadline.saturating_duration_since(Instant::now())))
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(context).map(drop)
    }
}
