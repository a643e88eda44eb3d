//! The connections on which a shard's executors dial back, and the tokens that let them in.

use std::collections::HashMap;

use kaon_runtime::{ConnId, Io, LinkError};
use kaon_schema::LeaseId;
use kaon_schema::message::{Task, Tasks};
use rustc_hash::FxHashMap;

use super::ExecutorId;

enum DialBack {
    /// The executor has yet to connect and show this token.
    Awaited(String),
    Connected(ConnId),
}

pub(in crate::leases) struct ExecutorConnections {
    /// What an executor needs to dial this shard, apart from its token.
    address: String,
    by_id: FxHashMap<ExecutorId, DialBack>,
    by_token: HashMap<String, ExecutorId>,
    by_conn: FxHashMap<ConnId, ExecutorId>,
}

impl ExecutorConnections {
    /// `socket` is the agent's Unix socket.
    pub fn new(socket: &str, shard: u32) -> Self {
        Self {
            address: format!("{socket} {} {shard}", rustix::process::geteuid().as_raw()),
            by_id: FxHashMap::default(),
            by_token: HashMap::new(),
            by_conn: FxHashMap::default(),
        }
    }

    /// Makes a token for a new executor, and returns the task that has the launcher start it.
    pub fn expect(&mut self, id: ExecutorId) -> Tasks {
        let token = kaon_runtime::tls::new_token();
        let input = format!("{} {} {} {token}", self.address, id.lease.0, id.number).into_bytes();
        self.by_id.insert(id, DialBack::Awaited(token.clone()));
        self.by_token.insert(token, id);
        Tasks {
            lease: id.lease,
            tasks: vec![Task { index: id.number, attempt: 1, input, slot: 0 }],
            ..Tasks::default()
        }
    }

    /// Returns whether the token was an executor's. It works once.
    pub fn admit(&mut self, token: &str, conn: ConnId) -> bool {
        let Some(id) = self.by_token.remove(token) else { return false };
        self.by_id.insert(id, DialBack::Connected(conn));
        self.by_conn.insert(conn, id);
        true
    }

    pub fn id_of(&self, conn: ConnId) -> Option<ExecutorId> {
        self.by_conn.get(&conn).copied()
    }

    pub fn conn_of(&self, id: ExecutorId) -> Option<ConnId> {
        match self.by_id.get(&id)? {
            DialBack::Connected(conn) => Some(*conn),
            DialBack::Awaited(_) => None,
        }
    }

    /// Whether any of the lease's executors is still connected, and so may have answers on their way.
    pub fn is_any_connected(&self, lease: LeaseId) -> bool {
        self.by_conn.values().any(|id| id.lease == lease)
    }

    /// Returns the executor whose connection it was.
    pub fn on_closed(&mut self, conn: ConnId) -> Option<ExecutorId> {
        let id = self.by_conn.remove(&conn)?;
        self.by_id.remove(&id);
        Some(id)
    }

    /// Closes an executor's connection, or withdraws its token.
    pub fn dismiss(&mut self, id: ExecutorId, io: &mut Io) {
        match self.by_id.remove(&id) {
            Some(DialBack::Awaited(token)) => _ = self.by_token.remove(&token),
            Some(DialBack::Connected(conn)) => {
                self.by_conn.remove(&conn);
                io.close(conn, LinkError::Closed);
            }
            None => {}
        }
    }

    pub fn dismiss_all(&mut self, lease: LeaseId, io: &mut Io) {
        let ids: Vec<_> = self.by_id.keys().copied().filter(|id| id.lease == lease).collect();
        for id in ids {
            self.dismiss(id, io);
        }
    }
}
