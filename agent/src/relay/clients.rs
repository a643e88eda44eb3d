//! The direct clients of one shard: the secrets that let them in, and whether they still answer.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use kaon_runtime::{ConnId, Io, LinkError};
use kaon_schema::{LeaseId, Message, limits};
use rustc_hash::FxHashMap;

use super::route::Route;
use crate::executors::HOLDER_PATIENCE;

const MOST_OUTLIVED: usize = 1024;

#[derive(Default)]
pub(super) struct Clients {
    /// Their connections, and when each last spoke.
    heard: FxHashMap<ConnId, Instant>,
    /// Leases that may be out of credit.
    starved: BTreeSet<LeaseId>,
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

    /// Returns whether the secret lets it in.
    pub fn admit(&mut self, secret: &str, conn: ConnId, now: Instant) -> bool {
        let is_known = self.secrets.contains_key(secret);
        self.heard.extend(is_known.then_some((conn, now)));
        is_known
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

    /// Returns whether it is a client's, as does the next.
    pub fn on_heard(&mut self, conn: ConnId, now: Instant) -> bool {
        self.heard.get_mut(&conn).map(|heard| *heard = now).is_some()
    }

    pub fn on_closed(&mut self, conn: ConnId) -> bool {
        self.heard.remove(&conn).is_some()
    }

    pub fn close_all(&self, io: &mut Io) {
        self.heard.keys().for_each(|&conn| io.close(conn, LinkError::Closed));
    }

    /// For when every lease is gone.
    pub fn drop_all(&mut self, io: &mut Io) {
        self.close_all(io);
        self.heard.clear();
        self.secrets.clear();
    }

    /// Counts the output in a message of the launcher's against a direct lease's credit.
    pub fn charge(&mut self, route: &mut Route, message: &Message) {
        route.owed_bytes += match message {
            Message::Output(output) => output.chunk.window_bytes(),
            Message::Reports(reports) => reports.reports.iter().map(|report| report.output_bytes()).sum(),
            _ => 0,
        };
        self.starved.extend((route.owed_bytes >= limits::LEASE_WINDOW_BYTES).then_some(route.order.lease));
    }

    /// Tasks that wait for credit from a client that hangs would keep recalled slots for good. Says when it next
    /// has to look.
    pub fn evict_the_hung(&mut self, routes: &FxHashMap<LeaseId, Route>, io: &mut Io) -> Option<Instant> {
        self.starved
            .retain(|lease| routes.get(lease).is_some_and(|it| it.owed_bytes >= limits::LEASE_WINDOW_BYTES));
        let recalled =
            self.starved.iter().map(|lease| &routes[lease]).filter(|route| route.held > route.order.slots);
        let dues = recalled
            .filter_map(|route| route.conn)
            .filter_map(|conn| Some((conn, *self.heard.get(&conn)? + HOLDER_PATIENCE)));
        let (hung, waited_for): (Vec<_>, Vec<_>) = dues.partition(|&(_, due)| due <= io.now());
        hung.into_iter().for_each(|(conn, _)| {
            io.close(conn, LinkError::Dropped("it kept tasks waiting in slots that were recalled".into()))
        });
        waited_for.into_iter().map(|(_, due)| due).min()
    }
}
