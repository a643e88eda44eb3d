//! The usage collector: a thread that samples what tasks use, once a second. Nothing waits for it.
//!
//! It reads cgroup files that it holds open, and looks into `/proc` only when a user asks. It is part of the agent and not
//! of the launcher, so that its thousands of open files slow no spawn. The launcher has a task watched only once that has run
//! for a while, so a short task costs nothing here. The samples tell the ledger what is spare, and go to a [`UsagePublisher`].

mod processes;
mod slack;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

pub use kaon_launcher::cgroups::CgroupUsage;
use kaon_launcher::cgroups::{CgroupMeter, CgroupTree};
use kaon_runtime::Sender;
use kaon_schema::message::{AskTaskUsage, Class, TaskUsage, TaskUsages, Unwatch, Watch};
use kaon_schema::{JobId, LeaseId, MilliCpus, Resources, limits};
use rustix::process::{Pid, Resource};
use serde::{Deserialize, Serialize};

use self::processes::ProcessUsage;
pub(crate) use self::processes::host_milli_load;
use self::slack::{MemoryPressure, RecentPeaks};
use crate::mailbox::{AgentEvent, FlushMarker, SpareResources};

const INTERVAL: Duration = Duration::from_secs(1);
/// Of a task that has used no cpu since the last sample, only one file is read, except once in this many samples.
const FULL_EVERY: u64 = 10;

/// What shards tell the collector.
pub enum UsageEvent {
    /// A task is to be measured.
    Watch {
        /// The launcher's description of it.
        watch: Box<Watch>,
        /// Whether it is a job's or a service's, and not the extension's.
        is_native: bool,
    },
    /// A task has ended.
    Unwatch(Unwatch),
    /// The tasks of this lease have ended with their launcher.
    LeaseLost(LeaseId),
    /// A launcher is starting, and may make the cgroup of plain tasks anew.
    LauncherStarted,
    /// The cpus of the leases that are neither revocable nor a service's.
    BatchCpus(MilliCpus),
    /// The address of the master that the agent has joined.
    JoinedMaster(String),
    /// A client asks what tasks use now.
    Measure(AskTaskUsage),
    /// From the extension, for its publisher.
    Extension(Box<dyn Any + Send>),
    /// The agent is about to reload, and waits until the collector has come this far.
    Flush(FlushMarker),
    /// It then asks for the collector's state.
    Save(mpsc::Sender<SavedUsage>),
}

/// What the collector hands on in a reload.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedUsage {
    tasks: Vec<SavedTask>,
    told: SpareResources,
    batch_cpus: MilliCpus,
}

#[derive(Serialize, Deserialize)]
struct SavedTask {
    watch: Watch,
    is_native: bool,
    peaks: RecentPeaks,
}

/// Presents the samples. It runs on the collector's thread.
pub trait UsagePublisher: Send {
    /// Hears each event before the collector acts on it.
    fn on_event(&mut self, event: &UsageEvent);

    /// Gets every watched task, with its last sample if it can be measured.
    fn publish(&mut self, tasks: &[(&Watch, Option<&CgroupUsage>)]);
}

struct WatchedTask {
    watch: Watch,
    is_native: bool,
    /// Absent if it has no cgroup, or ended before that could be opened.
    meter: Option<CgroupMeter>,
    peaks: RecentPeaks,
    watched_at: Instant,
}

impl WatchedTask {
    fn age_us(&self) -> u64 {
        self.watch.age_us + self.watched_at.elapsed().as_micros() as u64
    }

    fn measure(&self) -> Option<TaskUsage> {
        let Watch { job, index, attempt, pid, own_processes, .. } = self.watch;
        let ProcessUsage { cpu_us, rss_bytes } = ProcessUsage::of_tree(pid, own_processes)?;
        Some(TaskUsage { job, index, attempt, run_us: self.age_us(), cpu_us, rss_bytes })
    }
}

pub(crate) struct UsageCollector {
    publisher: Option<Box<dyn UsagePublisher>>,
    cgroups: Option<CgroupTree>,
    watched: BTreeMap<(LeaseId, u64), WatchedTask>,
    /// As many as there are descriptors for.
    max_meters: usize,
    has_warned: bool,
    /// Whether the publisher has heard an event since the last sample.
    has_changed: bool,
    pressure: MemoryPressure,
    /// What the ledger was last told.
    told: SpareResources,
    batch_cpus: MilliCpus,
    plain_weight: MilliCpus,
    /// Whether a launcher has started since the last task was watched. Only its first task shows that it is ready.
    has_new_launcher: bool,
    samples: u64,
    buffer: Vec<u8>,
}

