//! Connects to whichever of a daemon's addresses answers, as RFC 8305 does: in order, with no wait for one that is silent.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::{GREETING_TIMEOUT, Link, LinkError};

/// How long an address has to itself, before the next is tried as well: to connect, and then to answer. The kernel
/// connects even for a daemon that is paused. One that is only busy is given longer, so as not to be dialed twice.
const HEAD_START: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(500)];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Makes a link of the socket for the address at some place.
type Open<'a> = &'a dyn Fn(usize, TcpStream) -> Result<Link, LinkError>;

/// Yields each attempt as it fails or its daemon first answers, with the place of its address. Dropping it abandons
/// the rest.
pub(crate) struct Race<'a> {
    addresses: std::iter::Enumerate<std::slice::Iter<'a, String>>,
    open: Open<'a>,
    /// What is left of the name that was resolved last.
    resolved: VecDeque<(usize, SocketAddr)>,
    attempts: Vec<Attempt>,
}

struct Attempt {
    place: usize,
    stage: Stage,
    /// Of that stage.
    began: Instant,
}

enum Stage {
    Connecting(TcpStream),
    Calling(Box<Link>),
}

impl Attempt {
    fn poll_fd(&self) -> PollFd<'_> {
        match &self.stage {
            Stage::Connecting(socket) => PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::OUT),
            Stage::Calling(link) => PollFd::from_borrowed_fd(link.as_fd(), PollFlags::IN),
        }
    }

    /// When its head start ends, and when it is given up.
    fn deadlines(&self) -> [Instant; 2] {
        match self.stage {
            Stage::Connecting(_) => [HEAD_START[0], CONNECT_TIMEOUT],
            Stage::Calling(_) => [HEAD_START[1], GREETING_TIMEOUT],
        }
        .map(|time| self.began + time)
    }
}

impl<'a> Race<'a> {
    /// A name is resolved only when its turn comes.
    pub fn new(addresses: &'a [String], open: Open<'a>) -> Self {
        Self {
            addresses: addresses.iter().enumerate(),
            open,
            resolved: VecDeque::new(),
            attempts: Vec::new(),
        }
    }

    fn start_next(&mut self) -> Result<(), (usize, io::Error)> {
        if self.resolved.is_empty()
            && let Some((place, address)) = self.addresses.next()
        {
            let all = address.to_socket_addrs().map_err(|error| (place, error))?;
            self.resolved.extend(all.map(|address| (place, address)));
        }
        if let Some((place, address)) = self.resolved.pop_front() {
            let stage = Stage::Connecting(begin_connecting(address).map_err(|error| (place, error))?);
            self.attempts.push(Attempt { place, stage, began: Instant::now() });
        }
        Ok(())
    }

    /// Returns which attempt has ended its stage, if one does by then.
    fn wait(&self, until: Instant) -> Option<usize> {
        let mut fds = Vec::from_iter(self.attempts.iter().map(Attempt::poll_fd));
        let left = Timespec::try_from(until.saturating_duration_since(Instant::now())).unwrap_or_default();
        poll(&mut fds, Some(&left)).ok()?;
        fds.iter().position(|fd| !fd.revents().is_empty())
    }

    /// Returns its outcome, unless it goes on.
    fn advance(&mut self, at: usize) -> Option<(usize, Result<Link, LinkError>)> {
        let Attempt { place, stage, .. } = self.attempts.remove(at);
        let opened = match stage {
            Stage::Calling(link) => return Some((place, Ok(*link))),
            Stage::Connecting(socket) => finish_connecting(socket).map_err(LinkError::from),
        };
        match opened.and_then(|socket| (self.open)(place, socket)) {
            Ok(mut link) => {
                link.flush();
                self.attempts.push(Attempt {
                    place,
                    stage: Stage::Calling(link.into()),
                    began: Instant::now(),
                });
                None
            }
            Err(error) => Some((place, Err(error))),
        }
    }
}

impl Iterator for Race<'_> {
    type Item = (usize, Result<Link, LinkError>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (has_more, now) = (self.addresses.len() + self.resolved.len() > 0, Instant::now());
            let deadlines = || self.attempts.iter().map(Attempt::deadlines);
            let next_turn = deadlines().map(|[turn, _]| turn).max().unwrap_or(now);
            if has_more && next_turn <= now && self.wait(now).is_none() {
                match self.start_next() {
                    Ok(()) => continue,
                    Err((place, error)) => return Some((place, Err(error.into()))),
                }
            }
            let (timeout, oldest) = deadlines().map(|[_, timeout]| timeout).zip(0..).min()?;
            match self.wait(if has_more { timeout.min(next_turn) } else { timeout }) {
                Some(at) => match self.advance(at) {
                    None => {}
                    outcome => return outcome,
                },
                None if timeout <= Instant::now() => {
                    let Attempt { place, stage, .. } = self.attempts.remove(oldest);
                    let is_connected = matches!(stage, Stage::Calling(_));
                    let cause = if is_connected {
                        LinkError::Silent
                    } else {
                        io::Error::from(Errno::TIMEDOUT).into()
                    };
                    return Some((place, Err(cause)));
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
    socket.take_error()?.map_or(Ok(()), Err)?;
    socket.set_nonblocking(false).map(|()| socket)
}
