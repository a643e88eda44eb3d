//! The direct clients of one shard, and the secrets that let them in.

use std::collections::{BTreeSet, HashMap, VecDeque};

use kaon_runtime::{ConnId, Io, LinkError};
use kaon_schema::LeaseId;

const MOST_OUTLIVED: usize = 1024;

#[derive(Default)]
pub(super) struct Clients {
    conns: BTreeSet<ConnId>,
    /// The secrets that have not been shown yet.
    secrets: HashMap<String, LeaseId>,
    /// The latest of those whose lease has ended. A client that is slow to dial gets in with one, and is then quick.
    outlived: VecDeque<String>,
}

impl Clients {
    pub fn new_secret(&mut self, lease: LeaseId) -> String {
        let secret = kaon_runtime::tls::new_token();
        self.secrets.insert(secret.clone(), lease);
        secret
    }

    /// Whether the secret lets a client in.
    pub fn knows(&self, secret: &str) -> bool {
        self.secrets.contains_key(secret)
    }

    pub fn admit(&mut self, conn: ConnId) {
        self.conns.insert(conn);
    }

    /// A secret gives its lease once.
    pub fn redeem(&mut self, secret: &str) -> Option<LeaseId> {
        self.secrets.remove(secret)
    }

    pub fn on_lease_end(&mut self, secret: String) {
        self.outlived.extend(self.secrets.contains_key(&secret).then_some(secret));
        if self.outlived.len() > MOST_OUTLIVED {
            self.outlived.pop_front().inspect(|secret| _ = self.secrets.remove(secret));
        }
    }

    pub fn has(&self, conn: ConnId) -> bool {
        self.conns.contains(&conn)
    }

    /// Returns whether it was a client's.
    pub fn on_closed(&mut self, conn: ConnId) -> bool {
        self.conns.remove(&conn)
    }

    /// Whether their sockets have taken all that was sent to them.
    pub fn are_flushed(&self, io: &Io) -> bool {
        self.conns.iter().all(|&conn| io.backlog(conn) == 0)
    }

    /// For when every lease is gone.
    pub fn drop_all(&mut self, io: &mut Io) {
        for conn in std::mem::take(&mut self.conns) {
            io.close(conn, LinkError::Closed);
        }
        self.secrets.clear();
    }
}
