//! A daemon's HTTP port. hyper serves it on an async executor, on an unpinned thread that starts with the first
//! connection. So a scrape neither holds up a shard nor waits for a shard's cpu. Each connection passes through a shard
//! on its way there, so an answer to `/health` shows that this shard is running.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, FutureExt};
use futures_rustls::TlsAcceptor;
use http_body_util::Full;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::rt::ReadBufCursor;
use rustls::ServerConfig;
use serde::{Deserialize, Serialize};

use super::executor::{self, AsyncExecutor, AsyncStream};
use super::routes::HttpRoutes;
use crate::net::acceptor::ACCEPT_PAUSE;
use crate::net::dial::{GREETING_TIMEOUT, tune};
use crate::net::link::Link;
use crate::net::tls_session::TlsSession;
use crate::net::wire::{LinkError, Wire};
use crate::process::descriptors::{self, ConnectionPurpose, RETRY_PAUSE};
use crate::process::pause::PausableThread;
use crate::process::threads::spawn_pinned;
use crate::saved::{As, Descriptor};
use crate::shard::mailbox::{MAX_BATCHES, Mailbox, Sender};

const MAX_CONNECTIONS: u64 = 128;
const IDLE_TIME: Duration = Duration::from_secs(120);

/// A bound HTTP port.
#[derive(Serialize, Deserialize)]
pub struct HttpListener {
    #[serde(with = "As::<Descriptor>")]
    tcp: TcpListener,
    /// It isn't saved.
    #[serde(skip)]
    pub tls: Option<Arc<ServerConfig>>,
}

struct Accepted {
    socket: TcpStream,
    tls: Option<Arc<ServerConfig>>,
    /// How many of its listener's connections are open.
    open: Arc<AtomicUsize>,
}

/// An accepted connection, on its way to a shard.
pub struct HttpConnection {
    accepted: Accepted,
    server: Sender<(Accepted, HttpRoutes)>,
}

impl HttpListener {
    /// Binds a port. It speaks plain HTTP on loopback or without `tls`, and TLS otherwise.
    pub fn bind(address: &str, tls: Option<Arc<ServerConfig>>) -> io::Result<Self> {
        let tcp = TcpListener::bind(address)?;
        tcp.set_nonblocking(true)?;
        let loopback = tcp.local_addr()?.ip().is_loopback();
        Ok(Self { tcp, tls: tls.filter(|_| !loopback) })
    }

    /// The bound address.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }

    /// As [`Self::spawn`], for a shard that answers requests within its turns, and bounds its connections itself.
    pub fn spawn_links(self, mut deliver: impl FnMut(Link) + Send + 'static) -> io::Result<()> {
        // Some clients open a connection for each call.
        rustix::net::listen(&self.tcp, i32::MAX)?;
        self.accept_for(ConnectionPurpose::Client, move |connection| {
            if let Ok(link) = connection.into_link() {
                deliver(link);
            }
        })
        .map(drop)
    }

    /// Accepts on a thread of its own, for the rest of the process's life.
    pub fn spawn(self, deliver: impl FnMut(HttpConnection) + Send + 'static) -> io::Result<()> {
        self.spawn_pausable(deliver).map(drop)
    }

    /// Accepts until it is paused. New connections then wait in the kernel.
    pub fn spawn_pausable(
        self,
        mut deliver: impl FnMut(HttpConnection) + Send + 'static,
    ) -> io::Result<PausableThread<Self>> {
        let (server, mailbox) = Mailbox::new()?;
        let mut unstarted = Some(mailbox);
        // These connections are few, so they may use the reserve: then `/health` is answered however many clients there are.
        self.accept_for(ConnectionPurpose::Cluster, move |accepted| {
            if let Some(mailbox) = unstarted.take()
                && let Err(error) = spawn_pinned("http".into(), None, move || run_server(mailbox))
            {
                tracing::error!(%error, "can't serve HTTP");
            }
            deliver(HttpConnection { accepted, server: server.clone() });
        })
    }

    fn accept_for(
        self,
        purpose: ConnectionPurpose,
        mut deliver: impl FnMut(Accepted) + Send + 'static,
    ) -> io::Result<PausableThread<Self>> {
        let open = Arc::new(AtomicUsize::new(0));
        PausableThread::spawn("http-acceptor", move |pause| {
            while pause.wait_for(&self.tcp) {
                let max = (descriptors::limit() / 16).clamp(2, MAX_CONNECTIONS) as usize;
                match self.tcp.accept().map(|(socket, _)| socket) {
                    Ok(socket) if open.load(Ordering::Relaxed) < max => {
                        let mut socket = socket.into();
                        while !purpose.try_to_keep(&mut socket) && !pause.is_set() {
                            std::thread::sleep(RETRY_PAUSE);
                        }
                        open.fetch_add(1, Ordering::Relaxed);
                        deliver(Accepted {
                            socket: socket.into(),
                            tls: self.tls.clone(),
                            open: open.clone(),
                        });
                    }
                    Ok(socket) => {
                        let peer = socket.peer_addr().map(|peer| peer.to_string()).unwrap_or_default();
                        tracing::warn!(peer, "dropped an HTTP connection: {max} are open")
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) => {
                        tracing::warn!(%error, "can't accept an HTTP connection");
                        std::thread::sleep(ACCEPT_PAUSE);
                    }
                }
            }
            self
        })
    }
}

