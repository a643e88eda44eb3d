//! Opening a connection to a daemon. It blocks, so shards leave it to another thread.

use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use kaon_schema::message::{Endpoint, Hello, Welcome};
use kaon_schema::{FrameError, Message, Preamble, VERSION};
use rustix::net::sockopt;

use super::happy_eyeballs::HappyEyeballs;
use super::link::Link;
use super::tls;
use super::tls_session::TlsSession;
use super::wire::{LinkError, Wire};

/// How long either side waits for each step of opening a connection.
pub const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const THIS_HOST: &str = "this host";

/// No daemon accepted the connection.
#[derive(Debug, thiserror::Error)]
#[error("{address}: {cause}")]
pub struct DialError {
    /// The address whose failure says the most.
    pub address: String,
    /// What happened there.
    pub cause: LinkError,
}

impl DialError {
    /// Whether something answered and the two sides don't agree, so that trying again won't help.
    pub fn is_refusal(&self) -> bool {
        matches!(self.cause, LinkError::Refused(_) | LinkError::UnknownCertificate | LinkError::Frame(_))
    }

    /// Whether the daemon is there, and is stalled or has no room for another connection.
    pub fn is_delay(&self) -> bool {
        matches!(self.cause, LinkError::Silent | LinkError::Busy)
    }

    /// Whether a master answered that does not lead, so that another soon may.
    pub fn is_election(&self) -> bool {
        matches!(self.cause, LinkError::StandsBy | LinkError::Deposed(..))
    }
}

/// Connects to a shard of a daemon, and shows the token. Names are resolved here, once. Masters, of which there may be
/// several, are dialed through [`LeaderDiscovery`](crate::LeaderDiscovery).
pub fn dial(endpoint: &Endpoint, shard: u32, token: &str) -> Result<Link, DialError> {
    dial_first_accepted(endpoint, shard, token, |_| Ok(()))
}

/// Connects to the first daemon for which `accept` succeeds. A standby that knows who leads ends the search, so that a leader
/// which hangs isn't waited for.
pub(crate) fn dial_first_accepted(
    endpoint: &Endpoint,
    shard: u32,
    token: &str,
    mut accept: impl FnMut(&Link) -> Result<(), LinkError>,
) -> Result<Link, DialError> {
    let (preamble, mut failures) = (Preamble { shard }.to_bytes(), Vec::new());
    let open =
        |index: usize, socket| open_tls(socket, &endpoint.addresses[index], &endpoint.certificate, &preamble);
    let local = open_local(endpoint, &preamble).map(|link| (None, Ok(link)));
    let remote = HappyEyeballs::new(&endpoint.addresses, &open).map(|(index, opened)| (Some(index), opened));
    // Only one address at a time is greeted, since a lease's secret works once.
    for (index, opened) in local.into_iter().chain(remote) {
        let address = endpoint.addresses.get(index.unwrap_or(0)).map_or(THIS_HOST, String::as_str).into();
        let (cause, is_final) = match opened.and_then(|link| link.greet(token)) {
            Ok(link) => match accept(&link) {
                Ok(()) => return Ok(link),
                Err(cause) => (cause, link.masters.is_some_and(|it| !it.is_leader && it.epoch > 0)),
            },
            Err(cause) => (cause, index.is_none()),
        };
        failures.push((index, DialError { address, cause }));
        if is_final {
            break;
        }
    }
    let most_telling = failures
        .into_iter()
        .min_by_key(|(index, error)| (!error.is_refusal(), !error.is_election(), !error.is_delay(), *index));
    let cause = io::Error::other("nothing listens on its socket").into();
    Err(most_telling.map_or(DialError { address: THIS_HOST.into(), cause }, |(_, error)| error))
}

fn open_local(endpoint: &Endpoint, preamble: &[u8]) -> Option<Link> {
    let name = Some(&endpoint.socket).filter(|name| !name.is_empty())?;
    let mut socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
    // Anyone may bind an abstract name, so the token goes only to the daemon's own account.
    if peer_uid(&socket)? != endpoint.uid {
        return None;
    }
    socket.write_all(preamble).ok()?;
    Some(Link::local(socket, endpoint.addresses.first().map_or(THIS_HOST, String::as_str)))
}

/// rustix can't give this in a container, where the daemon is in another PID namespace and so has the process id 0.
#[allow(unsafe_code)]
fn peer_uid(socket: &UnixStream) -> Option<u32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: the kernel writes no more than `length` bytes to the struct, which has only integers.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    (status == 0).then_some(peer.uid)
}

/// Begins TLS on a socket that has just connected. It waits for nothing.
pub fn open_tls(
    mut socket: TcpStream,
    address: &str,
    certificate: &str,
    preamble: &[u8],
) -> Result<Link, LinkError> {
    tune(&socket)?;
    socket.write_all(preamble)?;
    Ok(Link::new(socket.into(), Wire::with_tls(TlsSession::client(certificate)?), address.to_owned()))
}

/// An endpoint for a Unix socket of this account, with a random name.
pub fn new_local_endpoint() -> Endpoint {
    let socket = format!("kaon-{}", tls::hex(&tls::random::<12>()));
    Endpoint { socket, uid: rustix::process::geteuid().as_raw(), ..Endpoint::default() }
}

/// The answer to a dialer, if there is a version that both sides speak. `side` names this one.
pub fn welcome(hello: &Hello, side: &str) -> Result<Welcome, LinkError> {
    let Hello { oldest_version: oldest, version: newest, .. } = hello;
    kaon_schema::settle_version(hello).map(|version| Welcome { version, ..Welcome::default() }).ok_or_else(|| {
        LinkError::Dropped(format!(
            "{side} speaks protocol version {VERSION}, and its peer {oldest} to {newest}; upgrade the older of the two"
        ))
    })
}

impl Link {
    /// Sends a token, and agrees on the protocol version.
    pub fn greet(mut self, token: &str) -> Result<Self, LinkError> {
        self.send(Hello {
            version: VERSION,
            oldest_version: VERSION,
            token: token.to_owned(),
            follows_masters: true,
        });
        match self.receive(Some(Instant::now() + GREETING_TIMEOUT))? {
            Message::Welcome(welcome) if welcome.version == VERSION => {
                self.epoch = welcome.epoch;
                self.is_to_leader = welcome.masters.as_ref().is_some_and(|it| it.is_leader);
                self.masters = welcome.masters.map(Box::new);
                Ok(self)
            }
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
