//! A shard's connections: taking in what has come, and sending once per peer and turn.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::{Request, Response};
use kaon_schema::message::Refused;
use kaon_schema::{Encoder, Inbox, Message, limits};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use serde::{Deserialize, Serialize};

use super::backend::{Backend, Event, FilledBuffer, Outgoing};
use super::buffer_pool::BufferPool;
use super::http_codec::{HEAD_BYTES, HttpCodec};
use super::network::{ConnId, HttpAnswer, Network, NewConnection};
use crate::net::dial::GREETING_TIMEOUT;
use crate::net::link::{Link, MAX_DESCRIPTORS};
use crate::net::liveness;
use crate::net::wire::{LinkError, Wire};
use crate::process::descriptors::ConnectionPurpose;
use crate::saved::{As, Descriptor, Monotonic, Same};

/// The most that one read takes from a socket.
const READ_BYTES: usize = 256 << 10;
/// Credit keeps an honest peer far below this much unread data.
const BACKLOG_BYTES: usize = 256 << 20;
/// The most connections that have shown no token yet. Beyond it the oldest is dropped.
const MAX_UNAUTHENTICATED: usize = 4096;
/// What the back end knows the mailbox's socket as.
const MAILBOX: ConnId = ConnId(u64::MAX >> 8);

#[derive(Serialize, Deserialize)]
struct ShardConnection {
    #[serde(with = "As::<Descriptor>")]
    socket: OwnedFd,
    wire: Wire,
    peer: String,
    /// Whether it is on the list of those to write at the end of the turn.
    #[serde(skip)]
    listed: bool,
    /// Whether its socket takes nothing more, until the back end says so.
    #[serde(skip)]
    is_full: bool,
    trusted: bool,
    /// Present if it speaks HTTP.
    http: Option<Box<HttpCodec>>,
}

impl ShardConnection {
    /// Whether it ends once all has gone.
    fn is_closing(&self) -> bool {
        self.http.as_ref().is_some_and(|http| http.is_closing())
    }
}

/// Where a connection's next bytes are.
pub(super) enum Source {
    Inbox,
    Buffer(FilledBuffer),
    Socket,
}

/// The connections whose peers' hosts must keep answering.
#[derive(Default, Serialize, Deserialize)]
struct SilenceLimits {
    /// With when each is next checked.
    #[serde(with = "As::<BTreeMap<Same, (Same, Monotonic)>>")]
    limits: BTreeMap<ConnId, (Duration, Instant)>,
    #[serde(with = "As::<BTreeSet<(Monotonic, Same)>>")]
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

pub(super) struct ClosedConnection {
    pub conn: ConnId,
    pub peer: String,
    pub cause: LinkError,
}

/// The connections of a shard that doesn't run. Nothing is read from them or written to them.
#[derive(Default, Serialize, Deserialize)]
pub struct PausedNetwork {
    connections: FxHashMap<ConnId, ShardConnection>,
    #[serde(with = "As::<BTreeMap<Same, Monotonic>>")]
    unauthenticated: BTreeMap<ConnId, Instant>,
    silence: SilenceLimits,
    next_id: u64,
}

impl PausedNetwork {
    /// A connection's socket, and its peer's name or address.
    pub fn socket(&self, conn: ConnId) -> Option<(BorrowedFd<'_>, &str)> {
        self.connections.get(&conn).map(|it| (it.socket.as_fd(), &*it.peer))
    }
}

pub(super) struct SocketNetwork {
    pub(super) now: Instant,
    backend: Box<dyn Backend>,
    wake_socket: Arc<UnixStream>,
    /// Connections whose inboxes may hold something for the next turn.
    pub(super) unread: Vec<ConnId>,
    pub(super) closed: Vec<ClosedConnection>,
    connections: FxHashMap<ConnId, ShardConnection>,
    /// When each connection that has shown no token is dropped. Later ids have later deadlines.
    unauthenticated: BTreeMap<ConnId, Instant>,
    silence: SilenceLimits,
    /// Connections to write at the end of the turn, in the order of their first message.
    to_write: Vec<ConnId>,
    /// HTTP connections are written after the others. Each write may cost a wake-up, and the answer to a call is less
    /// urgent than the work that the call started.
    http_to_write: Vec<ConnId>,
    /// Connections whose bytes go out with the next exchange.
    to_send: Vec<ConnId>,
    next_id: u64,
    encoder: Encoder,
    buffer: Vec<u8>,
    buffer_pool: BufferPool,
}

impl SocketNetwork {
    pub(super) fn new(mut backend: Box<dyn Backend>, wake_socket: Arc<UnixStream>) -> io::Result<Self> {
        backend.add(MAILBOX, wake_socket.as_fd())?;
        Ok(Self {
            now: Instant::now(),
            backend,
            wake_socket,
            unread: Vec::new(),
            closed: Vec::new(),
            connections: FxHashMap::default(),
            unauthenticated: BTreeMap::new(),
            silence: SilenceLimits::default(),
            to_write: Vec::new(),
            http_to_write: Vec::new(),
            to_send: Vec::new(),
            next_id: 0,
            encoder: Encoder::default(),
            buffer: vec![0; READ_BYTES],
            buffer_pool: BufferPool::default(),
        })
    }
}

/// Pausing and resuming.
impl SocketNetwork {
    /// Takes over these connections, under the ids that they had. It must have none of its own yet.
    pub(super) fn resume(&mut self, paused: PausedNetwork) {
        PausedNetwork {
            connections: self.connections,
            unauthenticated: self.unauthenticated,
            silence: self.silence,
            next_id: self.next_id,
        } = paused;
        for (&conn, connection) in &mut self.connections {
            (connection.listed, connection.is_full) = (false, false);
            self.unread.push(conn);
        }
        self.unread.sort_unstable();
        for conn in self.unread.clone() {
            if let Err(error) = self.backend.add(conn, self.connections[&conn].socket.as_fd()) {
                self.close(conn, error.into());
            }
        }
    }

