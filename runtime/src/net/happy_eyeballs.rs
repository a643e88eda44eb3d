//! Happy eyeballs (RFC 8305): tries a daemon's addresses in order, without waiting long for one that is silent.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::dial::GREETING_TIMEOUT;
use super::link::Link;
use super::wire::LinkError;

/// How long an address has to connect, before the next is tried as well.
const CONNECT_HEAD_START: Duration = Duration::from_millis(100);
/// How long it then has to reply, since the kernel connects even for a paused daemon. This is longer, so that a daemon
/// that is only busy isn't dialed twice.
const REPLY_HEAD_START: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Makes a link of the socket for the address at an index.
type OpenLink<'a> = &'a dyn Fn(usize, TcpStream) -> Result<Link, LinkError>;

/// Yields each attempt as it fails or its daemon first answers, with the index of its address. Dropping it abandons
/// the rest.
pub(crate) struct HappyEyeballs<'a> {
    addresses: std::iter::Enumerate<std::slice::Iter<'a, String>>,
    open: OpenLink<'a>,
    /// What is left of the name that was resolved last.
    resolved: VecDeque<(usize, SocketAddr)>,
    attempts: Vec<ConnectAttempt>,
}

struct ConnectAttempt {
    index: usize,
    state: AttemptState,
    /// When it entered that state.
    began: Instant,
}

enum AttemptState {
    Connecting(TcpStream),
    AwaitingReply(Box<Link>),
}

impl ConnectAttempt {
    fn poll_fd(&self) -> PollFd<'_> {
        match &self.state {
            AttemptState::Connecting(socket) => PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::OUT),
            AttemptState::AwaitingReply(link) => PollFd::from_borrowed_fd(link.as_fd(), PollFlags::IN),
        }
    }

    fn head_start_end(&self) -> Instant {
        match self.state {
            AttemptState::Connecting(_) => self.began + CONNECT_HEAD_START,
            AttemptState::AwaitingReply(_) => self.began + REPLY_HEAD_START,
        }
    }

    fn deadline(&self) -> Instant {
        match self.state {
            AttemptState::Connecting(_) => self.began + CONNECT_TIMEOUT,
            AttemptState::AwaitingReply(_) => self.began + GREETING_TIMEOUT,
        }
    }
}

impl<'a> HappyEyeballs<'a> {
    /// A name is resolved only when its turn comes.
    pub fn new(addresses: &'a [String], open: OpenLink<'a>) -> Self {
        Self {
            addresses: addresses.iter().enumerate(),
            open,
            resolved: VecDeque::new(),
            attempts: Vec::new(),
        }
    }

    fn start_next(&mut self) -> Result<(), (usize, io::Error)> {
        if self.resolved.is_empty()
            && let Some((index, address)) = self.addresses.next()
        {
            let all = address.to_socket_addrs().map_err(|error| (index, error))?;
            self.resolved.extend(all.map(|address| (index, address)));
        }
        if let Some((index, address)) = self.resolved.pop_front() {
            let state = AttemptState::Connecting(begin_connecting(address).map_err(|error| (index, error))?);
            self.attempts.push(ConnectAttempt { index, state, began: Instant::now() });
        }
        Ok(())
    }

    /// Returns which attempt is ready to advance, if one is by then.
    fn wait(&self, until: Instant) -> Option<usize> {
        let mut fds = Vec::from_iter(self.attempts.iter().map(ConnectAttempt::poll_fd));
        let left = Timespec::try_from(until.saturating_duration_since(Instant::now())).unwrap_or_default();
        poll(&mut fds, Some(&left)).ok()?;
        fds.iter().position(|fd| !fd.revents().is_empty())
    }

    /// Returns its outcome, unless it goes on.
    fn advance(&mut self, at: usize) -> Option<(usize, Result<Link, LinkError>)> {
        let ConnectAttempt { index, state, .. } = self.attempts.remove(at);
        let opened = match state {
            AttemptState::AwaitingReply(link) => return Some((index, Ok(*link))),
            AttemptState::Connecting(socket) => finish_connecting(socket).map_err(LinkError::from),
        };
        match opened.and_then(|socket| (self.open)(index, socket)) {
            Ok(mut link) => {
                link.flush();
                self.attempts.push(ConnectAttempt {
                    index,
                    state: AttemptState::AwaitingReply(link.into()),
                    began: Instant::now(),
                });
                None
            }
            Err(error) => Some((index, Err(error))),
        }
    }
}

impl Iterator for HappyEyeballs<'_> {
    type Item = (usize, Result<Link, LinkError>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (has_more, now) = (self.addresses.len() + self.resolved.len() > 0, Instant::now());
            let next_turn = self.attempts.iter().map(ConnectAttempt::head_start_end).max().unwrap_or(now);
            if has_more && next_turn <= now && self.wait(now).is_none() {
                match self.start_next() {
                    Ok(()) => continue,
                    Err((index, error)) => return Some((index, Err(error.into()))),
                }
            }
            let (timeout, oldest) = self.attempts.iter().map(ConnectAttempt::deadline).zip(0..).min()?;
            match self.wait(if has_more { timeout.min(next_turn) } else { timeout }) {
                Some(at) => match self.advance(at) {
                    None => {}
                    outcome => return outcome,
                },
                None if timeout <= Instant::now() => {
                    let ConnectAttempt { index, state, .. } = self.attempts.remove(oldest);
                    let is_connected = matches!(state, AttemptState::AwaitingReply(_));
                    let cause = if is_connected {
                        LinkError::Silent
                    } else {
                        io::Error::from(Errno::TIMEDOUT).into()
                    };
                    return Some((index, Err(cause)));
                }
                None => {}
            }
        }
    }
}

fn begin_connecting(address: SocketAddr) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(errno) => Err(errno.into()),
    }
}

fn finish_connecting(socket: TcpStream) -> io::Result<TcpStream> {
    if let Some(error) = socket.take_error()? {
        return Err(error);
    }
    socket.set_nonblocking(false).map(|()| socket)
}
