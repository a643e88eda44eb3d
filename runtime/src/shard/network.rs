//! The two traits between a daemon's logic and the world: `Shard` is the logic, and `Network` is all that it can do.
//! Real sockets implement `Network` in a daemon, and a model does in the simulator.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use hyper::{Request, Response};
use kaon_schema::Message;
use serde::{Deserialize, Serialize};

use crate::net::wire::LinkError;
use crate::process::descriptors::ConnectionPurpose;

/// One connection of one shard. Never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnId(pub u64);

/// A new connection on its way to a shard, in whatever form that shard's [`Network`] takes. For sockets it is a
/// [`Link`](crate::Link).
pub struct NewConnection(Box<dyn Any + Send>);

impl NewConnection {
    /// Wraps it.
    pub fn new(connection: impl Any + Send) -> Self {
        Self(Box::new(connection))
    }

    /// Unwraps it, for the network.
    pub fn open<T: Any>(self) -> T {
        *self.0.downcast().expect("a connection goes to the kind of network that it is from")
    }
}

/// What is sent on a connection that speaks HTTP.
pub enum HttpAnswer {
    /// A whole response. The next request is read after it.
    Whole(Response<Vec<u8>>),
    /// The head of a response whose body follows in chunks.
    Stream(Response<()>),
    /// A chunk of that body. An empty one ends the body and the connection.
    Chunk(Vec<u8>),
}

/// The logic of one shard. No method may block.
pub trait Shard: 'static {
    /// What other threads send it.
    type Mail: Send + 'static;

    /// Handles mail. A turn's mail comes before its messages.
    fn on_mail(&mut self, mail: Self::Mail, io: &mut Io);

    /// Handles a message, which came as `frame`. An error closes the connection.
    fn on_message(
        &mut self,
        conn: ConnId,
        message: Message,
        frame: &[u8],
        io: &mut Io,
    ) -> Result<(), LinkError>;

    /// Given the head of an HTTP request: how large its body may be, if its peer is known.
    fn admit(&self, _conn: ConnId, _head: &Request<Vec<u8>>) -> Option<usize> {
        None
    }

    /// Handles an HTTP request. Its connection is read again once that is [answered](Network::answer).
    fn on_request(&mut self, conn: ConnId, _request: Request<Vec<u8>>, io: &mut Io) {
        io.close(conn, LinkError::Unexpected("HTTP"));
    }

    /// Hears, once, that a connection has ended, whichever side ended it.
    fn on_closed(&mut self, conn: ConnId, peer: &str, cause: LinkError, io: &mut Io);

    /// Acts on what the turn brought and on the time, and says when it next needs a turn.
    fn end_turn(&mut self, io: &mut Io) -> Option<Instant>;

    /// Whether its thread is to end, and give it back as a [`PausedShard`](crate::PausedShard).
    fn wants_pause(&self) -> bool {
        false
    }
}

/// What a shard can do during a turn. A call that names a closed connection does nothing.
pub trait Network {
    /// When this turn began.
    fn now(&self) -> Instant;

    /// Takes over a connection that came by mail. Until it is [trusted](Self::trust), its frames must be small
    /// and its time is short.
    fn adopt(&mut self, connection: NewConnection) -> ConnId;

    /// Lifts the limits on a connection whose peer is known.
    fn trust(&mut self, conn: ConnId);

    /// Ends a connection once its peer's host has answered nothing for this long. A peer that is only stalled stays.
    /// Of several limits, the shortest counts.
    fn limit_silence(&mut self, _conn: ConnId, _limit: Duration) {}

    /// Whether there are descriptors enough to keep a connection for this. If not, close it as [`LinkError::Busy`].
    fn has_room_for(&self, _conn: ConnId, _purpose: ConnectionPurpose) -> bool {
        true
    }

    /// Queues a message for the end of the turn.
    fn send_message(&mut self, conn: ConnId, message: Message);

    /// As [`Self::send_message`]. The descriptors reach a peer on a Unix socket no later than the message does.
    fn send_with_descriptors(&mut self, conn: ConnId, message: Message, _descriptors: Vec<OwnedFd>) {
        self.send_message(conn, message);
    }

    /// Queues a frame as it came from another connection.
    fn forward(&mut self, conn: ConnId, frame: &[u8]);

    /// Queues HTTP for the end of the turn.
    fn answer(&mut self, conn: ConnId, answer: HttpAnswer);

    /// The bytes that were queued for a connection, and that it has not taken yet.
    fn backlog(&self, conn: ConnId) -> usize;

    /// Ends a connection, and tells the peer why. The shard hears of it before the turn ends.
    fn close(&mut self, conn: ConnId, cause: LinkError);
}

/// The network, as shards are given it.
pub type Io = dyn Network;

impl Io {
    /// As [`Network::send_message`].
    pub fn send(&mut self, conn: ConnId, message: impl Into<Message>) {
        self.send_message(conn, message.into());
    }
}
