//! The collector: a thread that reads what tasks use from cgroup files that it holds open, and publishes whole
//! snapshots. Nothing waits for it, and it never walks `/proc`.

mod pages;
mod slack;

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use kaon_mesos::monitoring;
use kaon_runtime::Sender;
use kaon_runtime::http::HttpRoutes;
use kaon_schema::message::{Class, Unwatch, Watch};
use kaon_schema::{LeaseId, MilliCpus, Resources};

use self::pages::Entry;
use rustix::process::{Pid, Resource};

pub(crate) use self::pages::Host;
pub use self::pages::{Tally, Tenant};
pub use self::slack::Spare;
use self::slack::{Appetite, Pressure};
use crate::shard::Mail;
use kaon_launcher::cgroups::{Meter, Tree};

const INTERVAL: Duration = Duration::from_secs(1);
/// A task that has not run is read in full once in this many samples.
const FULL_EVERY: u64 = 10;

/// What shards tell the collector.
#[allow(missing_docs)]
pub enum Sighting {
    Watch(Box<Watch>),
    Unwatch(Unwatch),
    /// What a lease's watched process is to its framework. It comes again when that changes.
    Tenant(LeaseId, Box<Tenant>),
    Tally(Box<Tally>),
    /// The tasks of this lease went with their launcher.
    Gone(LeaseId),
    /// A launcher is starting, which may make the plain tasks' cgroup anew.
    Launcher,
    /// The cpus of the leases that are not revocable, and not a service's.
    Batch(MilliCpus),
    /// The address of the master that it has joined.
    Master(String),
}

struct Watched {
    watch: Watch,
    /// A framework's process has none until its tenant is known.
    entry: Option<Entry>,
    /// Absent where it has no cgroup, or ended before that could be opened.
    meter: Option<Meter>,
    appetite: Appetite,
}

pub(crate) struct Collector {
    host: Host,
    tally: Tally,
    site: HttpRoutes,
    cgroups: Option<Tree>,
    watched: BTreeMap<(LeaseId, u64), Watched>,
    /// As many as there are descriptors for.
    most_meters: usize,
    has_complained: bool,
    /// Whether `/state` and `/metrics/snapshot` are out of date.
    has_changed: bool,
    pressure: Pressure,
    told: Spare,
    batch: MilliCpus,
    plain_weight: MilliCpus,
    /// Whether a launcher has started since the last task was watched. Only its first shows that it is ready.
    has_new_launcher: bool,
    samples: u64,
    buffer: Vec<u8>,
}

impl Collector {
    pub fn new(host: Host, cgroups: Option<Tree>, site: HttpRoutes) -> Self {
        let descriptors = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        // The rest are for sockets and logs.
        let most_meters =
            ((descriptors.saturating_sub(512) / 2).max(descriptors / 8) / Meter::FILES) as usize;
        let (watched, told, batch, samples, buffer) = Default::default();
        let (pressure, plain_weight) = (Pressure::open(), MilliCpus::whole(1));
        site.publish(pages::VERSION, monitoring::version());
        Self {
            host,
            tally: Tally::default(),
            site,
            cgroups,
            watched,
            most_meters,
            has_complained: false,
            has_changed: true,
            pressure,
            told,
            batch,
            plain_weight,
            has_new_launcher: false,
            samples,
            buffer,
        }
    }

