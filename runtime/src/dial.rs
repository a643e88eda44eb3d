//! Opening a connection to a master. It blocks, so shards leave it to another thread.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use kaon_schema::message::Hello;
use kaon_schema::{FrameError, Message, Preamble, VERSION};
use rustix::net::sockopt;

use crate::access::{local_socket_name, port_of};
use crate::wire::Wire;
use crate::{Access, Link, LinkError, tls};

/// How long either side waits for each step of opening a connection.
pub const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// No master let the dialer in.
#[derive(Debug, thiserror::Error)]
#[error("{address}: {cause}")]
pub struct DialError {
    /// The address that came nearest to it.
    pub address: String,
    /// What happened there.
    pub cause: LinkError,
}

impl DialError {
    /// Whether something answered and the two sides don't agree, so that trying again won't help.
    pub fn is_refusal(&self) -> bool {
        matches!(self.cause, LinkError::Refused(_) | LinkError::UnknownCertificate | LinkError::Frame(_))
    }
}

impl Access {
    /// Connects to a shard of the master, and shows the token. Names are resolved here, once.
    pub fn dial(&self, shard: u32) -> Result<Link, DialError> {
        let preamble = Preamble { shard }.to_bytes();
        let mut nearest: Option<DialError> = None;
        for address in &self.masters {
            let opened = match self.open_local(address, &preamble) {
                Some(link) => Ok(link),
                None => self.open_tls(address, &preamble),
            };
            match opened.and_then(|link| link.greet(&self.token)) {
                Ok(link) => return Ok(link),
                Err(cause) => {
                    let error = DialError { address: address.clone(), cause };
                    if nearest.as_ref().is_none_or(|nearest| error.is_refusal() && !nearest.is_refusal()) {
                        nearest = Some(error);
                    }
                }
            }
        }
        let unlisted = || io::Error::other("no address is listed").into();
        Err(nearest.unwrap_or_else(|| DialError { address: "masters".into(), cause: unlisted() }))
    }

    fn open_local(&self, address: &str, preamble: &[u8]) -> Option<Link> {
        let uid = self.local_uid?;
        let name = local_socket_name(&self.certificate, port_of(address)?)?;
        let mut socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
        // Anyone may bind an abstract name, so the token goes only to the master's own account.
        if sockopt::socket_peercred(&socket).ok()?.uid.as_raw() != uid {
            return None;
        }
        socket.write_all(preamble).ok()?;
        Some(Link::local(socket, address))
    }

    fn open_tls(&self, address: &str, preamble: &[u8]) -> Result<Link, LinkError> {
        let mut connected = Err(io::Error::other("the name has no address"));
        for resolved in address.to_socket_addrs()? {
            connected = connected.or_else(|_| TcpStream::connect_timeout(&resolved, CONNECT_TIMEOUT));
        }
        let mut socket = connected?;
        tune(&socket)?;
        socket.write_all(preamble)?;
        Ok(Link::new(socket.into(), Wire::with_tls(tls::connect(&self.certificate)?), address.to_owned()))
    }
}

impl Link {
    /// Shows a token, and settles the version.
    pub fn greet(mut self, token: &str) -> Result<Self, LinkError> {
        self.send(Hello { version: VERSION, oldest_version: VERSION, token: token.to_owned() });
        match self.receive(Some(Instant::now() + GREETING_TIMEOUT))? {
            Message::Welcome(welcome) if welcome.version == VERSION => Ok(self),
            Message::Welcome(other) => Err(FrameError::Version(other.version).into()),
            other => Err(LinkError::Unexpected(other.name())),
        }
    }
}

/// Sends small messages at once, and notices within half a minute that an idle peer's host is gone.
pub(crate) fn tune(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(15))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(5))?;
    Ok(sockopt::set_tcp_keepcnt(&socket, 3)?)
}
