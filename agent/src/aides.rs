//! The threads that do the blocking work of an agent's shards.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use kaon_runtime::http::{HttpConnection, HttpListener, HttpRoutes};
use kaon_runtime::{Mailbox, Post, Sender, spawn_pinned};
use kaon_schema::message::{Join, WantImage, WantTaskEnvironment};

use crate::collector::{Collector, Host, Sighting};
use crate::depot::{Depot, ImageConfig};
use crate::dialer::{Dial, Request};
use crate::provisioner::{Provisioner, TaskEnvironmentConfig};
use crate::services::logs::{Chore, Logs};
use crate::services::prober::{self, Probe};
use crate::shard::{HOME, Mail};
use kaon_launcher::cgroups::Tree;
use kaon_launcher::inventory::Items;

/// What an agent has beside its shards and its launchers.
pub struct Equipment {
    /// Where its tasks' cgroups go.
    pub cgroups: Option<Tree>,
    /// With these, it runs containers.
    pub images: Option<ImageConfig>,
    /// How tasks get their accounts and scratch folders.
    pub task_environments: TaskEnvironmentConfig,
    /// The resources whose items have names.
    pub items: Vec<Items>,
    /// Where services' logs go.
    pub logs_dir: PathBuf,
    /// With this it has a collector, whose pages are served here.
    pub http: Option<HttpListener>,
}

/// What a shard needs of one of those threads.
pub(crate) enum Errand {
    Image(WantImage),
    TaskEnvironment(WantTaskEnvironment),
    Sighting(Sighting),
    Log(Chore),
    Probe(Probe),
}

/// A shard's ways to those threads. Mail for one that doesn't run is dropped.
#[derive(Clone)]
pub struct Aides {
    pub(crate) dialer: Sender<Request>,
    depot: Sender<(u32, WantImage)>,
    provisioner: Sender<(u32, WantTaskEnvironment)>,
    pub(crate) collector: Sender<Sighting>,
    logs: Sender<Chore>,
    prober: Sender<Probe>,
    pub(crate) http: Sender<HttpConnection>,
    /// What was free at the start, where scratch folders go.
    pub(crate) disk_mib: u64,
}

impl Aides {
    /// With no thread but the dialer.
    pub fn new(dialer: Sender<Request>) -> Self {
        let (depot, collector) = (Sender::to_thread().0, Sender::to_thread().0);
        Self {
            dialer,
            depot,
            provisioner: Sender::to_thread().0,
            collector,
            logs: Sender::to_thread().0,
            prober: Sender::to_thread().0,
            http: Sender::to_thread().0,
            disk_mib: 0,
        }
    }

    /// Starts the threads that the equipment calls for.
    pub(crate) fn start(
        mut self,
        Equipment { cgroups, images, logs_dir, http, task_environments, .. }: Equipment,
        join: &Join,
        collector_cpu: Option<usize>,
        dial: &Dial,
        site: &HttpRoutes,
        mut shards: Post<Mail>,
    ) -> io::Result<(Self, Arc<Provisioner>)> {
        let (chores, probes);
        ((self.logs, chores), (self.prober, probes)) = (Sender::to_thread(), Mailbox::new()?);
        let [for_logs, for_prober, for_collector] = [(); 3].map(|()| shards.to(HOME).clone());
        spawn_pinned("logs".into(), None, move || Logs::new(&logs_dir).run(&chores, for_logs))?;
        spawn_pinned("prober".into(), None, move || prober::run(&probes, for_prober))?;
        self.disk_mib = rustix::fs::statvfs(&task_environments.scratch_dir)
            .map_or(0, |it| (it.f_bavail * it.f_frsize) >> 20);
        if let Some(listener) = http {
            let (connections, site) = (Mailbox::new()?, site.clone());
            self.http = connections.0;
            crate::http::open(listener, site.clone(), connections.1, shards.to(HOME).clone())?;
            let sightings;
            (self.collector, sightings) = Sender::to_thread();
            let host = Host::new(join, self.disk_mib);
            spawn_pinned("collector".into(), collector_cpu, move || {
                Collector::new(host, cgroups, site).run(&sightings, for_collector)
            })?;
        }
        let (provisioner, questions);
        (provisioner, (self.provisioner, questions)) =
            (Arc::new(Provisioner::new(task_environments, dial.clone())), Sender::to_thread());
        let (serving, its_shards) = (provisioner.clone(), shards.clone());
        spawn_pinned("steward".into(), None, move || serving.run(&questions, its_shards))?;
        if let Some(config) = images {
            let (depot, questions);
            (depot, (self.depot, questions)) =
                (Arc::new(Depot::new(config, dial.clone())), Sender::to_thread());
            spawn_pinned("depot".into(), None, move || depot.run(&questions, shards))?;
        }
        Ok((self, provisioner))
    }

    pub(crate) fn take(&mut self, shard: u32, errand: Errand) {
        match errand {
            Errand::Image(want) => self.depot.push((shard, want)),
            Errand::TaskEnvironment(want) => self.provisioner.push((shard, want)),
            Errand::Sighting(sighting) => self.collector.push(sighting),
            Errand::Log(chore) => self.logs.push(chore),
            Errand::Probe(probe) => self.prober.push(probe),
        }
    }

    /// Sends what has gathered, and says when to try again with the rest.
    pub(crate) fn flush(&mut self, now: Instant) -> Option<Instant> {
        let Self { dialer, depot, provisioner, collector, logs, prober, http, .. } = self;
        let dues = [
            dialer.flush(now),
            depot.flush(now),
            provisioner.flush(now),
            collector.flush(now),
            logs.flush(now),
            prober.flush(now),
            http.flush(now),
        ];
        dues.into_iter().flatten().min()
    }
}
