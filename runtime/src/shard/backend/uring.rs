//! The io_uring back end. This is all that kaon asks of glommio.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_lite::{AsyncRead, AsyncWrite};
use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};
use io_uring::{IoUring, Probe, opcode};
use rustix::process::Resource;
use rustix::thread::{MembarrierCommand, membarrier};

/// glommio refuses to start with less, whatever the kernel counts.
const LOCKED_BYTES: u64 = 512 << 10;
/// If its preemption timer fires between a poll of the ring and the first task, as it does for a thread that was
/// stopped or starved there, glommio goes to sleep with that task unrun. A shard yields by itself, and needs no timer.
const NEVER: Duration = Duration::from_secs(365 * 86_400);

/// glommio cancels its timers at every sleep, and the kernel looks for each among the polls of the ring's sockets.
pub const MAX_SOCKETS: usize = 256;

/// Why io_uring can't be used.
#[derive(Debug, thiserror::Error)]
pub enum UringError {
    /// The kernel or a seccomp filter refuses it.
    #[error("io_uring is forbidden or absent here: {0}")]
    Refused(io::Error),
    /// The limit on locked memory is only this many bytes.
    #[error("io_uring needs {} KiB of locked memory, and the limit is {} KiB", LOCKED_BYTES >> 10, .0 >> 10)]
    LockedMemory(u64),
    /// It lacks an operation that glommio needs.
    #[error("this kernel's io_uring is too old")]
    Old,
    /// Anything else.
    #[error("io_uring can't be set up: {0}")]
    Failed(io::Error),
}

impl UringError {
    /// What would make it work.
    pub fn hint(&self) -> &'static str {
        match self {
            Self::Refused(_) => "allow io_uring in the seccomp profile, and set kernel.io_uring_disabled=0",
            Self::LockedMemory(_) => "raise `ulimit -l` to 8192, or LimitMEMLOCK= to 8M",
            Self::Old => "upgrade to Linux 5.8 or later",
            Self::Failed(_) => "raise `ulimit -l` and `ulimit -n`",
        }
    }
}

/// Tries io_uring out. Where glommio finds it lacking, it panics or ends the process.
pub fn probe() -> Result<(), UringError> {
    let classify = |error: io::Error| match error.raw_os_error() {
        Some(libc::ENOSYS | libc::EPERM | libc::EACCES) => UringError::Refused(error),
        Some(libc::EINVAL) => UringError::Old,
        _ => UringError::Failed(error),
    };
    // A filter may forbid any one of the three system calls.
    let (ring, mut operations) = (IoUring::new(2).map_err(classify)?, Probe::new());
    ring.submitter().register_probe(&mut operations).map_err(classify)?;
    ring.submit().map_err(classify)?;
    // Operations are numbered by age, and this is the newest that glommio needs.
    if !operations.is_supported(opcode::Recv::CODE) {
        return Err(UringError::Old);
    }
    match rustix::process::getrlimit(Resource::Memlock).current {
        Some(limit) if limit < LOCKED_BYTES => Err(UringError::LockedMemory(limit)),
        _ => Ok(()),
    }
}

/// glommio registers for `membarrier`, which takes some 15 ms once there are threads.
pub fn prepare_process() {
    // Where it fails, glommio falls back by itself.
    let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
}

pub struct UringExecutor(LocalExecutor);

impl UringExecutor {
    pub fn new() -> Result<Self, UringError> {
        probe()?;
        // glommio's own pinning escapes the affinity mask, so the thread is pinned before it gets here. Its
        // buffers serve file I/O, which shards never do.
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