    pub(super) fn has_handshakes(&self) -> bool {
        self.unauthenticated
            .keys()
            .any(|conn| self.connections.get(conn).is_some_and(|it| it.wire.is_handshaking()))
    }

    /// As [`Backend::stop_receiving`]. It leaves out the events whose handling would start another receive.
    pub(super) fn stop_receiving(&mut self, events: &mut Vec<Event>) {
        self.backend.stop_receiving(events);
        events.retain(|event| !matches!(event, Event::Readable(_) | Event::ReceiveFailed(MAILBOX, _)));
    }

    pub(super) fn is_receiving(&self) -> bool {
        self.backend.is_receiving()
    }

    /// Closes the connections that can't be saved.
    pub(super) fn make_savable(&mut self) {
        let failed =
            self.connections.iter_mut().filter_map(|(&conn, it)| Some((conn, it.wire.make_savable().err()?)));
        for (conn, error) in Vec::from_iter(failed) {
            self.close(conn, io::Error::other(format!("it can't go on through a reload: {error}")).into());
        }
    }

    pub(super) fn into_paused(self) -> PausedNetwork {
        let Self { connections, unauthenticated, silence, next_id, .. } = self;
        PausedNetwork { connections, unauthenticated, silence, next_id }
    }
}

impl Network for SocketNetwork {
    fn now(&self) -> Instant {
        self.now
    }

    fn adopt(&mut self, connection: NewConnection) -> ConnId {
        let Link { socket, wire, peer, is_http, .. } = connection.open();
        let conn = ConnId(self.next_id);
        self.next_id += 1;
        let added = self.backend.add(conn, socket.as_fd());
        let http = is_http.then(Box::default);
        let connection =
            ShardConnection { socket, wire, peer, listed: false, is_full: false, trusted: false, http };
        self.connections.insert(conn, connection);
        self.unauthenticated.insert(conn, self.now + GREETING_TIMEOUT);
        self.unread.push(conn);
        if let Err(error) = added {
            self.close(conn, error.into());
        }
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
            let _ = connection.wire.write_to(&connection.socket);
            self.backend.remove(conn, connection.socket.as_fd());
            self.closed.push(ClosedConnection { conn, peer: connection.peer, cause });
        }
    }
}

