//! The direct clients of one shard, and the secrets that let them in.

use std::collections::{BTreeSet, HashMap, VecDeque};

use kaon_runtime::{ConnId, Io, LinkError};
use kaon_schema::LeaseId;
use kaon_schema::message::Account;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

const MAX_EXPIRED_SECRETS: usize = 1024;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct DirectClients {
    conns: BTreeSet<ConnId>,
    /// The user of each holder that has had a lease.
    accounts: FxHashMap<ConnId, Account>,
    /// The secrets that have not been shown yet.
    secrets: HashMap<String, LeaseId>,
    /// The latest of those whose lease has ended. They still let a slow client in, so that it is already connected when
    /// its next lease comes.
    expired: VecDeque<String>,
}

impl DirectClients {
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

    /// Returns the secret's lease. It works once.
    pub fn redeem(&mut self, secret: &str) -> Option<LeaseId> {
        self.secrets.remove(secret)
    }

    pub fn set_account(&mut self, holder: ConnId, account: Account) {
        self.accounts.insert(holder, account);
    }

    pub fn account_of(&self, holder: ConnId) -> Option<&Account> {
        self.accounts.get(&holder)
    }

    pub fn forget_account(&mut self, holder: ConnId) {
        self.accounts.remove(&holder);
    }

    pub fn holders_of(&self, user: &str) -> Vec<ConnId> {
        self.accounts.iter().filter(|(_, account)| account.user == user).map(|(&holder, _)| holder).collect()
    }

    pub fn on_lease_end(&mut self, secret: String) {
        if self.secrets.contains_key(&secret) {
            self.expired.push_back(secret);
        }
        if self.expired.len() > MAX_EXPIRED_SECRETS
            && let Some(oldest) = self.expired.pop_front()
        {
            self.secrets.remove(&oldest);
        }
    }

    pub fn has(&self, conn: ConnId) -> bool {
        self.conns.contains(&conn)
    }

    /// Returns whether the connection was a client's.
    pub fn on_closed(&mut self, conn: ConnId) -> bool {
        self.conns.remove(&conn)
    }

    /// Whether their sockets have taken all that was sent to them.
    pub fn are_flushed(&self, io: &Io) -> bool {
        self.conns.iter().all(|&conn| io.backlog(conn) == 0)
    }

    /// For when every lease is gone.
    pub fn close_all(&mut self, io: &mut Io) {
        for conn in std::mem::take(&mut self.conns) {
            io.close(conn, LinkError::Closed);
        }
        self.secrets.clear();
        self.accounts.clear();
    }
}
