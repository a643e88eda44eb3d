//! The connections on which a shard's executors dial back, and the tokens that let them in.
//!
//! An executor whose calls make calls dials a second time, with the same token. That connection is all the credential that
//! a call has. It leads only to the pool's own client, and ends with the executor.

use std::collections::HashMap;

use kaon_runtime::{ConnId, Io, LinkError};
use kaon_schema::LeaseId;
use kaon_schema::message::{Task, Tasks};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::ExecutorId;

#[derive(Serialize, Deserialize)]
enum DialBack {
    /// The executor has yet to connect and show this token.
    Awaited(String),
    Connected(ConnId),
}

/// One connection for each executor.
#[derive(Default, Serialize, Deserialize)]
struct DialBacks {
    by_id: FxHashMap<ExecutorId, DialBack>,
    by_token: HashMap<String, ExecutorId>,
    by_conn: FxHashMap<ConnId, ExecutorId>,
}

impl DialBacks {
    fn expect(&mut self, id: ExecutorId, token: String) {
        self.by_id.insert(id, DialBack::Awaited(token.clone()));
        self.by_token.insert(token, id);
    }

    fn admit(&mut self, token: &str, conn: ConnId) -> Option<ExecutorId> {
        let id = self.by_token.remove(token)?;
        self.by_id.insert(id, DialBack::Connected(conn));
        self.by_conn.insert(conn, id);
        Some(id)
    }

    fn conn_of(&self, id: ExecutorId) -> Option<ConnId> {
        match self.by_id.get(&id)? {
            DialBack::Connected(conn) => Some(*conn),
            DialBack::Awaited(_) => None,
        }
    }

    fn on_closed(&mut self, conn: ConnId) -> Option<ExecutorId> {
        let id = self.by_conn.remove(&conn)?;
        self.by_id.remove(&id);
        Some(id)
    }

    /// Closes the connection and returns it, or withdraws the token.
    fn dismiss(&mut self, id: ExecutorId, io: &mut Io) -> Option<ConnId> {
        match self.by_id.remove(&id)? {
            DialBack::Awaited(token) => {
                self.by_token.remove(&token);
                None
            }
            DialBack::Connected(conn) => {
                io.close(conn, LinkError::Closed);
                Some(conn)
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(in crate::leases) struct ExecutorConnections {
    /// What an executor needs to dial this shard, apart from its token.
    address: String,
    executors: DialBacks,
    callers: DialBacks,
}

impl ExecutorConnections {
    /// `socket` is the agent's Unix socket.
    pub fn new(socket: &str, shard: u32) -> Self {
        Self {
            address: format!("{socket} {} {shard}", rustix::process::geteuid().as_raw()),
            executors: DialBacks::default(),
            callers: DialBacks::default(),
        }
    }

    /// Makes a token for a new executor, and returns the task that has the launcher start it.
    pub fn expect(&mut self, id: ExecutorId) -> Tasks {
        let token = kaon_runtime::tls::new_token();
        let input = format!("{} {} {} {token}", self.address, id.lease.0, id.number).into_bytes();
        self.executors.expect(id, token);
        Tasks {
            lease: id.lease,
            tasks: vec![Task { index: id.number, attempt: 1, input, slot: 0 }],
            ..Tasks::default()
        }
    }

    /// Returns whether the token was an executor's. It works once for each of the two connections.
    pub fn admit(&mut self, token: &str, conn: ConnId) -> bool {
        let Some(id) = self.executors.admit(token, conn) else {
            return self.callers.admit(token, conn).is_some();
        };
        self.callers.expect(id, token.into());
        true
    }

    pub fn id_of(&self, conn: ConnId) -> Option<ExecutorId> {
        self.executors.by_conn.get(&conn).copied()
    }

    pub fn conn_of(&self, id: ExecutorId) -> Option<ConnId> {
        self.executors.conn_of(id)
    }

    pub fn caller_of(&self, conn: ConnId) -> Option<ExecutorId> {
        self.callers.by_conn.get(&conn).copied()
    }

    pub fn caller_conn_of(&self, id: ExecutorId) -> Option<ConnId> {
        self.callers.conn_of(id)
    }

    /// Whether any of the lease's executors is still connected, and so may have answers on their way.
    pub fn is_any_connected(&self, lease: LeaseId) -> bool {
        self.executors.by_conn.values().any(|id| id.lease == lease)
    }

    /// Returns the executor whose first connection it was.
    pub fn on_closed(&mut self, conn: ConnId) -> Option<ExecutorId> {
        self.executors.on_closed(conn)
    }

    /// Returns the executor whose second connection it was, even if that was dismissed.
    pub fn on_caller_closed(&mut self, conn: ConnId) -> Option<ExecutorId> {
        self.callers.on_closed(conn)
    }

    /// Closes an executor's connections, and withdraws its token.
    pub fn dismiss(&mut self, id: ExecutorId, io: &mut Io) {
        self.callers.dismiss(id, io);
        if let Some(conn) = self.executors.dismiss(id, io) {
            self.executors.by_conn.remove(&conn);
        }
    }

    pub fn dismiss_all(&mut self, lease: LeaseId, io: &mut Io) {
        let known = self.executors.by_id.keys().chain(self.callers.by_id.keys());
        for id in Vec::from_iter(known.copied().filter(|id| id.lease == lease)) {
            self.dismiss(id, io);
        }
    }
}
