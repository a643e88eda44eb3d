//! Accepts connections on a thread of its own, and hands each to the shard that its preamble names. The preamble
//! comes before TLS, so one port serves all shards.

use std::collections::VecDeque;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_schema::Preamble;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustls::ServerConfig;
use serde::{Deserialize, Serialize};

use super::dial::{self, GREETING_TIMEOUT};
use super::link::Link;
use super::tls_session::TlsSession;
use super::wire::{LinkError, Wire};
use crate::process::descriptors::{ConnectionPurpose, RETRY_PAUSE};
use crate::process::pause::{PausableThread, PauseFlag};
use crate::saved::{As, Descriptor, Monotonic};

/// The most connections whose preamble has not come. Beyond it the oldest is dropped.
const MAX_WAITING: usize = 512;
/// The most that are accepted from one listener between two polls. Each poll covers every waiting connection.
const ACCEPTED_AT_ONCE: usize = 64;
/// How long to pause when the process is out of descriptors.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A daemon's listening sockets: TLS on a port, and a Unix socket for its own host.
#[derive(Serialize, Deserialize)]
pub struct Acceptor {
    #[serde(with = "As::<Option<Descriptor>>")]
    remote: Option<TcpListener>,
    /// For the connections to `remote`. It isn't saved.
    #[serde(skip)]
    pub tls: Option<Arc<ServerConfig>>,
    #[serde(with = "As::<Option<Descriptor>>")]
    local: Option<UnixListener>,
    waiting: VecDeque<PendingConnection>,
    /// Connections whose descriptor may be in the daemon's reserve. Until they get a lower one, nothing more is accepted.
    excess: Vec<PendingConnection>,
}

#[derive(Serialize, Deserialize)]
struct PendingConnection {
    #[serde(with = "As::<Descriptor>")]
    socket: OwnedFd,
    peer: String,
    needs_tls: bool,
    preamble: Vec<u8>,
    #[serde(with = "As::<Monotonic>")]
    deadline: Instant,
}

impl Acceptor {
    /// Listens with TLS on `remote`, if there is one, and on the abstract Unix socket of that name.
    pub fn new(remote: Option<(TcpListener, Arc<ServerConfig>)>, socket: &str) -> io::Result<Self> {
        let local = UnixListener::bind_addr(&SocketAddr::from_abstract_name(socket)?)
            .and_then(|local| local.set_nonblocking(true).map(|()| local));
        let (remote, tls) = remote.unzip();
        let Some(tcp) = &remote else {
            return Ok(Self {
                remote,
                tls,
                local: Some(local?),
                waiting: VecDeque::new(),
                excess: Vec::new(),
            });
        };
        tcp.set_nonblocking(true)?;
        // The kernel lowers this to its own limit. The standard library's 128 is too few when a whole rack boots.
        rustix::net::listen(tcp, i32::MAX)?;
        let local = local
            .inspect_err(|error| tracing::warn!(%error, "no Unix socket, so this host's peers use TLS too"));
        Ok(Self { remote, tls, local: local.ok(), waiting: VecDeque::new(), excess: Vec::new() })
    }

    /// Serves for the rest of the process's life.
    pub fn spawn(self, deliver: impl FnMut(Preamble, Link) + Send + 'static) -> io::Result<()> {
        self.spawn_pausable(deliver).map(drop)
    }

    /// Serves until it is paused. New connections then wait in the kernel.
    pub fn spawn_pausable(
        mut self,
        mut deliver: impl FnMut(Preamble, Link) + Send + 'static,
    ) -> io::Result<PausableThread<Self>> {
        PausableThread::spawn("acceptor", move |pause| {
            while !pause.is_set() {
                self.sleep(pause);
                for _ in 0..ACCEPTED_AT_ONCE {
                    if !self.accept() {
                        break;
                    }
                }
                self.read_preambles(&mut deliver);
            }
            self
        })
    }

