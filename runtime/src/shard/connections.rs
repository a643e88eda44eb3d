//! A shard's connections: reading what is ready, and writing once per peer and turn.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_lite::{AsyncRead, AsyncWrite};
use hyper::{Request, Response};
use kaon_schema::message::Refused;
use kaon_schema::{Encoder, Inbox, Message, limits};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::backend::ShardStream;
use super::buffer_pool::BufferPool;
use super::http_codec::{HEAD_BYTES, HttpCodec};
use super::network::{ConnId, HttpAnswer, Network, NewConnection};
use super::readiness::ReadyEvent;
use crate::net::dial::GREETING_TIMEOUT;
use crate::net::link::{Link, MAX_DESCRIPTORS};
use crate::net::liveness;
use crate::net::wire::{LinkError, Wire};
use crate::process::descriptors::ConnectionPurpose;

/// The most that is read from one socket in one turn.
const READ_BYTES: usize = 256 << 10;
/// Credit keeps an honest peer far below this much unread data.
const BACKLOG_BYTES: usize = 256 << 20;
/// The most connections that have shown no token yet. Beyond it the oldest is dropped.
const MAX_UNAUTHENTICATED: usize = 4096;

struct ShardConnection {
    socket: ShardStream,
    wire: Wire,
    peer: String,
    on_readable: Waker,
    on_writable: Waker,
    /// Whether it is on the list of those to write at the end of the turn.
    listed: bool,
    trusted: bool,
    /// Present if it speaks HTTP.
    http: Option<Box<HttpCodec>>,
}

/// An early turn (see `EventLoop::turn_early`) bypasses the back end, so it registers no waker.
impl ShardConnection {
    fn read(&mut self, buffer: &mut [u8], is_early: bool) -> Poll<io::Result<usize>> {
        if !is_early {
            return Pin::new(&mut self.socket).poll_read(&mut Context::from_waker(&self.on_readable), buffer);
        }
        match rustix::net::recv(&self.socket, buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => Poll::Pending,
            received => Poll::Ready(Ok(received?.0)),
        }
    }

    /// Returns whether all has gone.
    fn write(&mut self, is_early: bool) -> io::Result<bool> {
        if is_early {
            return self.wire.write_to(&self.socket);
        }
        let mut context = Context::from_waker(&self.on_writable);
        if !self.wire.write_descriptors(&self.socket)? {
            // The socket is full. Like any other bytes, they must wait until it is writable.
            return Ok(false);
        }
        self.wire.write_with(|bytes| match Pin::new(&mut self.socket).poll_write(&mut context, bytes) {
            Poll::Ready(written) => written,
            Poll::Pending => Ok(0),
        })
    }
}

/// A connection that no back end has.
struct DetachedConnection {
    link: Link,
    trusted: bool,
    http: Option<Box<HttpCodec>>,
}

/// The connections whose peers' hosts must keep answering.
#[derive(Default)]
struct SilenceLimits {
    /// With when each is next checked.
    limits: FxHashMap<ConnId, (Duration, Instant)>,
    checks: BTreeSet<(Instant, ConnId)>,
}

impl SilenceLimits {
    fn set(&mut self, conn: ConnId, limit: Duration, check: Instant) {
        self.remove(conn);
        self.limits.insert(conn, (limit, check));
        self.checks.insert((check, conn));
    }

    fn remove(&mut self, conn: ConnId) -> Option<Duration> {
        let (limit, check) = self.limits.remove(&conn)?;
        self.checks.remove(&(check, conn));
        Some(limit)
    }
}

/// A shard's connections, on their way to another thread.
#[derive(Default)]
pub(super) struct DetachedConnections {
    connections: Vec<(ConnId, DetachedConnection)>,
    unauthenticated: BTreeMap<ConnId, Instant>,
    silence: SilenceLimits,
    next_id: u64,
    closed: Vec<ClosedConnection>,
}

pub(super) struct ClosedConnection {
    pub conn: ConnId,
    pub peer: String,
    pub cause: LinkError,
}