impl HttpConnection {
    /// As [`Link::http`].
    pub fn into_link(self) -> io::Result<Link> {
        self.accepted.into_link()
    }

    /// Has the HTTP thread answer its requests. It doesn't block, since that thread's mailbox has room for all
    /// connections that can be open.
    pub fn serve(self, routes: HttpRoutes) {
        const { assert!(MAX_CONNECTIONS <= MAX_BATCHES as u64) };
        self.server.deliver(vec![(self.accepted, routes)]);
    }
}

fn run_server(mailbox: Mailbox<(Accepted, HttpRoutes)>) {
    let started = AsyncExecutor::new().map_err(io::Error::other).and_then(|executor| {
        let wake_socket = mailbox.as_fd().try_clone_to_owned()?;
        executor.run(async move {
            let mut wake_socket = AsyncStream::new(wake_socket);
            while let Ok(1..) = wake_socket.read(&mut [0; 8]).await {
                mailbox.waker.reset();
                for (accepted, routes) in std::iter::from_fn(|| mailbox.take()).flatten() {
                    accepted.serve(routes);
                }
            }
        });
        Ok(())
    });
    if let Err(error) = started {
        tracing::error!(%error, "can't serve HTTP");
    }
}

impl Accepted {
    fn into_link(self) -> io::Result<Link> {
        self.open.fetch_sub(1, Ordering::Relaxed);
        Link::http(self.socket, self.tls)
    }

    fn serve(self, routes: HttpRoutes) {
        let Self { socket, tls, open } = self;
        let _ = socket.set_nodelay(true);
        let stream = AsyncStream::new(socket.into());
        executor::spawn(async move {
            let deadline = Cell::new(Instant::now() + GREETING_TIMEOUT);
            let exchange = async {
                match tls {
                    None => exchange(stream, &routes, &deadline).await,
                    Some(tls) => match TlsAcceptor::from(tls).accept(stream).await {
                        Ok(stream) => exchange(stream, &routes, &deadline).await,
                        Err(error) => tracing::warn!(%error, "dropped an HTTP connection"),
                    },
                }
            };
            let idle_timeout = async {
                while Instant::now() < deadline.get() {
                    executor::sleep_until(deadline.get()).await;
                }
            };
            exchange.or(idle_timeout).await;
            open.fetch_sub(1, Ordering::Relaxed);
        });
    }
}

impl Link {
    /// A link whose requests go to [`Shard::on_request`](crate::Shard::on_request).
    pub fn http(socket: TcpStream, tls: Option<Arc<ServerConfig>>) -> io::Result<Self> {
        if !ConnectionPurpose::Cluster.may_keep(&socket) {
            return Err(io::Error::other(LinkError::Busy));
        }
        tune(&socket)?;
        let tls = tls.as_deref().map(TlsSession::server).transpose().map_err(io::Error::other)?;
        let (wire, peer) = (tls.map(Wire::with_tls), socket.peer_addr()?.to_string());
        let mut link = Self::new(socket.into(), wire.unwrap_or_default(), peer);
        link.is_http = true;
        Ok(link)
    }
}

/// Only a peer that shows a token keeps its connection.
async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: &HttpRoutes,
    deadline: &Cell<Instant>,
) {
    let service = hyper::service::service_fn(async |request| {
        let bearer = routes.bearer(&request);
        let is_known = bearer.is_some();
        if is_known {
            deadline.set(Instant::now() + IDLE_TIME);
        }
        let mut response = routes.answer(request, bearer).await;
        if !is_known {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok::<_, Infallible>(response.map(Full::new))
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    if let Err(error) = server.half_close(true).serve_connection(HyperIo(stream), service).await {
        tracing::warn!(%error, "dropped an HTTP connection");
    }
}

/// Gives a stream hyper's I/O traits.
struct HyperIo<S>(S);

impl<S: AsyncRead + Unpin> hyper::rt::Read for HyperIo<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        mut out: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let mut bytes = [0; 4096];
        let room = out.remaining().min(bytes.len());
        let count = ready!(Pin::new(&mut self.0).poll_read(context, &mut bytes[..room]))?;
        out.put_slice(&bytes[..count]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> hyper::rt::Write for HyperIo<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_close(context)
    }
}
