//! What other threads send to a shard. The allocator, the blob service and the election import this, and not the shard.

pub(crate) mod catalog;
pub(crate) mod contention;
pub(crate) mod member;
pub(crate) mod term;

use std::any::Any;
use std::sync::Arc;

use kaon_runtime::http::{HttpConnection, HttpRoutes};
use kaon_runtime::{ConnId, NewConnection};
use kaon_schema::message::{Installed, Reason};
use kaon_schema::{AgentId, ClaimId, LeaseId, Message};

use self::catalog::ImageCatalog;
use self::contention::Contention;
use self::member::{DrainState, JoinedAgent};
use self::term::Term;
use crate::auth::UserTable;
use crate::store::{StoreAnswer, StoreReply};
use crate::usage::{ReadingPurpose, UsageReading};
use crate::work::WorkQuery;

/// A message for a master's shard.
pub struct MasterMail(pub(crate) ShardEvent);

impl MasterMail {
    /// A new connection, whose peer must still show a token.
    pub fn connected(connection: NewConnection) -> Self {
        Self(ShardEvent::Connected(connection))
    }

    /// The state of the election. Every shard of an elected master gets it before any connection, and at each change.
    pub fn term(term: Arc<Term>) -> Self {
        Self(ShardEvent::Term(term))
    }

    /// Tells the first shard to close the store.
    pub fn stop() -> Self {
        Self(ShardEvent::Stop)
    }

    /// The result of work that the gateway did on another thread, for a request on `conn`.
    pub fn for_gateway(conn: ConnId, result: Box<dyn Any + Send>) -> Self {
        Self(ShardEvent::GatewayWorkDone(conn, result))
    }
}

impl From<ShardEvent> for MasterMail {
    fn from(event: ShardEvent) -> Self {
        Self(event)
    }
}

impl From<StoreAnswer> for MasterMail {
    fn from(StoreAnswer(reply): StoreAnswer) -> Self {
        Self(ShardEvent::Store(reply))
    }
}

/// The state of the lease whose token a connection has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParentState {
    Held,
    Ended,
    /// Its agent is away, or has yet to say which leases it has.
    Unknown,
}

pub(crate) enum ShardEvent {
    Connected(NewConnection),
    Store(StoreReply),
    /// The answer to a client's request, from the blob service or the allocator.
    Answer(ConnId, Message),
    Catalog(ImageCatalog),
    Stop,
    /// The routes that serve the HTTP connections after this.
    HttpRoutes(HttpRoutes),
    Http(HttpConnection),
    GatewayWorkDone(ConnId, Box<dyn Any + Send>),
    Users(Arc<UserTable>),
    Term(Arc<Term>),
    AgentJoined(Arc<JoinedAgent>),
    /// No agent of an earlier start is awaited any more.
    Recovered,
    AgentLost {
        agent: AgentId,
        /// Whether it was retiring or stopping, and has hung up by itself.
        has_left: bool,
    },
    /// The lost agent of this name is no longer listed.
    AgentForgotten(String),
    DrainState(AgentId, DrainState),
    /// A query that this shard is to add its work to.
    Work(Box<WorkQuery>),
    /// For the first shard: the query has been to every shard.
    WorkGathered(Box<WorkQuery>),
    Usage(UsageReading, ReadingPurpose),
    /// A message to pass on to an agent that joined on this shard.
    Order(AgentId, Message),
    /// Which claims want more slots than they have.
    Waiting(Contention),
    /// Why one of this shard's claims has no slot.
    WaitReason(ClaimId, Reason),
    /// What has become of the lease of a task that has connected.
    ParentLease(ConnId, ParentState),
    /// A direct client's lease has grown.
    Resized(ClaimId, LeaseId),
    /// An agent is ready for a direct client's lease.
    Installed(ClaimId, AgentId, Installed),
}
