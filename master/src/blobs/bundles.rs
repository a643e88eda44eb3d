//! Decides how long a bundle is kept: while its sender is connected, or a stored job or service refers to it, and for a
//! while after that.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use kaon_blobs::{Blob, BlobError, BlobStore, Digest, OwnerId};
use kaon_image::limits;
use kaon_runtime::{ConnId, Sender};
use kaon_schema::message::{Denial, Denied};

use crate::auth::{UserId, UserTable};
use crate::store::{BundleRef, StoreRequest, StoreWorker};

const MAX_TOTAL_BYTES: u64 = 64 << 30;
const MAX_BUNDLES_PER_CONNECTION: usize = 10_000;
const MIN_KEEP: Duration = Duration::from_secs(2);
const MAX_KEEP: Duration = Duration::from_secs(3600);
const STORE_QUERY_TIMEOUT: Duration = Duration::from_secs(10);

type QueryReply = SyncSender<BTreeSet<BundleRef>>;

pub(crate) struct Bundles {
    pub store: BlobStore,
    /// How long a bundle outlives its last use.
    keep: Duration,
    by_connection: BTreeMap<ConnId, BTreeSet<Digest>>,
    queries: SyncSender<QueryReply>,
    to_store_worker: Sender<StoreRequest>,
}

/// Answers, on the store's thread, which bundles the store refers to. No bundle is deleted without that answer.
pub(crate) struct BundleQueries(Receiver<QueryReply>);

impl Bundles {
    pub fn new(
        dir: &Path,
        keep_jobs: Duration,
        to_store_worker: Sender<StoreRequest>,
    ) -> (Self, BundleQueries) {
        let (queries, receiver) = mpsc::sync_channel(1);
        let bundles = Self {
            store: BlobStore::new(dir),
            keep: keep_jobs.clamp(MIN_KEEP, MAX_KEEP),
            by_connection: BTreeMap::new(),
            queries,
            to_store_worker,
        };
        (bundles, BundleQueries(receiver))
    }

    /// How often [`Self::collect`] is due.
    pub fn collect_interval(&self) -> Duration {
        self.keep / 4
    }

    /// Checks a bundle that a client offers against the limits, and keeps it while that client is connected.
    pub fn admit(&mut self, conn: ConnId, blob: &Blob) -> Result<(), Denied> {
        let max = limits::BUNDLE_BYTES.max;
        if blob.bytes > max {
            return Err(Denied::new(Denial::Invalid, format!("a job may send at most {max} bytes")));
        }
        let kept = self.by_connection.entry(conn).or_default();
        if kept.len() >= MAX_BUNDLES_PER_CONNECTION {
            kept.pop_first();
        }
        if !self.store.pin_if_present(blob) && self.store.total_bytes() + blob.bytes > MAX_TOTAL_BYTES {
            let message =
                "the master keeps 64 GiB of sent files at most; `kaon forget` jobs, or remove services";
            return Err(Denied::new(Denial::Conflict, message));
        }
        kept.insert(blob.digest.clone());
        Ok(())
    }

    pub fn on_closed(&mut self, conn: ConnId) {
        for digest in self.by_connection.remove(&conn).unwrap_or_default() {
            // At worst the bundle is collected early, after its client has gone.
            let _ = self.store.renew_pin(&digest);
        }
    }

    /// Deletes the bundles that nothing has needed for a while.
    pub fn collect(&self, users: &UserTable) -> Result<(), BlobError> {
        if self.store.total_bytes() == 0 {
            return Ok(());
        }
        let Some(stored) = self.ask_store(users) else { return Ok(()) };
        for digest in self.by_connection.values().flatten().chain(&stored) {
            self.store.renew_pin(digest)?;
        }
        self.store.collect_unused(self.keep)
    }

    /// Deletes one owner's bundles that nothing needs right now. Connections keep none for a revoked user.
    pub fn collect_of(&self, owner: OwnerId, users: &UserTable) -> Result<(), BlobError> {
        let Some(mut needed) = self.ask_store(users) else { return Ok(()) };
        if users.get(UserId(owner.0)).is_some() {
            needed.extend(self.by_connection.values().flatten().cloned());
        }
        for digest in &needed {
            self.store.renew_pin(digest)?;
        }
        self.store.delete_blobs_of(owner, |digest| needed.contains(digest))
    }

    /// The bundles of stored jobs and services, except those of revoked users. `None` if the store doesn't answer.
    fn ask_store(&self, users: &UserTable) -> Option<BTreeSet<Digest>> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.queries.try_send(reply).ok()?;
        // An empty batch wakes the store's thread.
        self.to_store_worker.deliver(Vec::new());
        let refs = answer.recv_timeout(STORE_QUERY_TIMEOUT).ok()?;
        let of_current_users = refs.iter().filter(|it| users.named(&it.owner).is_some());
        Some(of_current_users.filter_map(|it| it.digest.parse().ok()).collect())
    }
}

impl BundleQueries {
    /// Answers the blob service's query, if one is waiting.
    pub fn answer(&self, store_worker: &mut StoreWorker) {
        let Ok(reply) = self.0.try_recv() else { return };
        match store_worker.bundles() {
            Ok(refs) => _ = reply.try_send(refs),
            Err(error) => tracing::warn!("can't list the files that jobs need: {error}"),
        }
    }
}
