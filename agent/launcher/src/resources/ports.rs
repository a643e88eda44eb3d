//! Finds free ports for tasks, and keeps those that they publish.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::OwnedFd;

use kaon_schema::{Template, Transport};
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use crate::network::NoNetwork;
use crate::sys::descriptors::CountedFd;
use crate::sys::host_lock::lock_name;

/// Below the ports that frameworks hand out themselves, and those that Linux gives to outgoing connections.
const RANGE: Range<u16> = 20_000..31_000;
const MAX_TRIES: usize = 1000;

/// A port that no other task on this host is given while this lives.
pub(crate) struct ReservedPort {
    pub number: u16,
    /// Packets for a published port reach no socket of the host. These keep its programs from binding the port in vain.
    placeholders: Vec<CountedFd>,
    _lock: Option<CountedFd>,
}

impl ReservedPort {
    /// A port that the task has chosen. The master has placed the task where it is free.
    fn fixed(number: u16) -> Self {
        Self { number, placeholders: Vec::new(), _lock: lock_port(number).ok() }
    }

    /// The same, for the task to publish. The tasks of jobs take turns at it: the error is `ResourceBusy` while one has it.
    fn fixed_to_publish(number: u16, transport: Transport, is_for_job: bool) -> io::Result<Self> {
        let is_in_use = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let mut port = match is_for_job.then(|| lock_name(&format!("kaon-turn-{number}-{transport:?}"))) {
            Some(Err(error)) if is_in_use(&error) => return Err(io::ErrorKind::ResourceBusy.into()),
            Some(turn) => Self { number, placeholders: Vec::new(), _lock: Some(turn?) },
            None => Self::fixed(number),
        };
        match port.add_placeholders(transport) {
            Err(error) if is_in_use(&error) => Err(NoNetwork::error(format!(
                "port {number} of its host is in use; publish another, or leave out HOST for a free one"
            ))),
            other => other.map(|()| port),
        }
    }

    fn add_placeholders(&mut self, transport: Transport) -> io::Result<()> {
        let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, self.number));
        if transport.has_tcp() {
            let socket = bind_tcp(self.number)?;
            // Only listening checks against every other socket. After the shutdown it has the port, and refuses connections.
            net::listen(&socket, 0)?;
            sockopt::set_socket_reuseaddr(&socket, false)?;
            net::shutdown(&socket, Shutdown::Read)?;
            self.placeholders.push(CountedFd::new(socket));
        }
        if transport.has_udp() {
            self.placeholders.push(CountedFd::new(UdpSocket::bind(address)?));
        }
        Ok(())
    }
}

impl Drop for ReservedPort {
    fn drop(&mut self) {
        // A child may have a copy for a moment, which must not be in the next task's way.
        for socket in &self.placeholders {
            let _ = sockopt::set_socket_reuseaddr(socket, true);
        }
    }
}

pub(crate) struct PortPool {
    next: u16,
}

impl PortPool {
    pub fn new() -> Self {
        Self { next: u16::from_le_bytes(kaon_runtime::tls::random()) }
    }

    /// A task's `PORT0` and so on.
    pub fn take_all(&mut self, template: &Template) -> io::Result<Vec<ReservedPort>> {
        let take = |n: u32| {
            let published = template.bridge.as_ref().map(|bridge| bridge.transport(n as usize));
            match (template.required_port(n), published) {
                (Some(number), Some(transport)) => {
                    ReservedPort::fixed_to_publish(number, transport, template.service.is_none())
                }
                (Some(number), None) => Ok(ReservedPort::fixed(number)),
                (None, _) => self.take(published),
            }
        };
        (0..template.ports).map(take).collect()
    }

    fn take(&mut self, published: Option<Transport>) -> io::Result<ReservedPort> {
        for _ in 0..MAX_TRIES {
            self.next = (self.next % RANGE.len() as u16) + 1;
            match reserve(RANGE.start + self.next - 1, published) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                other => return other,
            }
        }
        Err(io::Error::other(format!("no port from {} to {} is free", RANGE.start, RANGE.end - 1)))
    }
}

fn reserve(number: u16, published: Option<Transport>) -> io::Result<ReservedPort> {
    let mut port = ReservedPort { number, placeholders: Vec::new(), _lock: Some(lock_port(number)?) };
    match published {
        Some(transport) => port.add_placeholders(transport)?,
        // It never listens, so a child that has a copy of it for a moment is in nobody's way.
        None => drop(bind_tcp(number)?),
    }
    Ok(port)
}

fn bind_tcp(number: u16) -> io::Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, number)))?;
    Ok(socket)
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
        let (claimed, used) = (ports.take(None).unwrap(), ports.take(None).unwrap().number);
        let _listener = TcpListener::bind((Ipv4Addr::LOCALHOST, used)).unwrap();
        let next = PortPool { next: claimed.number - RANGE.start }.take(None).unwrap().number;
        assert!(RANGE.contains(&next) && next != claimed.number && next != used);
    }

    #[test]
    fn nothing_else_can_have_a_published_port() {
        let port = PortPool::new().take(Some(Transport::Both)).unwrap();
        let address = (Ipv4Addr::LOCALHOST, port.number);
        assert!(TcpListener::bind(address).is_err() && UdpSocket::bind(address).is_err());
        assert!(std::net::TcpStream::connect(address).is_err());
        let error = ReservedPort::fixed_to_publish(port.number, Transport::Tcp, false).err().unwrap();
        assert!(error.to_string().contains("is in use"), "{error}");
    }
}
