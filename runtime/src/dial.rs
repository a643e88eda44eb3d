//! Opening a connection to a daemon. It blocks, so shards leave it to another thread.

use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use kaon_schema::message::{Endpoint, Hello, Welcome};
use kaon_schema::{FrameError, Message, Preamble, VERSION};
use rustix::net::sockopt;

use crate::race::Race;
use crate::wire::Wire;
use crate::{Link, LinkError, tls};

/// How long either side waits for each step of opening a connection.
pub const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const THIS_HOST: &str = "this host";

/// No daemon let the dialer in.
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
    dial_first(endpoint, shard, token, |_| Ok(()))
}

/// The same, to the first daemon that `judge` takes. A standby that knows who leads ends the search, so that a leader
/// which hangs isn't waited for.
pub(crate) fn dial_first(
    endpoint: &Endpoint,
    shard: u32,
    token: &str,
    mut judge: impl FnMut(&Link) -> Result<(), LinkError>,
) -> Result<Link, DialError> {
    let (preamble, mut failures) = (Preamble { shard }.to_bytes(), Vec::new());
    let open =
        |place: usize, socket| open_tls(socket, &endpoint.addresses[place], &endpoint.certificate, &preamble);
    let local = open_local(endpoint, &preamble).map(|link| (None, Ok(link)));
    let remote = Race::new(&endpoint.addresses, &open).map(|(place, opened)| (Some(place), opened));
    // Only one address at a time is greeted, since a lease's secret works once.
    for (place, opened) in local.into_iter().chain(remote) {
        let address = endpoint.addresses.get(place.unwrap_or(0)).map_or(THIS_HOST, String::as_str).into();
        let (cause, is_final) = match opened
            .and_then(|link| link.greet(token))
            .map(|link| (judge(&link), link))
        {
            Ok((Ok(()), link)) => return Ok(link),
            Ok((Err(cause), link)) => (cause, link.masters.is_some_and(|it| !it.is_leader && it.epoch > 0)),
            Err(cause) => (cause, place.is_none()),
        };
        failures.push((place, DialError { address, cause }));
        if is_final {
            break;
        }
    }
    let nearest = failures
        .into_iter()
        .min_by_key(|(place, error)| (!error.is_refusal(), !error.is_election(), !error.is_delay(), *place));
    let cause = io::Error::other("nothing listens on its socket").into();
    Err(nearest.map_or(DialError { address: THIS_HOST.into(), cause }, |(_, error)| error))
}

fn open_local(endpoint: &Endpoint, preamble: &[u8]) -> Option<Link> {
    let name = Some(&endpoint.socket).filter(|name| !name.is_empty())?;
    let mut socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
    // Anyone may bind an abstract name, so the token goes only to the daemon's own account.
    if sockopt::socket_peercred(&socket).ok()?.uid.as_raw() != endpoint.uid {
        return None;
    }
    socket.write_all(preamble).ok()?;
    Some(Link::local(socket, endpoint.addresses.first().map_or(THIS_HOST, String::as_str)))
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
    Ok(Link::new(socket.into(), Wire::with_tls(tls::connect(certificate)?), address.to_owned()))
}

/// A Unix socket of this account's, with a name that nobody has used.
pub fn new_local_endpoint() -> Endpoint {
    let socket = format!("kaon-{}", tls::hex(&tls::random::<12>()));
    Endpoint { socket, uid: rustix::process::geteuid().as_raw(), ..Endpoint::default() }
}

/// The answer to a dialer, if there is a version that both sides speak. `side` names this one.
pub fn welcome(hello: &Hello, side: &str) -> Result<Welcome, LinkError> {
    let Hello { oldest_version: oldest, version: newest, .. } = hello;
    kaon_schema::settle_version(hello).map(|version| Welcome { version, masters: None }).ok_or_else(|| {
        LinkError::Dropped(format!(
            "{side} speaks protocol version {VERSION}, and its peer {oldest} to {newest}; upgrade the older of the two"
        ))
    })
}

impl Link {
    /// Shows a token, and settles the version.
    pub fn greet(mut self, token: &str) -> Result<Self, LinkError> {
        self.send(Hello { version: VERSION, oldest_version: VERSION, token: token.to_owned() });
        match self.receive(Some(Instant::now() + GREETING_TIMEOUT))? {
            Message::Welcome(welcome) if welcome.version == VERSION => {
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
