//! The executor on epoll: a runtime of tokio's that stays on one thread.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use rustix::net::{RecvFlags, SendFlags};
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};

pub struct EpollExecutor(LocalRuntime);

impl EpollExecutor {
    pub fn new() -> io::Result<Self> {
        Builder::new_current_thread().enable_io().enable_time().build_local(LocalOptions::default()).map(Self)
    }

    pub fn run(&self, future: impl Future<Output = ()> + 'static) {
        self.0.block_on(future);
    }
}

pub fn spawn(future: impl Future<Output = ()> + 'static) {
    tokio::task::spawn_local(future);
}

pub async fn sleep_until(deadline: Instant) {
    tokio::time::sleep_until(deadline.into()).await;
}

pub struct EpollStream {
    /// Made at the first use, so that a failure ends this one connection. It is dropped ahead of the socket.
    watch: Option<AsyncFd<RawFd>>,
    socket: OwnedFd,
}

impl EpollStream {
    pub fn new(socket: OwnedFd) -> Self {
        Self { watch: None, socket }
    }

    pub fn poll_read(&mut self, context: &mut Context<'_>, out: &mut [u8]) -> Poll<io::Result<usize>> {
        let (watch, socket) = self.watched()?;
        loop {
            let receive = |_: &_| Ok(rustix::net::recv(socket, &mut *out, RecvFlags::DONTWAIT)?.0);
            if let Ok(received) = ready!(watch.poll_read_ready(context))?.try_io(receive) {
                return Poll::Ready(received);
            }
        }
    }

    pub fn poll_write(&mut self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let (watch, socket) = self.watched()?;
        loop {
            let send =
                |_: &_| Ok(rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?);
            if let Ok(sent) = ready!(watch.poll_write_ready(context))?.try_io(send) {
                return Poll::Ready(sent);
            }
        }
    }

    #[allow(unsafe_code)]
    fn watched(&mut self) -> io::Result<(&AsyncFd<RawFd>, &OwnedFd)> {
        let watch = match &mut self.watch {
            Some(watch) => watch,
            // SAFETY: the socket is never replaced, and outlives its watch.
            unwatched => unwatched.insert(unsafe { AsyncFd::register(self.socket.as_raw_fd()) }?),
        };
        Ok((watch, &self.socket))
    }
}

impl AsFd for EpollStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
