//! The hook through which another crate serves another scheduler's API, on a port of its own.
//!
//! A gateway is a lease holder on the first shard. It answers HTTP requests within the shard's turns, because a server
//! on other threads would add two wake-ups to every call. It talks to its counterpart on each agent in `Tunnel` messages.

use std::any::Any;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use http::Request;
use kaon_runtime::{ConnId, Io, LinkError, Sender};
use kaon_schema::AgentId;
use kaon_schema::message::{Endpoint, Tunnel};

use super::{LeaseHolder, ShardState};
use crate::auth::Anonymous;
use crate::mailbox::MasterMail;
use crate::work::WorkQuery;

/// A lease holder that also serves a port.
pub trait Gateway: LeaseHolder + Send {
    /// The largest body that a request with this head may have, or `None` if its sender is unknown.
    fn max_body_bytes(&self, head: &Request<Vec<u8>>, shard: &ShardState) -> Option<usize>;

    /// Handles a request to its port.
    fn on_request(&mut self, conn: ConnId, request: Request<Vec<u8>>, shard: &mut ShardState, io: &mut Io);

    /// Takes what it has sent itself with [`MasterMail::for_gateway`].
    fn on_work_done(&mut self, conn: ConnId, result: Box<dyn Any>, shard: &mut ShardState, io: &mut Io);

    /// Returns whether the connection was one of its own.
    fn on_closed(&mut self, conn: ConnId, shard: &mut ShardState) -> bool;

    /// Handles a message from an agent. An error ends the agent's connection.
    fn on_tunnel(&mut self, agent: AgentId, tunnel: Tunnel, shard: &mut ShardState) -> Result<(), LinkError>;

    /// Adds those of its clients that a query wants, and ends those that it cancels.
    fn list_or_cancel(&mut self, query: &mut WorkQuery, shard: &mut ShardState);

    /// Writes to its connections, right after [`LeaseHolder::end_turn`]. Returns when it next needs a turn.
    fn flush(&mut self, shard: &mut ShardState, io: &mut Io) -> Option<Instant>;
}

/// Makes a [`Gateway`]. A standby binds the port at its start, and makes the gateway only once it leads.
pub trait GatewayFactory: Send + Sync {
    /// The flag that gives the port's address, for error messages.
    fn flag(&self) -> &'static str;

    /// Logs that the port is bound.
    fn on_listening(&self, address: SocketAddr);

    /// Whether a standby passes a request for this path on to the leader, if it has a token. Otherwise it redirects.
    fn is_forwarded_by_standby(&self, path: &str) -> bool;

    /// `mailbox` is that of the shard that the gateway will run on.
    fn start(
        &self,
        settings: &GatewaySettings,
        epoch: u32,
        started_us: u64,
        mailbox: Sender<MasterMail>,
    ) -> Box<dyn Gateway>;
}

/// How to run a gateway.
pub struct GatewayConfig {
    /// The address of its port.
    pub listen: String,
    /// If this is set, the port needs no token, and tasks that come without one run as this Unix account.
    pub anonymous_as: Option<String>,
    /// Makes the gateway.
    pub factory: Arc<dyn GatewayFactory>,
}

/// A gateway's settings, once its port is bound.
#[derive(Clone)]
pub struct GatewaySettings {
    /// The advertised address of its port.
    pub address: SocketAddr,
    /// Where the master's own clients connect.
    pub endpoint: Endpoint,
    /// The user for requests without a token, if those are allowed.
    pub anonymous: Option<Anonymous>,
    /// Makes the gateway.
    pub factory: Arc<dyn GatewayFactory>,
}