pub(super) struct SocketNetwork {
    pub(super) now: Instant,
    /// Whether the turn runs inside the back end's own work, and so may not use it.
    pub(super) is_early: bool,
    /// Connections to read in the next turn, without waiting to hear that they are ready.
    pub(super) unread: Vec<ConnId>,
    pub(super) closed: Vec<ClosedConnection>,
    connections: FxHashMap<ConnId, ShardConnection>,
    /// The sockets of closed connections, until the back end may be told.
    pub(super) to_drop: Vec<ShardStream>,
    /// When each connection that has shown no token is dropped. Later ids have later deadlines.
    unauthenticated: BTreeMap<ConnId, Instant>,
    silence: SilenceLimits,
    /// Connections to write at the end of the turn, in the order of their first message.
    to_write: Vec<ConnId>,
    /// HTTP connections are written after the others. Each write may cost a wake-up, and the answer to a call is less
    /// urgent than the work that the call started.
    http_to_write: Vec<ConnId>,
    next_id: u64,
    encoder: Encoder,
    buffer: Vec<u8>,
    buffer_pool: BufferPool,
}

impl SocketNetwork {
    pub(super) fn new(
        DetachedConnections { connections, unauthenticated, silence, next_id, closed }: DetachedConnections,
    ) -> Self {
        let mut sockets = Self {
            now: Instant::now(),
            is_early: false,
            to_drop: Vec::new(),
            unread: Vec::new(),
            closed,
            connections: FxHashMap::default(),
            unauthenticated,
            silence,
            to_write: Vec::new(),
            http_to_write: Vec::new(),
            next_id,
            encoder: Encoder::default(),
            buffer: vec![0; READ_BYTES],
            buffer_pool: BufferPool::default(),
        };
        for (conn, detached) in connections {
            sockets.insert(conn, detached);
            sockets.mark_for_writing(conn);
        }
        sockets
    }

    /// Call between turns. What is half read or half written goes along.
    pub(super) fn pack(self) -> DetachedConnections {
        let Self { connections, unauthenticated, silence, next_id, closed, .. } = self;
        let mut detached =
            DetachedConnections { connections: Vec::new(), unauthenticated, silence, next_id, closed };
        for (conn, ShardConnection { socket, wire, peer, trusted, http, .. }) in connections {
            // glommio gives no descriptor back.
            match socket.as_fd().try_clone_to_owned() {
                Ok(fd) => detached
                    .connections
                    .push((conn, DetachedConnection { link: Link::new(fd, wire, peer), trusted, http })),
                Err(error) => detached.closed.push(ClosedConnection { conn, peer, cause: error.into() }),
            }
        }
        detached
    }

    pub(super) fn count(&self) -> usize {
        self.connections.len()
    }

    fn insert(&mut self, conn: ConnId, DetachedConnection { link, trusted, http }: DetachedConnection) {
        let connection = ShardConnection {
            socket: ShardStream::new(link.socket),
            wire: link.wire,
            peer: link.peer,
            on_readable: ReadyEvent::Readable(conn).waker(),
            on_writable: ReadyEvent::Writable(conn).waker(),
            listed: false,
            trusted,
            http,
        };
        self.connections.insert(conn, connection);
        self.unread.push(conn);
    }
}

impl Network for SocketNetwork {
    fn now(&self) -> Instant {
        self.now
    }

    fn adopt(&mut self, connection: NewConnection) -> ConnId {
        let link: Link = connection.open();
        assert!(!self.is_early, "an early turn takes no mail");
        let conn = ConnId(self.next_id);
        self.next_id += 1;
        let http = link.is_http.then(Box::default);
        self.insert(conn, DetachedConnection { link, trusted: false, http });
        self.unauthenticated.insert(conn, self.now + GREETING_TIMEOUT);
        conn
    }

    fn trust(&mut self, conn: ConnId) {
        self.unauthenticated.remove(&conn);
        if let Some(connection) = self.connections.get_mut(&conn) {
            connection.trusted = true;
        }
    }

    fn limit_silence(&mut self, conn: ConnId, limit: Duration) {
        if let Some(connection) = self.connections.get(&conn).filter(|it| it.wire.has_tls())
            && self.silence.limits.get(&conn).is_none_or(|&(old, _)| limit < old)
        {
            liveness::probe_within(&connection.socket, limit);
            self.silence.set(conn, limit, self.now + limit);
        }
    }

    fn has_room_for(&self, conn: ConnId, purpose: ConnectionPurpose) -> bool {
        self.connections.get(&conn).is_none_or(|connection| purpose.may_keep(&connection.socket))
    }

    fn send_message(&mut self, conn: ConnId, message: Message) {
        self.mark_for_writing(conn);
        if let Some(connection) = self.connections.get_mut(&conn) {
            self.encoder.encode(&message, &mut connection.wire.outbox);
        }
    }