    /// Serves for the rest of the process's life. With no task to watch, it sleeps.
    pub fn run(mut self, sightings: &Receiver<Vec<Sighting>>, mut home: Sender<Mail>) {
        let (mut due, mut batch) = (Some(Instant::now()), Vec::new().into_iter());
        loop {
            let now = Instant::now();
            if due.is_some_and(|due| due <= now) {
                self.sample(now, &mut home);
                due = (!self.watched.is_empty() || self.told.is_pressed).then(|| now + INTERVAL);
            }
            // One at a time, since a move into a cgroup can be slow.
            if let Some(sighting) = batch.next() {
                self.hear(sighting);
                continue;
            }
            self.weigh_plain_tasks();
            due = due.or(self.has_changed.then_some(now));
            match sightings
                .recv_timeout(due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now())))
            {
                Ok(next) => batch = next.into_iter(),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn hear(&mut self, sighting: Sighting) {
        match sighting {
            Sighting::Watch(watch) => {
                if std::mem::take(&mut self.has_new_launcher) {
                    self.plain_weight = MilliCpus(0);
                }
                let tree = self.cgroups.as_ref().filter(|_| !watch.cgroup.is_empty());
                tree.zip(watch.outside).inspect(|(tree, pid)| admit_family(tree, &watch.cgroup, *pid));
                let has_room = self.watched.len() < self.most_meters
                    || self.watched.values().filter(|it| it.meter.is_some()).count() < self.most_meters;
                if tree.is_some() && !has_room && !std::mem::replace(&mut self.has_complained, true) {
                    tracing::warn!(
                        "only {} tasks are measured at once; raise `ulimit -Hn`",
                        self.most_meters
                    );
                }
                let meter = tree.filter(|_| has_room).and_then(|tree| Meter::open(tree, &watch.cgroup).ok());
                let is_native = !crate::mesos::is_own(watch.lease);
                let entry = is_native.then(|| Entry::of_native(&watch, &self.host, seconds_since_1970()));
                let appetite = Appetite::new(watch.needs);
                self.watched
                    .insert((watch.lease, watch.index), Watched { watch: *watch, entry, meter, appetite });
            }
            Sighting::Unwatch(Unwatch { lease, index }) => _ = self.watched.remove(&(lease, index)),
            Sighting::Tenant(lease, tenant) => {
                let Some(task) = self.watched.get_mut(&(lease, 0)) else { return };
                task.entry = Some(Entry::of_tenant(&tenant, &task.watch, &self.host));
            }
            Sighting::Tally(tally) => self.tally = *tally,
            Sighting::Gone(lease) => self.watched.retain(|key, _| key.0 != lease),
            Sighting::Launcher => return self.has_new_launcher = true,
            Sighting::Batch(cpus) => return self.batch = cpus,
            Sighting::Master(address) => self.host.master = address,
        }
        self.has_changed = true;
    }

    fn sample(&mut self, now: Instant, home: &mut Sender<Mail>) {
        self.samples += 1;
        let mut unused = Resources::default();
        for (turn, task) in (self.samples..).zip(self.watched.values_mut()) {
            // The cgroup of one that has just ended may be gone, and its last sample stands.
            let Some(meter) = &mut task.meter else { continue };
            if meter.sample(turn % FULL_EVERY == 0, &mut self.buffer).is_ok()
                && task.watch.class == Class::Service
            {
                unused += task.appetite.unused(&meter.usage, now);
            }
        }
        let spare = Spare { unused, is_pressed: self.pressure.is_high(now, &mut self.buffer) };
        if std::mem::replace(&mut self.told, spare) != spare {
            home.send_blocking(Mail::Spare(spare));
        }
        let tasks = Vec::from_iter(self.watched.values().filter_map(|task| {
            Some((&task.watch, task.entry.as_ref()?, task.meter.as_ref().map(|it| &it.usage)))
        }));
        self.site.publish(pages::STATISTICS, pages::statistics(&tasks, seconds_since_1970()));
        if std::mem::take(&mut self.has_changed) {
            let entries = tasks.iter().map(|task| task.1);
            let (metrics, started) =
                (pages::metrics(&self.host, &self.tally, entries.clone()), self.host.started);
            // Its uptime and load go on while the collector sleeps.
            self.site.publish_fresh(pages::METRICS, move || {
                metrics.clone().render(seconds_since_1970() - started, kaon_runtime::metrics::system())
            });
            self.site.publish(pages::STATE, pages::state(&self.host, entries));
        }
    }

    /// Tasks with no cgroup of their own share one, which has the weight of the leases that the others don't account for.
    fn weigh_plain_tasks(&mut self) {
        let Some(tree) = self.cgroups.as_ref().filter(|_| self.batch.0 > 0) else { return };
        let housed = self.watched.values().filter(|task| task.watch.class == Class::Batch);
        let housed: u64 = housed.map(|task| task.watch.needs.milli_cpus.0).sum();
        // The launchers are in it too, and must stay quick.
        let weight = MilliCpus(self.batch.0.saturating_sub(housed)).max(MilliCpus::whole(1));
        if weight != self.plain_weight && tree.set_weight(&tree.plain(), weight).is_ok() {
            self.plain_weight = weight;
        }
    }
}

/// Moves a process and its descendants into a cgroup. A parent goes first, so that its later children are born there.
fn admit_family(tree: &Tree, cgroup: &str, first: u32) {
    if let Some(pid) = Pid::from_raw(first as i32).filter(|_| tree.admit(cgroup, first).is_ok()) {
        kaon_launcher::orphans::visit_descendants(pid, |pid| _ = tree.admit(cgroup, pid.as_raw_pid() as u32));
    }
}

fn seconds_since_1970() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
