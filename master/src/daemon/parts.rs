//! A master's state machines, joined by their channels. A daemon gives each a thread, and the simulator steps them.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant, SystemTime};

use kaon_runtime::{Post, Sender};
use kaon_schema::limits;

use crate::blobs::service::Work;
use crate::control_plane::ControlPlane;
use crate::shard::Staff;
use crate::store::{Order, SegmentStore, Store, StoreError, StoreWorker};
use crate::users::Users;
use crate::{AllocatorLoop, Errand, Mail, MasterShard, MesosSettings, Tokens, UserPolicy};

/// What a master is told at its start.
#[derive(Clone)]
pub struct Settings {
    /// Higher at every start.
    pub epoch: u32,
    /// The cluster's tokens.
    pub tokens: Tokens,
    /// How long an agent may be silent.
    pub agent_timeout: Duration,
    /// How long a job is kept after its end.
    pub keep_jobs: Duration,
    /// The most output that is kept.
    pub keep_output_bytes: u64,
    /// An instant, and the same in microseconds since 1970.
    pub clock: (Instant, u64),
    /// With these, it serves Mesos frameworks.
    pub mesos: Option<MesosSettings>,
}

impl Settings {
    /// The present, for `clock`.
    pub fn now() -> (Instant, u64) {
        (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64))
    }

    pub(crate) fn heartbeat(&self) -> Duration {
        self.agent_timeout / limits::MISSED_HEARTBEATS
    }
}

/// A master that nothing drives yet.
#[allow(missing_docs)]
pub struct Parts {
    pub shards: Vec<MasterShard>,
    pub allocator: AllocatorLoop,
    pub store_worker: StoreWorker,
    /// For the store worker, whose answers are mail for the first shard.
    pub orders: Receiver<Vec<Order>>,
    pub to_store_worker: Sender<Order>,
    /// For the blob service.
    pub errands: Receiver<Vec<Errand>>,
}

impl Parts {
    /// Reads the store. There is a shard for each sender of the post.
    pub fn new(
        settings: &Settings,
        policy: UserPolicy,
        store: Box<dyn Store>,
        segment_store: Box<dyn SegmentStore>,
        post: Post<Mail>,
    ) -> Result<Self, StoreError> {
        let name = store.name();
        let (store_worker, mut loaded) =
            StoreWorker::open(store, segment_store, settings.epoch, settings.keep_output_bytes)?;
        let (last_job, drained) = (loaded.last_job.min(limits::INDEX), loaded.drained.clone());
        let anonymous = settings.mesos.as_ref().and_then(|it| it.anonymous.as_ref());
        let users = Users::new(&settings.tokens, std::mem::take(&mut loaded.users)).with(anonymous);
        let users = Arc::new(users.with_default_mem(policy.default_mem_bytes));
        let awaits_agents = !loaded.stays.is_empty();
        let mut control_plane = ControlPlane::load(loaded, users.clone(), settings)
            .map_err(|job| StoreError::new(format!("{name} is damaged, in job {}", job.0)))?;
        control_plane.errands.push(Errand(Work::Users(users.clone())));
        let ((to_allocator, requests), (to_store_worker, orders)) =
            (Sender::to_thread(), Sender::to_thread());
        let (blob_service, errands) = Sender::to_thread();
        let (count, mut store) = (
            post.shards(),
            Some((control_plane, Staff { store_worker: to_store_worker.clone(), blob_service })),
        );
        let shard = |index| {
            MasterShard::new(
                (index, count),
                settings,
                users.clone(),
                last_job,
                to_allocator.clone(),
                store.take(),
            )
        };
        Ok(Self {
            shards: (0..count).map(shard).collect(),
            allocator: AllocatorLoop::new(settings.epoch, users, drained, awaits_agents, requests, post),
            store_worker,
            orders,
            to_store_worker,
            errands,
        })
    }
}
