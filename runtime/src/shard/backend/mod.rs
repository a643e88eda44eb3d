//! What a shard waits with: io_uring where it can be set up, and epoll elsewhere. Each gives an executor, a stream and
//! a timer, and nothing outside this module knows which it has.

mod epoll;
mod uring;

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::{LazyLock, Once};
use std::task::{Context, Poll};
use std::time::Instant;

use futures_lite::{AsyncRead, AsyncWrite};

pub use self::uring::{UringError, probe as probe_uring};

/// The variable that forces a back end.
const BACKEND_VARIABLE: &str = "KAON_IO";

/// A shard can't get a back end.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    /// The variable has this unknown value.
    #[error("{BACKEND_VARIABLE} can't be `{0}`\n  hint: give uring or epoll, or unset it")]
    Unknown(String),
    /// The variable forces io_uring, which doesn't work.
    #[error("{BACKEND_VARIABLE} asks for io_uring, and {0}\n  hint: unset {BACKEND_VARIABLE} to run on epoll, or {hint}", hint = .0.hint())]
    Uring(UringError),
    /// Not even epoll works.
    #[error("can't set up epoll: {0}\n  hint: raise the limit on open files, `ulimit -n`")]
    Epoll(io::Error),
}

/// Call first in `main`, before there are threads.
pub fn prepare_process() {
    // Both executors catch panics, which would leave a shard running on half-changed state.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    uring::prepare_process();
}

thread_local! {
    static IS_ON_EPOLL: Cell<bool> = const { Cell::new(false) };
}

pub(crate) enum ShardExecutor {
    Uring(uring::UringExecutor),
    Epoll(epoll::EpollExecutor),
}

impl ShardExecutor {
    /// Makes an executor for the calling thread. Locked memory can run out at any shard, so each chooses for itself.
    pub fn new() -> Result<Self, BackendError> {
        static LOGGED: Once = Once::new();
        match &*std::env::var_os(BACKEND_VARIABLE).unwrap_or_default().to_string_lossy() {
            "" => uring::UringExecutor::new().map(Self::Uring).or_else(|why| {
                LOGGED.call_once(|| tracing::info!("running on epoll, since {why}"));
                Self::epoll()
            }),
            "uring" => uring::UringExecutor::new().map(Self::Uring).map_err(BackendError::Uring),
            "epoll" => {
                LOGGED.call_once(|| tracing::info!("running on epoll, since {BACKEND_VARIABLE} asks for it"));
                Self::epoll()
            }
            other => Err(BackendError::Unknown(other.into())),
        }
    }

    pub fn epoll() -> Result<Self, BackendError> {
        epoll::EpollExecutor::new().map(Self::Epoll).map_err(BackendError::Epoll)
    }

    pub fn run(&self, future: impl Future<Output = ()> + 'static) {
        IS_ON_EPOLL.set(matches!(self, Self::Epoll(_)));
        match self {
            Self::Uring(executor) => executor.run(future),
            Self::Epoll(executor) => executor.run(future),
        }
    }
}

/// Whether the calling shard would be better off on epoll, with this many sockets.
pub(crate) fn has_too_many_sockets(sockets: usize) -> bool {
    static IS_FREE_TO_CHOOSE: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os(BACKEND_VARIABLE).unwrap_or_default().is_empty());
    sockets > uring::MAX_SOCKETS && !IS_ON_EPOLL.get() && *IS_FREE_TO_CHOOSE
}

/// Runs a future beside the shard's turns. It must not hold the core for long.
pub(crate) fn spawn(future: impl Future<Output = ()> + 'static) {
    if IS_ON_EPOLL.get() { epoll::spawn(future) } else { uring::spawn(future) }
}

pub(crate) async fn sleep_until(deadline: Instant) {
    if IS_ON_EPOLL.get() { epoll::sleep_until(deadline).await } else { uring::sleep_until(deadline).await }
}

/// Any stream socket, on the calling shard.
pub(crate) enum ShardStream {
    Uring(uring::UringStream),
    Epoll(epoll::EpollStream),
}

impl ShardStream {
    pub fn new(socket: OwnedFd) -> Self {
        if IS_ON_EPOLL.get() {
            Self::Epoll(epoll::EpollStream::new(socket))
        } else {
            Self::Uring(uring::UringStream::new(socket))
        }
    }
}

/// The socket can also be used directly, bypassing the back end.
impl AsFd for ShardStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Uring(stream) => stream.as_fd(),
            Self::Epoll(stream) => stream.as_fd(),
        }
    }
}

impl AsyncRead for ShardStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut [u8]) -> Poll<io::Result<usize>> {
        match self.get_mut() {
            Self::Uring(stream) => stream.poll_read(context, out),
            Self::Epoll(stream) => stream.poll_read(context, out),
        }
    }
}

impl AsyncWrite for ShardStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match self.get_mut() {
            Self::Uring(stream) => stream.poll_write(context, bytes),
            Self::Epoll(stream) => stream.poll_write(context, bytes),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(&*self, rustix::net::Shutdown::Write)?))
    }
}
