//! The files that jobs and services were sent with. Each bundle is kept while its sender is connected or the store names
//! it, and for a while longer.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use kaon_image::{Blob, Digest, Library, limits};
use kaon_runtime::{ConnId, Sender};
use kaon_schema::message::{Denial, Denied};

use crate::store::{Order, StoreWorker};
use crate::users::{UserId, Users};

/// The size of all bundles together.
const MOST_BYTES: u64 = 64 << 30;
/// The most that one connection keeps.
const MOST_HELD: usize = 10_000;
const SHORTEST_KEEP: Duration = Duration::from_secs(2);
const LONGEST_KEEP: Duration = Duration::from_secs(3600);
/// How long the store has to say which it names.
const CENSUS_TIME: Duration = Duration::from_secs(10);

/// The owner of each stored job or service that has a bundle, and that bundle's digest.
type Named = BTreeSet<(String, String)>;

/// The blob service's side.
pub(crate) struct Bundles {
    pub library: Library,
    keep: Duration,
    held: BTreeMap<ConnId, BTreeSet<Digest>>,
    questions: SyncSender<SyncSender<Named>>,
    /// An empty batch wakes the store's thread.
    to_store_worker: Sender<Order>,
}

/// The store's side, which says which bundles it names. Nothing is deleted without its word.
pub(crate) struct Census(Receiver<SyncSender<Named>>);

impl Bundles {
    pub fn new(dir: &Path, keep_jobs: Duration, to_store_worker: Sender<Order>) -> (Self, Census) {
        let (library, keep) = (Library::new(dir), keep_jobs.clamp(SHORTEST_KEEP, LONGEST_KEEP));
        let (questions, asked) = mpsc::sync_channel(1);
        (Self { library, keep, held: BTreeMap::new(), questions, to_store_worker }, Census(asked))
    }

    /// How often [`Self::collect`] is due.
    pub fn interval(&self) -> Duration {
        self.keep / 4
    }

    /// For a bundle that a client offers.
    pub fn admit(&mut self, conn: ConnId, blob: &Blob) -> Result<(), Denied> {
        let most = limits::BUNDLE_BYTES.most;
        if blob.bytes > most {
            return Err(Denied::new(Denial::Invalid, format!("a job may send at most {most} bytes")));
        }
        let held = self.held.entry(conn).or_default();
        if held.len() >= MOST_HELD {
            held.pop_first();
        }
        if !self.library.has(blob) && self.library.bytes() + blob.bytes > MOST_BYTES {
            let message =
                "the master keeps 64 GiB of sent files at most; `kaon forget` jobs, or remove services";
            return Err(Denied::new(Denial::Conflict, message));
        }
        held.insert(blob.digest.clone());
        Ok(())
    }

    pub fn on_closed(&mut self, conn: ConnId) {
        // At worst it is collected early, after its client has gone.
        self.held.remove(&conn).iter().flatten().for_each(|digest| _ = self.library.renew(digest));
    }

    /// Deletes those that nothing has needed for a while.
    pub fn collect(&self, users: &Users) {
        let Some(stored) = (self.library.bytes() > 0).then(|| self.stored(users)).flatten() else { return };
        let renewed = self.held.values().flatten().chain(&stored).try_for_each(|it| self.library.renew(it));
        if let Err(error) = renewed.and_then(|()| self.library.collect_unused(self.keep)) {
            tracing::warn!(%error, "can't delete the files that no job needs");
        }
    }

    /// Deletes those of one user that nothing needs now. The connections of one who was revoked keep none.
    pub fn collect_of(&self, user: UserId, users: &Users) {
        let Some(mut needed) = self.stored(users) else { return };
        if users.get(user).is_some() {
            needed.extend(self.held.values().flatten().cloned());
        }
        let renewed = needed.iter().try_for_each(|digest| self.library.renew(digest));
        if let Err(error) =
            renewed.and_then(|()| self.library.delete_blobs_of(user.0, |it| needed.contains(it)))
        {
            tracing::warn!(%error, "can't delete the files that no job needs");
        }
    }

    /// Those that jobs and services have, but for those of users who were revoked.
    fn stored(&self, users: &Users) -> Option<BTreeSet<Digest>> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.questions.try_send(reply).ok()?;
        self.to_store_worker.deliver(Vec::new());
        let named = answer.recv_timeout(CENSUS_TIME).ok()?;
        let of_users = named.iter().filter(|(owner, _)| users.named(owner).is_some());
        Some(of_users.filter_map(|(_, digest)| digest.parse().ok()).collect())
    }
}

impl Census {
    /// Takes one, if the blob service has asked.
    pub fn answer(&self, store_worker: &mut StoreWorker) {
        let Ok(reply) = self.0.try_recv() else { return };
        match store_worker.bundles() {
            Ok(named) => _ = reply.try_send(named),
            Err(error) => tracing::warn!("can't list the files that jobs need: {error}"),
        }
    }
}
