//! Decides how long a bundle is kept: while its sender is connected, or a stored job or service refers to it, and for a
//! while after that. Where there are several masters, it also keeps a copy in their store, or has the standbys keep one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use kaon_blobs::{Blob, BlobError, BlobStore, Digest, OwnerId};
use kaon_image::limits;
use kaon_runtime::{ConnId, Sender};
use kaon_schema::message::{Denial, Denied};

use crate::auth::{UserId, UserTable};
use crate::store::bundle_copies::{self, COMMIT_BYTES, CopyState};
use crate::store::library;
use crate::store::{Store, StoreError, StoreRequest, StoreWorker, bundles_in_store};

const MAX_TOTAL_BYTES: u64 = 64 << 30;
const MAX_BUNDLES_PER_CONNECTION: usize = 10_000;
const MIN_KEEP: Duration = Duration::from_secs(2);
const MAX_KEEP: Duration = Duration::from_secs(3600);
const STORE_QUERY_TIMEOUT: Duration = Duration::from_secs(10);

type StoreWork = Box<dyn FnOnce(&mut dyn Store) + Send>;

pub(crate) struct Bundles {
    pub store: BlobStore,
    /// How long a bundle outlives its last use.
    keep: Duration,
    by_connection: BTreeMap<ConnId, BTreeSet<Digest>>,
    queries: SyncSender<StoreWork>,
    to_store_worker: Sender<StoreRequest>,
}

/// The blob service's work on the store's thread. No bundle is deleted without asking which ones the store refers to.
pub(crate) struct BundleQueries(Receiver<StoreWork>);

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
        if self.store.total_bytes() == 0 && self.copied().is_ok_and(|it| it.is_empty()) {
            return Ok(());
        }
        let Some(stored) = self.ask_store(users) else { return Ok(()) };
        for digest in self.by_connection.values().flatten().chain(&stored) {
            self.store.renew_pin(digest)?;
        }
        self.store.collect_unused(self.keep)?;
        self.delete_copies(|digest| stored.contains(digest) || self.store.open(digest).is_ok());
        Ok(())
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
        let refs = self
            .with_store(bundles_in_store)
            .inspect_err(|error| tracing::warn!("can't list the files that jobs need: {error}"))
            .ok()?;
        let of_current_users = refs.iter().filter(|it| users.named(&it.owner).is_some());
        Some(of_current_users.filter_map(|it| it.digest.parse().ok()).collect())
    }

    /// Does something on the store's thread, between two of its commits.
    pub(super) fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let ((reply, answer), silent) =
            (mpsc::sync_channel(1), || StoreError::new("the store doesn't answer".to_owned()));
        self.queries
            .try_send(Box::new(move |store| _ = reply.try_send(work(store))))
            .map_err(|_| silent())?;
        // An empty batch wakes the store's thread.
        self.to_store_worker.deliver(Vec::new());
        answer.recv_timeout(STORE_QUERY_TIMEOUT).map_err(|_| silent())?
    }
}

/// Copies in the store.
impl Bundles {
    /// Keeps a copy of a bundle for the next master. Returns false if the store has no room, so that the standbys must.
    pub fn copy_to_store(&self, blob: &Blob, users: &UserTable) -> Result<bool, Box<dyn std::error::Error>> {
        let room = self.with_store(|store| Ok(store.room_for_bundles()))?;
        let fits = |copies: BTreeMap<Digest, CopyState>| {
            let others = copies.iter().filter(|(digest, _)| **digest != blob.digest);
            others.map(|(_, (bytes, _))| bytes).sum::<u64>() + blob.bytes <= room
        };
        let stored = self.with_store(bundle_copies::list)?;
        if stored.get(&blob.digest).is_some_and(|&(_, is_whole)| is_whole) {
            return Ok(true);
        }
        if !fits(stored) {
            if let Some(mut needed) = self.ask_store(users) {
                needed.extend(self.by_connection.values().flatten().cloned());
                self.delete_copies(|digest| needed.contains(digest));
            }
            if !fits(self.with_store(bundle_copies::list)?) {
                let blob = blob.clone();
                self.with_store(move |store| library::add_large_bundle(store, &blob))?;
                return Ok(false);
            }
        }
        for offset in (0..blob.bytes).step_by(COMMIT_BYTES) {
            let (bytes, blob) = (self.store.read(&blob.digest, offset, COMMIT_BYTES)?, blob.clone());
            self.with_store(move |store| bundle_copies::write(store, &blob, offset, &bytes))?;
        }
        Ok(true)
    }

    /// Puts a bundle that an earlier master was sent on this one's disk, if the store has a copy.
    pub fn restore(&self, digest: &Digest) -> Result<(), Box<dyn std::error::Error>> {
        let Some(&(bytes, true)) = self.with_store(bundle_copies::list)?.get(digest) else { return Ok(()) };
        let mut upload = self.store.upload(Blob { digest: digest.clone(), bytes })?;
        while upload.written() < bytes {
            let (digest, offset) = (digest.clone(), upload.written());
            let piece = self.with_store(move |store| bundle_copies::read(store, &digest, offset))?;
            if piece.is_empty() {
                break;
            }
            upload.append(&piece)?;
        }
        Ok(upload.finish()?)
    }

    /// The bundles that have a copy in the store, or on the standbys.
    fn copied(&self) -> Result<BTreeSet<Digest>, StoreError> {
        self.with_store(|store| {
            let large = library::large_bundles(store)?.into_iter().map(|blob| blob.digest);
            Ok(large.chain(bundle_copies::list(store)?.into_keys()).collect())
        })
    }

    fn delete_copies(&self, is_needed: impl Fn(&Digest) -> bool) {
        for digest in self.copied().unwrap_or_default().into_iter().filter(|it| !is_needed(it)) {
            if let Err(error) = self.with_store(move |store| bundle_copies::delete(store, &digest)) {
                return tracing::warn!("can't delete a copy of sent files: {error}");
            }
        }
    }
}

impl BundleQueries {
    /// Does the blob service's work, if any is waiting.
    pub fn answer(&self, store_worker: &mut StoreWorker) {
        if let Ok(work) = self.0.try_recv() {
            work(store_worker.store());
        }
    }
}