    fn send_with_descriptors(&mut self, conn: ConnId, message: Message, descriptors: Vec<OwnedFd>) {
        self.send_message(conn, message);
        let Some(connection) = self.connections.get_mut(&conn).filter(|it| !it.wire.has_tls()) else {
            return;
        };
        connection.wire.descriptors.extend(descriptors);
        if connection.wire.descriptors.len() > MAX_DESCRIPTORS {
            self.close(
                conn,
                LinkError::Dropped(format!("it left over {MAX_DESCRIPTORS} descriptors unread")),
            );
        }
    }

    fn forward(&mut self, conn: ConnId, frame: &[u8]) {
        self.mark_for_writing(conn);
        if let Some(connection) = self.connections.get_mut(&conn) {
            connection.wire.outbox.extend_from_slice(frame);
        }
    }

    fn answer(&mut self, conn: ConnId, answer: HttpAnswer) {
        self.mark_for_writing(conn);
        let Some(ShardConnection { http: Some(http), wire, .. }) = self.connections.get_mut(&conn) else {
            return;
        };
        match answer {
            HttpAnswer::Whole(response) => http.respond(&response, &mut wire.outbox),
            HttpAnswer::Stream(head) => HttpCodec::begin_stream(&head, &mut wire.outbox),
            HttpAnswer::Chunk(bytes) => http.send_chunk(&bytes, &mut wire.outbox),
        }
        // Its next request may have come already.
        if !wire.inbox.waiting().is_empty() {
            self.unread.push(conn);
        }
    }

    fn backlog(&self, conn: ConnId) -> usize {
        self.connections.get(&conn).map_or(0, |connection| connection.wire.backlog())
    }

    fn close(&mut self, conn: ConnId, cause: LinkError) {
        let refusal = match &cause {
            _ if self.is_http(conn) => None,
            LinkError::Dropped(why) => Some(Refused::new(why)),
            LinkError::Unauthorized(why) => Some(Refused { is_unauthorized: true, ..Refused::new(*why) }),
            LinkError::Busy => Some(Refused { is_busy: true, ..Refused::new(cause.to_string()) }),
            LinkError::Frame(_) | LinkError::Unexpected(_) => {
                Some(Refused::new(format!("this side broke the protocol: {cause}")))
            }
            _ => None,
        };
        if let Some(refused) = refusal {
            self.send_message(conn, refused.into());
        }
        self.unauthenticated.remove(&conn);
        self.silence.remove(conn);
        if let Some(mut connection) = self.connections.remove(&conn) {
            // The refusal is sent only if the socket takes it at once.
            let _ = connection.write(true);
            self.to_drop.push(connection.socket);
            self.closed.push(ClosedConnection { conn, peer: connection.peer, cause });
        }
    }
}

impl SocketNetwork {
    pub(super) fn mark_for_writing(&mut self, conn: ConnId) {
        if let Some(connection) = self.connections.get_mut(&conn)
            && !std::mem::replace(&mut connection.listed, true)
        {
            self.buffer_pool.lend(&mut connection.wire.outbox);
            if connection.http.is_some() {
                self.http_to_write.push(conn);
            } else {
                self.to_write.push(conn);
            }
        }
    }

    /// Reads the socket, and lends out the inbox. The error, if any, comes after the frames in it.
    pub(super) fn read(&mut self, conn: ConnId) -> Option<(Inbox, Result<(), LinkError>)> {
        let connection = self.connections.get_mut(&conn)?;
        self.buffer_pool.lend_inbox(&mut connection.wire.inbox);
        let mut budget = READ_BYTES;
        let outcome = loop {
            match connection.read(&mut self.buffer, self.is_early) {
                Poll::Pending => break Ok(()),
                Poll::Ready(Ok(0)) => break Err(LinkError::Closed),
                Poll::Ready(Err(error)) => break Err(ended_by(error)),
                Poll::Ready(Ok(bytes)) => {
                    if let Err(error) = connection.wire.receive(&self.buffer[..bytes]) {
                        break Err(error);
                    }
                    budget = budget.saturating_sub(bytes);
                    if budget == 0 || self.is_early {
                        if !self.is_early {
                            self.unread.push(conn);
                        }
                        break Ok(());
                    }
                }
            }
        };
        let inbox = std::mem::take(&mut connection.wire.inbox);
        if connection.wire.tls_wants_write() {
            self.mark_for_writing(conn);
        }
        Some((inbox, outcome))
    }

