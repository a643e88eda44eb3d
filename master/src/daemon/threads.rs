//! Starts and stops a master's threads: the shards, the allocator, the store worker and the blob service.

use kaon_image::Library;
use kaon_runtime::cores::{MasterCores, Pinning};
use kaon_runtime::{BusyPoll, Link, NewConnection, Sender, ShardSenders, ShardThread, StartError};
use kaon_schema::STORE_SHARD;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use super::parts::{MasterSettings, Parts};
use super::serve::ServeError;
use crate::auth::UserPolicy;
use crate::blobs::bundles::{BundleQueries, Bundles};
use crate::blobs::copies::LibraryCopies;
use crate::blobs::service::BlobService;
use crate::blobs::uploads::Uploads;
use crate::mailbox::MasterMail;
use crate::store::{SegmentStore, Store, StoreRequest, StoreWorker};

/// How long a master that stops waits for its store.
const STOP_TIME: Duration = Duration::from_secs(10);

/// A running master, which listens nowhere by itself. Its shards last as long as the process.
pub struct Master {
    pub(crate) handle: MasterHandle,
    /// Disconnected once the store is closed.
    closed: Receiver<()>,
}

/// A handle for giving a master its connections.
#[derive(Clone)]
pub struct MasterHandle(pub(crate) ShardSenders<MasterMail>);

impl MasterHandle {
    /// Hands a connection to a shard, counted modulo their number. The peer must still show a token.
    pub fn accept(&mut self, shard: u32, link: Link) {
        self.tell(shard, MasterMail::connected(NewConnection::new(link)));
    }

    pub(crate) fn tell(&self, shard: u32, mail: MasterMail) {
        self.0.deliver(shard, mail);
    }
}

impl Master {
    /// Reads the store, and starts the threads. Without `cores` there is one shard, and nothing is pinned.
    /// Imported images are kept in `state_dir`, and jobs' files in `bundles_dir`, which must be this master's alone.
    pub fn start(
        policy: UserPolicy,
        cores: Option<&MasterCores>,
        settings: &MasterSettings,
        store: Box<dyn Store>,
        segment_store: Box<dyn SegmentStore>,
        state_dir: Option<&Path>,
        bundles_dir: &Path,
    ) -> Result<Self, ServeError> {
        let cpus: Vec<_> = cores.map_or(vec![Pinning::Unpinned], |cores| {
            cores.shards.iter().map(|&cpu| cores.pinning(cpu)).collect()
        });
        let (mut post, mailboxes) = ShardSenders::new(cpus.len()).map_err(StartError::Thread)?;
        let copies = state_dir.filter(|_| store.room_for_bundles() > 0).map(LibraryCopies::new);
        let Parts { shards, allocator, store_worker, orders, to_store_worker, blob_requests } =
            Parts::new(settings, policy, store, segment_store, post.clone())?;

        let mut threads = Vec::new();
        for (index, ((shard, mailbox), cpu)) in shards.into_iter().zip(mailboxes).zip(cpus).enumerate() {
            threads.push(ShardThread::spawn(format!("master-{index}"), cpu, mailbox, shard)?);
        }
        let ((is_open, closed), replies) = (mpsc::channel(), post.to(STORE_SHARD).clone());
        let (bundles, bundle_queries) = Bundles::new(bundles_dir, settings.keep_jobs, to_store_worker);
        let keep = move || {
            run_store_worker(store_worker, &bundle_queries, &orders, replies);
            drop(is_open);
        };
        kaon_runtime::spawn_pinned("store".into(), None, keep).map_err(StartError::Thread)?;
        let blob_service = BlobService::new(
            state_dir.map(|dir| Library::new(dir.join(crate::blobs::service::DIR))),
            bundles,
            Uploads::new(policy.upload_bytes),
            copies,
            post.clone(),
        );
        kaon_runtime::spawn_pinned("blobs".into(), None, move || blob_service.run(&blob_requests))
            .map_err(StartError::Thread)?;
        let pinning = cores.map_or(Pinning::Unpinned, |cores| cores.pinning(cores.allocator));
        let busy_poll = BusyPoll::new(pinning.owns_core());
        kaon_runtime::spawn_pinned("allocator".into(), pinning.cpu(), || allocator.run(busy_poll))
            .map_err(StartError::Thread)?;
        threads.iter().try_for_each(ShardThread::started)?;
        Ok(Self { handle: MasterHandle(post), closed })
    }

    /// Returns a handle for a thread that accepts connections.
    pub fn handle(&self) -> MasterHandle {
        self.handle.clone()
    }

    /// Whether it has found its store taken over by another master.
    pub(crate) fn is_deposed(&self) -> bool {
        self.closed.try_recv() == Err(TryRecvError::Disconnected)
    }

    /// Stores all that it has decided, and closes the store. Tasks go on, for the next master to adopt.
    pub fn stop(self) {
        self.handle.tell(STORE_SHARD, MasterMail::stop());
        let _ = self.closed.recv_timeout(STOP_TIME);
    }
}

fn run_store_worker(
    mut store_worker: StoreWorker,
    bundle_queries: &BundleQueries,
    orders: &Receiver<Vec<StoreRequest>>,
    mut replies: Sender<MasterMail>,
) {
    for batch in orders {
        for order in batch {
            let Some(reply) = store_worker.carry_out(order) else { return };
            replies.send_blocking(reply.into());
        }
        bundle_queries.answer(&mut store_worker);
        store_worker.tidy();
    }
}
