//! The async executor that serves HTTP: glommio's where io_uring can be set up, and tokio's elsewhere. Each gives
//! tasks, a stream and a timer, and nothing outside this module knows which it has.

mod epoll;
mod uring;

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_lite::{AsyncRead, AsyncWrite};

use crate::shard::backend::choice::{self, BackendError};

/// Call first in `main`, before there are threads.
pub fn prepare_process() {
    // Both executors catch panics, which would leave a daemon running on half-changed state.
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

pub(crate) enum AsyncExecutor {
    Uring(uring::UringExecutor),
    Epoll(epoll::EpollExecutor),
}

impl AsyncExecutor {
    /// Makes an executor for the calling thread.
    pub fn new() -> Result<Self, BackendError> {
        choice::choose(
            || uring::UringExecutor::new().map(Self::Uring),
            || epoll::EpollExecutor::new().map(Self::Epoll),
        )
    }

    pub fn run(&self, future: impl Future<Output = ()> + 'static) {
        IS_ON_EPOLL.set(matches!(self, Self::Epoll(_)));
        match self {
            Self::Uring(executor) => executor.run(future),
            Self::Epoll(executor) => executor.run(future),
        }
    }
}

/// Runs a future on the calling thread's executor.
pub(crate) fn spawn(future: impl Future<Output = ()> + 'static) {
    if IS_ON_EPOLL.get() { epoll::spawn(future) } else { uring::spawn(future) }
}

pub(crate) async fn sleep_until(deadline: Instant) {
    if IS_ON_EPOLL.get() { epoll::sleep_until(deadline).await } else { uring::sleep_until(deadline).await }
}

/// Any stream socket, on the calling thread's executor.
pub(crate) enum AsyncStream {
    Uring(uring::UringStream),
    Epoll(epoll::EpollStream),
}

impl AsyncStream {
    pub fn new(socket: OwnedFd) -> Self {
        if IS_ON_EPOLL.get() {
            Self::Epoll(epoll::EpollStream::new(socket))
        } else {
            Self::Uring(uring::UringStream::new(socket))
        }
    }
}

/// The socket can also be used directly, bypassing the back end.
impl AsFd for AsyncStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Uring(stream) => stream.as_fd(),
            Self::Epoll(stream) => stream.as_fd(),
        }
    }
}

impl AsyncRead for AsyncStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut [u8]) -> Poll<io::Result<usize>> {
        match self.get_mut() {
            Self::Uring(stream) => stream.poll_read(context, out),
            Self::Epoll(stream) => stream.poll_read(context, out),
        }
    }
}

impl AsyncWrite for AsyncStream {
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
