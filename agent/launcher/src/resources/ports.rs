//! Finds free ports for tasks.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::sys::descriptors::CountedFd;
use crate::sys::host_lock::lock_name;

/// Below the ports that frameworks hand out themselves, and those that Linux gives to outgoing connections.
const RANGE: Range<u16> = 20_000..31_000;
const MAX_TRIES: usize = 1000;

/// A port that no other task on this host is given while this lives.
pub(crate) struct ReservedPort {
    pub number: u16,
    _lock: Option<CountedFd>,
}

impl ReservedPort {
    /// A port that the task has chosen. The master has placed the task where it is free.
    pub fn fixed(number: u16) -> Self {
        Self { number, _lock: lock_port(number).ok() }
    }
}

pub(crate) struct PortPool {
    next: u16,
}

impl PortPool {
    pub fn new() -> Self {
        Self { next: u16::from_le_bytes(kaon_runtime::tls::random()) }
    }

    pub fn take(&mut self) -> io::Result<ReservedPort> {
        for _ in 0..MAX_TRIES {
            self.next = (self.next % RANGE.len() as u16) + 1;
            match reserve(RANGE.start + self.next - 1) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                other => return other,
            }
        }
        Err(io::Error::other(format!("no port from {} to {} is free", RANGE.start, RANGE.end - 1)))
    }
}

fn reserve(number: u16) -> io::Result<ReservedPort> {
    let _lock = Some(lock_port(number)?);
    // It never listens, so a child that has a copy of it for a moment is in nobody's way.
    let trial =
        rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::sockopt::set_socket_reuseaddr(&trial, true)?;
    rustix::net::bind(&trial, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, number)))?;
    Ok(ReservedPort { number, _lock })
}

fn lock_port(number: u16) -> io::Result<CountedFd> {
    lock_name(&format!("kaon-port-{number}"))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_port_that_is_claimed_or_in_use_is_passed_over() {
        let mut ports = PortPool::new();
        let (claimed, used) = (ports.take().unwrap(), ports.take().unwrap().number);
        let _listener = TcpListener::bind((Ipv4Addr::LOCALHOST, used)).unwrap();
        let next = PortPool { next: claimed.number - RANGE.start }.take().unwrap().number;
        assert!(RANGE.contains(&next) && next != claimed.number && next != used);
    }
}