impl SocketNetwork {
    fn mark_for_writing(&mut self, conn: ConnId) {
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

    /// Takes in the bytes, and lends out the inbox. The error, if any, comes after the frames in it.
    pub(super) fn read(&mut self, conn: ConnId, source: Source) -> Option<(Inbox, Result<(), LinkError>)> {
        if conn == MAILBOX && matches!(source, Source::Socket) {
            let _ = rustix::net::recv(&self.wake_socket, &mut self.buffer[..], RecvFlags::DONTWAIT);
            self.backend.after_read(MAILBOX, self.wake_socket.as_fd());
        }
        let connection = self.connections.get_mut(&conn)?;
        self.buffer_pool.lend_inbox(&mut connection.wire.inbox);
        let outcome = match source {
            Source::Inbox => Ok(()),
            Source::Buffer(buffer) => connection.wire.receive(self.backend.bytes(&buffer)),
            Source::Socket => {
                let outcome =
                    match rustix::net::recv(&connection.socket, &mut self.buffer[..], RecvFlags::DONTWAIT) {
                        Ok((0, _)) => Err(LinkError::Closed),
                        Ok((count, _)) => connection.wire.receive(&self.buffer[..count]),
                        Err(Errno::AGAIN | Errno::INTR) => Ok(()),
                        Err(errno) => Err(ended_by(errno.into())),
                    };
                outcome.inspect(|()| self.backend.after_read(conn, connection.socket.as_fd()))
            }
        };
        let inbox = std::mem::take(&mut connection.wire.inbox);
        if connection.wire.tls_wants_write() || (!connection.is_full && connection.wire.backlog() > 0) {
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

    pub(super) fn on_writable(&mut self, conn: ConnId) {
        self.mark_for_writing(conn);
        if let Err(error) = self.set_full(conn, false) {
            self.on_failed(conn, error);
        }
    }

    pub(super) fn on_failed(&mut self, conn: ConnId, error: io::Error) {
        if conn == MAILBOX {
            self.backend.after_read(MAILBOX, self.wake_socket.as_fd());
        }
        self.close(conn, ended_by(error));
    }

    fn set_full(&mut self, conn: ConnId, is_full: bool) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(&conn).filter(|it| it.is_full != is_full) else {
            return Ok(());
        };
        connection.is_full = is_full;
        self.backend.watch_writable(conn, connection.socket.as_fd(), is_full)
    }

    /// Makes what the turn has queued ready for the next exchange. It may close connections.
    pub(super) fn prepare_sends(&mut self) {
        // A turn may end several times, and each connection is sent to once.
        let mut to_write = std::mem::take(&mut self.to_send);
        to_write.append(&mut self.to_write);
        to_write.append(&mut self.http_to_write);
        to_write.retain(|&conn| {
            self.prepare_send(conn).unwrap_or_else(|cause| {
                self.close(conn, cause);
                false
            })
        });
        self.to_send = to_write;
    }

    /// Returns whether the connection has bytes for the back end, and so stays listed.
    fn prepare_send(&mut self, conn: ConnId) -> Result<bool, LinkError> {
        let Some(connection) = self.connections.get_mut(&conn) else { return Ok(false) };
        if connection.wire.backlog() > BACKLOG_BYTES {
            return Err(LinkError::Dropped(format!("it left over {BACKLOG_BYTES} bytes unread")));
        }
        connection.listed = false;
        if connection.is_full {
            return Ok(false);
        }
        if connection.is_closing() || !connection.wire.descriptors.is_empty() {
            match connection.wire.write_to(&connection.socket).map_err(ended_by)? {
                true if connection.is_closing() => return Err(LinkError::Closed),
                true => {}
                false => self.set_full(conn, true)?,
            }
            return Ok(false);
        }
        for buffer in connection.wire.buffers() {
            self.buffer_pool.lend(buffer);
        }
        connection.wire.seal_if_sent()?;
        for buffer in connection.wire.buffers() {
            self.buffer_pool.take_back(buffer);
        }
        connection.listed = !connection.wire.unsent().is_empty();
        Ok(connection.listed)
    }

    /// As [`Backend::exchange`], with the sends that are prepared. `events` must be empty.
    pub(super) fn exchange(&mut self, mut timeout: Option<Duration>, events: &mut Vec<Event>) {
        let mut to_send = std::mem::take(&mut self.to_send);
        let open = || to_send.iter().filter_map(|&conn| Some((conn, self.connections.get(&conn)?)));
        // What was queued behind these bytes follows in the next turn.
        if open().any(|(_, connection)| connection.wire.has_unsealed()) {
            timeout = Some(Duration::ZERO);
        }
        let mut sends =
            open().map(|(conn, it)| Outgoing { conn, socket: it.socket.as_fd(), bytes: it.wire.unsent() });
        self.backend.exchange(&mut sends, timeout, events);

        // A failure is handled last, after whatever its peer said before it left.
        let short_sends =
            Vec::from_iter(events.extract_if(.., |event| matches!(event, Event::ShortSend(..))));
        for event in short_sends {
            let Event::ShortSend(conn, sent) = event else { continue };
            let Some(connection) = self.connections.get_mut(&conn) else { continue };
            connection.listed = false;
            let sent = sent.map(|count| connection.wire.on_sent(count));
            if let Err(error) = sent.and_then(|()| self.set_full(conn, true)) {
                events.push(Event::ShortSend(conn, Err(error)));
            }
        }
        for conn in to_send.drain(..) {
            let Some(connection) = self.connections.get_mut(&conn).filter(|it| it.listed) else { continue };
            connection.listed = false;
            connection.wire.on_sent(connection.wire.unsent().len());
            for buffer in connection.wire.buffers() {
                self.buffer_pool.take_back(buffer);
            }
            if connection.wire.has_unsealed() {
                events.push(Event::Writable(conn));
            }
        }
        self.to_send = to_send;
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
