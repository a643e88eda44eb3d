//! Finds free ports for tasks.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::descriptors::Held;

/// Below those that are offered to Mesos frameworks, and those that Linux gives to outgoing connections.
const RANGE: Range<u16> = 20_000..31_000;
const MOST_TRIES: usize = 1000;

/// A port that no other task on this host is given while this lives.
pub(crate) struct Port {
    pub number: u16,
    _claim: Option<Held>,
}

impl Port {
    /// One that the task has chosen, and that the master has placed it by.
    pub fn fixed(number: u16) -> Self {
        Self { number, _claim: claim_port(number).ok() }
    }
}

pub(crate) struct Ports {
    next: u16,
}

impl Ports {
    pub fn new() -> Self {
        Self { next: u16::from_le_bytes(kaon_runtime::tls::random()) }
    }

    pub fn take(&mut self) -> io::Result<Port> {
        for _ in 0..MOST_TRIES {
            self.next = (self.next % RANGE.len() as u16) + 1;
            match claim(RANGE.start + self.next - 1) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                other => return other,
            }
        }
        Err(io::Error::other(format!("no port from {} to {} is free", RANGE.start, RANGE.end - 1)))
    }
}

fn claim(number: u16) -> io::Result<Port> {
    let _claim = Some(claim_port(number)?);
    // It never listens, so a child that has a copy of it for a moment is in nobody's way.
    let trial =
        rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::sockopt::set_socket_reuseaddr(&trial, true)?;
    rustix::net::bind(&trial, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, number)))?;
    Ok(Port { number, _claim })
}

fn claim_port(number: u16) -> io::Result<Held> {
    claim_name(&format!("kaon-port-{number}"))
}

/// An abstract socket of this name. Every agent on the host sees it, and it can't be left behind.
pub(crate) fn claim_name(name: &str) -> io::Result<Held> {
    Ok(Held::new(UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(name)?)?))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_port_that_is_claimed_or_in_use_is_passed_over() {
        let mut ports = Ports::new();
        let (claimed, used) = (ports.take().unwrap(), ports.take().unwrap().number);
        let _listener = TcpListener::bind((Ipv4Addr::LOCALHOST, used)).unwrap();
        let next = Ports { next: claimed.number - RANGE.start }.take().unwrap().number;
        assert!(RANGE.contains(&next) && next != claimed.number && next != used);
    }
}
