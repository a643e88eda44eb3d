//! A shard's channels to the threads that do its blocking work.

use std::sync::mpsc;
use std::time::Instant;

use kaon_runtime::Sender;
use kaon_runtime::http::HttpRoutes;
use kaon_schema::message::{WantImage, WantTaskEnvironment};

use crate::leases::WorkerRequest;
use crate::leases::services::logs::LogRequest;
use crate::leases::services::prober::HealthProbe;
use crate::mailbox::FlushMarker;
use crate::provision::TaskDataRequest;
use crate::session::DialRequest;
use crate::usage::UsageEvent;
use crate::values::StoreRequest;

/// A shard's channels to the agent's other threads. What is sent to a thread that doesn't run is dropped.
#[derive(Clone, Default)]
pub struct WorkerSenders {
    pub(crate) dialer: Sender<DialRequest>,
    /// Each request to these three names the shard that wants the answer.
    pub(crate) images: Sender<(u32, WantImage)>,
    pub(crate) provisioner: Sender<(u32, WantTaskEnvironment)>,
    pub(crate) task_data: Sender<(u32, TaskDataRequest)>,
    pub(crate) collector: Sender<UsageEvent>,
    /// An embedded agent has none, and measures nothing.
    pub(crate) has_collector: bool,
    pub(crate) logs: Sender<LogRequest>,
    pub(crate) prober: Sender<HealthProbe>,
    pub(crate) store: Sender<StoreRequest>,
    pub(crate) http: HttpRoutes,
}

impl WorkerSenders {
    /// With no thread but the dialer.
    pub fn new(dialer: Sender<DialRequest>) -> Self {
        Self { dialer, ..Self::default() }
    }

    /// The result is disconnected once the threads that keep a state have done all that they were sent. Not for shards.
    pub(crate) fn request_flush(&mut self) -> mpsc::Receiver<()> {
        let (marker, flushed) = mpsc::channel();
        let marker = FlushMarker(marker);
        self.logs.push(LogRequest::Flush(marker.clone()));
        self.store.push(StoreRequest::Flush(marker.clone()));
        self.collector.push(UsageEvent::Flush(marker));
        // A marker that finds its channel full stays here until the next flush.
        self.flush(Instant::now());
        flushed
    }

    /// Whether those threads have been sent all that was pushed for them.
    pub(super) fn are_flushed(&self) -> bool {
        self.logs.is_flushed() && self.store.is_flushed() && self.collector.is_flushed()
    }

    pub(super) fn push(&mut self, shard: u32, request: WorkerRequest) {
        match request {
            WorkerRequest::Image(want) => self.images.push((shard, want)),
            WorkerRequest::TaskEnvironment(want) => self.provisioner.push((shard, want)),
            WorkerRequest::TaskData(request) => self.task_data.push((shard, request)),
            WorkerRequest::CgroupUsage(event) => self.collector.push(event),
            WorkerRequest::Log(request) => self.logs.push(request),
            WorkerRequest::Probe(probe) => self.prober.push(probe),
            WorkerRequest::Store(request) => self.store.push(request),
        }
    }

    /// Sends what has gathered. If a channel is full, says when to try again.
    pub(crate) fn flush(&mut self, now: Instant) -> Option<Instant> {
        let retries = [
            self.dialer.flush(now),
            self.images.flush(now),
            self.provisioner.flush(now),
            self.task_data.flush(now),
            self.collector.flush(now),
            self.logs.flush(now),
            self.prober.flush(now),
            self.store.flush(now),
        ];
        retries.into_iter().flatten().min()
    }
}