    pub(super) fn restore(&mut self, conn: ConnId, inbox: Inbox) {
        if let Some(connection) = self.connections.get_mut(&conn) {
            connection.wire.inbox = self.buffer_pool.take_back_inbox(inbox);
        }
    }

    pub(super) fn is_http(&self, conn: ConnId) -> bool {
        self.connections.get(&conn).is_some_and(|connection| connection.http.is_some())
    }

    /// The next whole request, once the last is answered. A peer that `admit` knows is trusted from then on.
    pub(super) fn next_request(
        &mut self,
        conn: ConnId,
        inbox: &mut Inbox,
        admit: impl FnOnce(&Request<Vec<u8>>) -> Option<usize>,
    ) -> Result<Option<Request<Vec<u8>>>, LinkError> {
        let Some(ShardConnection { http: Some(http), wire, .. }) = self.connections.get_mut(&conn) else {
            return Ok(None);
        };
        let admit = |head: &_| {
            let max_body_bytes = admit(head)?;
            self.unauthenticated.remove(&conn);
            Some(max_body_bytes)
        };
        let next = http.next(inbox, &mut wire.outbox, admit);
        if !wire.outbox.is_empty() {
            self.mark_for_writing(conn);
        }
        match next {
            Ok(None) if inbox.waiting().len() > READ_BYTES + HEAD_BYTES => {
                Err(LinkError::Dropped("it sent far ahead of its answers".into()))
            }
            Ok(request) => Ok(request),
            Err((status, why)) => {
                let response = Response::builder().status(status).body(format!("{why}\n").into());
                self.answer(conn, HttpAnswer::Whole(response.expect("it has no header")));
                Ok(None)
            }
        }
    }

    /// The largest frame that the connection may send, if it is open.
    pub(super) fn frame_limit(&self, conn: ConnId) -> Option<usize> {
        Some(if self.connections.get(&conn)?.trusted { limits::FRAME_BYTES } else { limits::GREETING_BYTES })
    }

    pub(super) fn write_all(&mut self) {
        let mut to_write = std::mem::take(&mut self.to_write);
        to_write.append(&mut self.http_to_write);
        to_write.retain(|&conn| {
            let Some(connection) = self.connections.get_mut(&conn) else { return false };
            for buffer in connection.wire.buffers() {
                self.buffer_pool.lend(buffer);
            }
            let written = connection.write(self.is_early);
            for buffer in connection.wire.buffers() {
                self.buffer_pool.take_back(buffer);
            }
            let stays_listed = self.is_early && matches!(written, Ok(false));
            connection.listed = stays_listed;
            match written {
                Err(error) => self.close(conn, ended_by(error)),
                Ok(true) if connection.http.as_ref().is_some_and(|it| it.is_closing()) => {
                    self.close(conn, LinkError::Closed)
                }
                Ok(_) if connection.wire.backlog() > BACKLOG_BYTES => {
                    self.close(
                        conn,
                        LinkError::Dropped(format!("it left over {BACKLOG_BYTES} bytes unread")),
                    );
                }
                Ok(_) => {}
            }
            stays_listed
        });
        // Anything that was listed meanwhile has been closed, so the old list and its memory can come back.
        self.to_write = to_write;
    }

    /// Ends the connections whose peers' hosts are gone.
    pub(super) fn expire_silent(&mut self) {
        while let Some(&(_, conn)) = self.silence.checks.first().filter(|(due, _)| *due <= self.now) {
            let Some((limit, connection)) = self.silence.remove(conn).zip(self.connections.get(&conn)) else {
                continue;
            };
            match liveness::next_check(&connection.socket, limit) {
                Some(pause) => self.silence.set(conn, limit, self.now + pause),
                None => self.close(conn, LinkError::Silent),
            }
        }
    }

    pub(super) fn next_silence_check(&self) -> Option<Instant> {
        self.silence.checks.first().map(|&(due, _)| due)
    }

    /// Drops unauthenticated connections that are out of time or room, and says when the next one is due.
    pub(super) fn expire_unauthenticated(&mut self) -> Option<Instant> {
        loop {
            let (&conn, &deadline) = self.unauthenticated.first_key_value()?;
            if deadline > self.now && self.unauthenticated.len() <= MAX_UNAUTHENTICATED {
                return Some(deadline);
            }
            self.close(conn, LinkError::Dropped("it stayed silent, and showed no token".into()));
        }
    }
}

fn ended_by(error: io::Error) -> LinkError {
    match error.kind() {
        io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => LinkError::Closed,
        _ => error.into(),
    }
}