    fn sleep(&self, pause: &PauseFlag) {
        let sockets = self.waiting.iter().map(|connection| connection.socket.as_fd()).chain([pause.as_fd()]);
        let listeners = [self.remote.as_ref().map(AsFd::as_fd), self.local.as_ref().map(AsFd::as_fd)];
        let all = sockets.chain(listeners.into_iter().flatten().filter(|_| self.excess.is_empty()));
        let mut fds: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let left =
            self.waiting.front().map(|oldest| oldest.deadline.saturating_duration_since(Instant::now()));
        let left = if self.excess.is_empty() { left } else { Some(RETRY_PAUSE) };
        // Whatever ended the sleep, every socket is tried next.
        let _ = poll(&mut fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
    }

    /// Returns whether a connection was added to `waiting`.
    fn accept(&mut self) -> bool {
        let before = self.waiting.len();
        if self.excess.is_empty() {
            self.accept_from_each();
        }
        let kept = self
            .excess
            .extract_if(.., |connection| ConnectionPurpose::Cluster.try_to_keep(&mut connection.socket));
        self.waiting.extend(
            kept.map(|kept| PendingConnection { deadline: Instant::now() + GREETING_TIMEOUT, ..kept }),
        );
        self.waiting.len() > before
    }

    fn accept_from_each(&mut self) {
        let remote = self.remote.iter().map(|tcp| -> io::Result<_> {
            let (socket, peer) = tcp.accept()?;
            dial::tune(&socket)?;
            // On `[::]`, an IPv4 peer comes in IPv6's form.
            let peer = std::net::SocketAddr::new(peer.ip().to_canonical(), peer.port());
            Ok((socket.into(), peer.to_string(), true))
        });
        let local =
            self.local.iter().map(|local| Ok((local.accept()?.0.into(), dial::THIS_HOST.to_owned(), false)));
        for accepted in remote.chain(local) {
            match accepted {
                Ok((socket, peer, needs_tls)) => {
                    let deadline = Instant::now();
                    self.excess.push(PendingConnection {
                        socket,
                        peer,
                        needs_tls,
                        preamble: Vec::new(),
                        deadline,
                    });
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted
                    ) => {}
                Err(error) => {
                    tracing::warn!(%error, "can't accept a connection");
                    std::thread::sleep(ACCEPT_PAUSE);
                }
            }
        }
    }

    fn read_preambles(&mut self, deliver: &mut impl FnMut(Preamble, Link)) {
        let now = Instant::now();
        let surplus = self.waiting.len().saturating_sub(MAX_WAITING);
        for (age_rank, mut connection) in std::mem::take(&mut self.waiting).into_iter().enumerate() {
            let outcome = match connection.read() {
                Ok(None) if connection.deadline > now && age_rank >= surplus => {
                    self.waiting.push_back(connection);
                    continue;
                }
                Ok(None) => Err(LinkError::Dropped("it stayed silent".into())),
                Ok(Some(preamble)) => self.wire_for(&connection).map(|wire| (preamble, wire)),
                Err(cause) => Err(cause),
            };
            match outcome {
                Ok((preamble, wire)) => {
                    deliver(preamble, Link::new(connection.socket, wire, connection.peer))
                }
                // A dialer that tries several addresses at once hangs up on all but one.
                Err(LinkError::Closed) if connection.preamble.is_empty() => {}
                Err(cause) => tracing::warn!(peer = connection.peer, "dropped a connection: {cause}"),
            }
        }
    }

    fn wire_for(&self, connection: &PendingConnection) -> Result<Wire, LinkError> {
        if !connection.needs_tls {
            return Ok(Wire::default());
        }
        let tls = self.tls.as_ref().ok_or_else(|| io::Error::other("the port has no certificate"))?;
        Ok(Wire::with_tls(TlsSession::server(tls)?))
    }
}

impl PendingConnection {
    /// Reads no further than the preamble: the rest is the shard's.
    fn read(&mut self) -> Result<Option<Preamble>, LinkError> {
        let mut bytes = [0; Preamble::BYTES];
        match rustix::net::recv(&self.socket, &mut bytes[self.preamble.len()..], RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(LinkError::Closed),
            Ok((count, _)) => self.preamble.extend(&bytes[self.preamble.len()..][..count]),
            Err(Errno::AGAIN) => {}
            Err(errno) => return Err(io::Error::from(errno).into()),
        }
        Ok(Preamble::parse(&self.preamble)?)
    }
}
