//! All that a shard's logic knows of the world. Sockets are behind it in a daemon, and a model in the simulator.

use std::any::Any;
use std::time::{Duration, Instant};

use hyper::Response;
use kaon_schema::Message;

use super::Purpose;
use crate::LinkError;

/// One connection of one shard. Never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(pub u64);

/// A new connection on its way to a shard, in whatever form that shard's [`Network`] takes. For sockets it is a
/// [`Link`](crate::Link).
pub struct NewConnection(Box<dyn Any + Send>);

impl NewConnection {
    /// Wraps it.
    pub fn new(connection: impl Any + Send) -> Self {
        Self(Box::new(connection))
    }

    /// For the network.
    pub fn open<T: Any>(self) -> T {
        *self.0.downcast().expect("a connection goes to the kind of network that it is from")
    }
}

/// What is sent on a connection that speaks HTTP.
pub enum Answer {
    /// To its request, after which the next is read.
    Whole(Response<Vec<u8>>),
    /// The head of one whose body follows in chunks.
    Stream(Response<()>),
    /// An empty one ends the body and the connection.
    Chunk(Vec<u8>),
}

/// A shard's way to the world, during a turn. Whatever names a closed connection does nothing.
pub trait Network {
    /// When this turn began.
    fn now(&self) -> Instant;

    /// Takes over a connection that came by mail. Until it is [trusted](Self::trust), its frames must be small
    /// and its time is short.
    fn adopt(&mut self, arrival: NewConnection) -> ConnId;

    /// Lifts the limits on a connection whose peer is known.
    fn trust(&mut self, conn: ConnId);

    /// Ends a connection once its peer's host has answered nothing for this long. A peer that is only stalled stays.
    /// Of several limits, the shortest counts.
    fn limit_silence(&mut self, _conn: ConnId, _limit: Duration) {}

    /// Whether there are descriptors enough to keep a connection for this. If not, close it as [`LinkError::Busy`].
    fn has_room_for(&self, _conn: ConnId, _purpose: Purpose) -> bool {
        true
    }

    /// Queues a message for the end of the turn.
    fn send_message(&mut self, conn: ConnId, message: Message);

    /// Queues a frame as it came from another connection.
    fn forward(&mut self, conn: ConnId, frame: &[u8]);

    /// Queues HTTP for the end of the turn.
    fn answer(&mut self, conn: ConnId, answer: Answer);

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
