//! The files that jobs and services were sent with. Each parcel is kept while its sender is connected or the store names
//! it, and for a while longer.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use kaon_image::{Blob, Digest, Library, limits};
use kaon_runtime::ConnId;
use kaon_schema::message::{Denial, Denied};

use crate::store::Clerk;

/// The size of all parcels together.
const MOST_BYTES: u64 = 64 << 30;
/// The most that one connection keeps.
const MOST_HELD: usize = 10_000;
const SHORTEST_KEEP: Duration = Duration::from_secs(2);
const LONGEST_KEEP: Duration = Duration::from_secs(3600);

/// The librarian's side.
pub(crate) struct Parcels {
    pub library: Library,
    keep: Duration,
    held: BTreeMap<ConnId, BTreeSet<Digest>>,
    stored: Receiver<BTreeSet<String>>,
}

/// The store's side, which says now and then which parcels it names. Nothing is deleted without its word.
pub(crate) struct Census {
    library: Library,
    interval: Duration,
    due: Instant,
    stored: SyncSender<BTreeSet<String>>,
}

impl Parcels {
    pub fn new(dir: &Path, keep_jobs: Duration) -> (Self, Census) {
        let (library, keep) = (Library::new(dir), keep_jobs.clamp(SHORTEST_KEEP, LONGEST_KEEP));
        let (tell, stored) = mpsc::sync_channel(1);
        let parcels = Self { library: library.clone(), keep, held: BTreeMap::new(), stored };
        let interval = parcels.interval();
        (parcels, Census { library, interval, due: Instant::now() + interval, stored: tell })
    }

    /// How often [`Self::collect`] is due.
    pub fn interval(&self) -> Duration {
        self.keep / 4
    }

    /// For a parcel that a client offers.
    pub fn admit(&mut self, conn: ConnId, blob: &Blob) -> Result<(), Denied> {
        let most = limits::PARCEL_BYTES.most;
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

    pub fn collect(&self) {
        let Ok(stored) = self.stored.try_recv() else { return };
        let stored = Vec::from_iter(stored.iter().filter_map(|digest| digest.parse().ok()));
        let renewed = self.held.values().flatten().chain(&stored).try_for_each(|it| self.library.renew(it));
        if let Err(error) = renewed.and_then(|()| self.library.collect_unused(self.keep)) {
            tracing::warn!(%error, "can't delete the files that no job needs");
        }
    }
}

impl Census {
    /// Takes one if it is due, and says how long it is until the next.
    pub fn step(&mut self, clerk: &mut Clerk) -> Duration {
        let now = Instant::now();
        if self.due <= now {
            self.due = now + self.interval;
            match (self.library.bytes() > 0).then(|| clerk.parcels()) {
                Some(Ok(stored)) => _ = self.stored.try_send(stored),
                Some(Err(error)) => tracing::warn!("can't list the files that jobs need: {error}"),
                None => {}
            }
        }
        self.due - now
    }
}