impl UsageCollector {
    pub fn new(cgroups: Option<CgroupTree>, publisher: Option<Box<dyn UsagePublisher>>) -> Self {
        let descriptors = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        // The rest are for sockets and logs.
        let max_meters =
            ((descriptors.saturating_sub(512) / 2).max(descriptors / 8) / CgroupMeter::FILES) as usize;
        Self {
            publisher,
            cgroups,
            watched: BTreeMap::new(),
            max_meters,
            has_warned: false,
            has_changed: true,
            pressure: MemoryPressure::open(),
            told: SpareResources::default(),
            batch_cpus: MilliCpus(0),
            plain_weight: MilliCpus::whole(1),
            has_new_launcher: false,
            samples: 0,
            buffer: Vec::new(),
        }
    }

    /// Serves for the rest of the process's life. With no task to watch, it sleeps.
    pub fn run(
        mut self,
        saved: SavedUsage,
        events: &Receiver<Vec<UsageEvent>>,
        mut primary_shard: Sender<AgentEvent>,
    ) {
        self.restore(saved, &mut primary_shard);
        let mut due = Some(Instant::now());
        let mut batch = Vec::new().into_iter();
        loop {
            let now = Instant::now();
            if due.is_some_and(|due| due <= now) {
                self.sample(now, &mut primary_shard);
                due = (!self.watched.is_empty() || self.told.is_under_pressure).then(|| now + INTERVAL);
            }
            // One at a time, since a move into a cgroup can be slow.
            if let Some(event) = batch.next() {
                self.on_event(event, &mut primary_shard);
                continue;
            }
            self.weigh_plain_tasks();
            due = due.or(self.has_changed.then_some(now));
            let timeout = due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match events.recv_timeout(timeout) {
                Ok(next) => batch = next.into_iter(),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn save(&self) -> SavedUsage {
        let save = |task: &WatchedTask| SavedTask {
            // It is in its cgroup by now.
            watch: Watch { outside: None, age_us: task.age_us(), ..task.watch.clone() },
            is_native: task.is_native,
            peaks: task.peaks.clone(),
        };
        SavedUsage {
            tasks: self.watched.values().map(save).collect(),
            told: self.told,
            batch_cpus: self.batch_cpus,
        }
    }

    fn restore(&mut self, saved: SavedUsage, primary_shard: &mut Sender<AgentEvent>) {
        (self.told, self.batch_cpus) = (saved.told, saved.batch_cpus);
        // The shard may have been saved before it heard this.
        primary_shard.send_blocking(AgentEvent::Spare(self.told));
        for SavedTask { watch, is_native, peaks } in saved.tasks {
            let key = (watch.lease, watch.index);
            self.on_event(UsageEvent::Watch { watch: Box::new(watch), is_native }, primary_shard);
            self.watched.entry(key).and_modify(|task| task.peaks = peaks);
        }
    }

    fn on_event(&mut self, event: UsageEvent, primary_shard: &mut Sender<AgentEvent>) {
        if let Some(publisher) = &mut self.publisher {
            publisher.on_event(&event);
        }
        self.has_changed |= !matches!(
            event,
            UsageEvent::LauncherStarted
                | UsageEvent::BatchCpus(_)
                | UsageEvent::Measure(_)
                | UsageEvent::Flush(_)
                | UsageEvent::Save(_)
        );
        match event {
            UsageEvent::Watch { watch, is_native } => self.watch(*watch, is_native),
            UsageEvent::Unwatch(Unwatch { lease, index }) => _ = self.watched.remove(&(lease, index)),
            UsageEvent::LeaseLost(lost) => self.watched.retain(|&(lease, _), _| lease != lost),
            UsageEvent::LauncherStarted => self.has_new_launcher = true,
            UsageEvent::BatchCpus(cpus) => self.batch_cpus = cpus,
            UsageEvent::Measure(ask) => {
                primary_shard.send_blocking(AgentEvent::TaskUsages(self.measure(&ask)))
            }
            UsageEvent::Save(answer) => _ = answer.send(self.save()),
            UsageEvent::JoinedMaster(_) | UsageEvent::Extension(_) | UsageEvent::Flush(_) => {}
        }
    }

    fn measure(&self, ask: &AskTaskUsage) -> TaskUsages {
        let is_wanted = |task: &&WatchedTask| task.is_native && [JobId(0), task.watch.job].contains(&ask.job);
        let tasks = self.watched.values().filter(is_wanted).filter_map(WatchedTask::measure);
        TaskUsages { tasks: tasks.take(limits::TASK_USAGES).collect(), ticket: ask.ticket }
    }

    fn watch(&mut self, watch: Watch, is_native: bool) {
        if std::mem::take(&mut self.has_new_launcher) {
            self.plain_weight = MilliCpus(0);
        }
        let meter = self.open_meter(&watch);
        let peaks = RecentPeaks::new(watch.needs);
        self.watched.insert(
            (watch.lease, watch.index),
            WatchedTask { watch, is_native, meter, peaks, watched_at: Instant::now() },
        );
    }

    fn open_meter(&mut self, watch: &Watch) -> Option<CgroupMeter> {
        let tree = self.cgroups.as_ref().filter(|_| !watch.cgroup.is_empty())?;
        if let Some(pid) = watch.outside {
            move_process_tree(tree, &watch.cgroup, pid);
        }
        let has_room = self.watched.len() < self.max_meters
            || self.watched.values().filter(|task| task.meter.is_some()).count() < self.max_meters;
        if has_room {
            return CgroupMeter::open(tree, &watch.cgroup).ok();
        }
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("only {} tasks are measured at once; raise `ulimit -Hn`", self.max_meters);
        }
        None
    }

    fn sample(&mut self, now: Instant, primary_shard: &mut Sender<AgentEvent>) {
        self.samples += 1;
        self.has_changed = false;
        let mut unused = Resources::NONE;
        for (turn, task) in (self.samples..).zip(self.watched.values_mut()) {
            let Some(meter) = &mut task.meter else { continue };
            // If a task has just ended, its cgroup may be gone. Its last sample then stands.
            let is_fresh = meter.sample(turn % FULL_EVERY == 0, &mut self.buffer).is_ok();
            if is_fresh && task.watch.class == Class::Service {
                unused += task.peaks.unused(&meter.usage, now);
            }
        }
        let spare =
            SpareResources { unused, is_under_pressure: self.pressure.is_high(now, &mut self.buffer) };
        if std::mem::replace(&mut self.told, spare) != spare {
            primary_shard.send_blocking(AgentEvent::Spare(spare));
        }
        if let Some(publisher) = &mut self.publisher {
            let tasks =
                self.watched.values().map(|task| (&task.watch, task.meter.as_ref().map(|it| &it.usage)));
            publisher.publish(&tasks.collect::<Vec<_>>());
        }
    }

    /// Tasks with no cgroup of their own share one. Its weight is that of the batch leases, less the watched tasks.
    fn weigh_plain_tasks(&mut self) {
        let Some(tree) = self.cgroups.as_ref().filter(|_| self.batch_cpus.0 > 0) else { return };
        let watched = self.watched.values().filter(|task| task.watch.class == Class::Batch);
        let watched_milli_cpus: u64 = watched.map(|task| task.watch.needs.milli_cpus.0).sum();
        // The launchers are in it too, and must stay quick.
        let weight = MilliCpus(self.batch_cpus.0.saturating_sub(watched_milli_cpus)).max(MilliCpus::whole(1));
        if weight != self.plain_weight && tree.set_weight(&tree.plain(), weight).is_ok() {
            self.plain_weight = weight;
        }
    }
}

/// Moves a process and its descendants into a cgroup. A parent goes first, so that its later children are born there.
fn move_process_tree(tree: &CgroupTree, cgroup: &str, first: u32) {
    if let Some(pid) = Pid::from_raw(first as i32).filter(|_| tree.admit(cgroup, first).is_ok()) {
        kaon_launcher::orphans::visit_descendants(pid, |pid| _ = tree.admit(cgroup, pid.as_raw_pid() as u32));
    }
}
