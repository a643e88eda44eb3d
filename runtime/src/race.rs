//! Connects to whichever of a daemon's addresses answers, as RFC 8305 does: in order, with no wait for one that is silent.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// How long an address has to itself, before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Yields each attempt as it ends, with the place of its address. Dropping it abandons the rest.
pub(crate) struct Race<'a> {
    addresses: std::iter::Enumerate<std::slice::Iter<'a, String>>,
    /// What is left of the name that was resolved last.
    resolved: VecDeque<(usize, SocketAddr)>,
    /// The oldest first.
    attempts: Vec<Attempt>,
}

struct Attempt {
    place: usize,
    socket: TcpStream,
    began: Instant,
}

impl<'a> Race<'a> {
    /// A name is resolved only when its turn comes.
    pub fn new(addresses: &'a [String]) -> Self {
        Self { addresses: addresses.iter().enumerate(), resolved: VecDeque::new(), attempts: Vec::new() }
    }

    fn start_next(&mut self) -> Result<(), (usize, io::Error)> {
        if self.resolved.is_empty()
            && let Some((place, address)) = self.addresses.next()
        {
            let all = address.to_socket_addrs().map_err(|error| (place, error))?;
            self.resolved.extend(all.map(|address| (place, address)));
        }
        if let Some((place, address)) = self.resolved.pop_front() {
            let socket = begin_connecting(address).map_err(|error| (place, error))?;
            self.attempts.push(Attempt { place, socket, began: Instant::now() });
        }
        Ok(())
    }

    /// Returns which attempt has ended, if one does by then.
    fn wait(&self, until: Instant) -> Option<usize> {
        let mut fds = Vec::from_iter(self.attempts.iter().map(|it| PollFd::new(&it.socket, PollFlags::OUT)));
        let left = Timespec::try_from(until.saturating_duration_since(Instant::now())).unwrap_or_default();
        poll(&mut fds, Some(&left)).ok()?;
        fds.iter().position(|fd| !fd.revents().is_empty())
    }
}

impl Iterator for Race<'_> {
    type Item = (usize, io::Result<TcpStream>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let has_more = self.addresses.len() + self.resolved.len() > 0;
            if let (Some(oldest), Some(newest)) = (self.attempts.first(), self.attempts.last()) {
                let (timeout, next_turn) = (oldest.began + CONNECT_TIMEOUT, newest.began + HEAD_START);
                if let Some(at) = self.wait(if has_more { timeout.min(next_turn) } else { timeout }) {
                    let Attempt { place, socket, .. } = self.attempts.remove(at);
                    return Some((place, finish_connecting(socket)));
                } else if timeout <= Instant::now() {
                    return Some((self.attempts.remove(0).place, Err(Errno::TIMEDOUT.into())));
                }
            } else if !has_more {
                return None;
            }
            if let Err((place, error)) = self.start_next() {
                return Some((place, Err(error)));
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
