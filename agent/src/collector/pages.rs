//! The agent's pages, in the shapes that Mesos's monitors read. A job or a service is a framework too, and a task with
//! no executor has one of its own id. What seldom changes of a task is rendered once.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use kaon_mesos::monitoring::{self, Metrics};
use kaon_mesos::notes::{self, Facts};
use kaon_mesos::{Bag, Id};
use kaon_schema::Resources;
use kaon_schema::message::{Class, Join, Watch};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use kaon_launcher::cgroups::Usage;

/// Each page's paths.
pub(super) const STATISTICS: &[&str] = &[
    "/monitor/statistics",
    "/monitor/statistics.json",
    "/slave(1)/monitor/statistics",
    "/slave(1)/monitor/statistics.json",
];
pub(super) const STATE: &[&str] = &["/state", "/state.json", "/slave(1)/state", "/slave(1)/state.json"];
pub(super) const METRICS: &[&str] = &["/metrics/snapshot"];
pub(super) const VERSION: &[&str] = &["/version"];

/// What `/state` says of the agent.
pub(crate) struct Host {
    id: Id,
    name: String,
    pid: String,
    total: Bag,
    labels: Vec<String>,
    /// In seconds since 1970.
    pub(super) started: f64,
    pub(super) master: String,
}

impl Host {
    pub fn new(join: &Join, disk_mib: u64) -> Self {
        Self {
            id: notes::agent_id(&join.name, join.incarnation),
            name: join.name.clone(),
            pid: monitoring::pid(&monitoring::address(&join.http, &join.endpoint)),
            total: Bag { firm: join.resources, disk: disk_mib.saturating_mul(1000), ..Bag::default() },
            labels: join.labels.clone(),
            started: super::seconds_since_1970(),
            master: String::new(),
        }
    }
}

/// A framework's command task or executor.
pub struct Tenant {
    pub(crate) framework: Arc<notes::Framework>,
    /// A command has none, and one task.
    pub(crate) executor: Option<Arc<Facts>>,
    /// Each with its state, and since when it has that.
    pub(crate) tasks: Vec<(Arc<Facts>, kaon_mesos::State, f64)>,
    pub(crate) directory: PathBuf,
}

/// What the first shard counts.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Tally {
    /// Frameworks' tasks: those in each live state, and those that have ended in each final one.
    pub(crate) tasks: BTreeMap<kaon_mesos::State, u64>,
    pub(crate) used: Resources,
    pub(crate) is_registered: bool,
}

/// A framework without its lists.
#[derive(Serialize)]
struct Card {
    id: String,
    /// Whose token it has. Two users' frameworks may have one id.
    #[serde(skip_serializing_if = "Option::is_none")]
    principal: Option<Arc<str>>,
    name: String,
    user: String,
    role: String,
}

impl Card {
    /// Its name may change when it subscribes again.
    fn key(&self) -> (&str, Option<&str>) {
        (&self.id, self.principal.as_deref())
    }
}

#[derive(Serialize)]
struct Executor<'a> {
    id: &'a str,
    name: &'a str,
    source: &'a str,
    container: &'a str,
    directory: &'a str,
    resources: kaon_mesos::Summary<'a>,
    tasks: Vec<monitoring::Task<'a>>,
    queued_tasks: [(); 0],
    completed_tasks: [(); 0],
}

pub(super) struct Entry {
    card: Card,
    /// Its object in the statistics, up to the value of `statistics`.
    head: String,
    executor: Box<RawValue>,
    /// What it has asked for, which no lease has.
    disk: u64,
}

impl Entry {
    /// For a job's task or a service's instance.
    pub fn of_native(watch: &Watch, host: &Host, now: f64) -> Self {
        let name =
            if watch.class == Class::Service { watch.name.clone() } else { format!("job-{}", watch.job.0) };
        // Two versions of a service may run one index at once.
        let id = Id::new(format!("{name}.{}.{}-{}", watch.index, watch.lease.0, watch.attempt));
        let ports = watch.ports.iter().map(|&port| port..port.saturating_add(1)).collect();
        let facts = Facts::of_task(&id, &name, Bag { firm: watch.needs, ports, ..Bag::default() }, None);
        let task = (Arc::new(facts), kaon_mesos::State::Running, now - watch.age_us as f64 / 1e6);
        let card = Card {
            id: watch.job.0.to_string(),
            principal: None,
            name,
            user: String::new(),
            role: "*".into(),
        };
        Self::new(card, None, &[task], "", watch, host)
    }

    pub fn of_tenant(
        Tenant { framework, executor, tasks, directory }: &Tenant,
        watch: &Watch,
        host: &Host,
    ) -> Self {
        let (notes::Key(principal, id), [name, user, role]) = (&framework.key, framework.info.fields.names());
        let card = Card { id: id.to_string(), principal: Some(principal.clone()), name, user, role };
        Self::new(card, executor.as_deref(), tasks, &directory.to_string_lossy(), watch, host)
    }

    fn new(
        card: Card,
        executor: Option<&Facts>,
        tasks: &[(Arc<Facts>, kaon_mesos::State, f64)],
        directory: &str,
        watch: &Watch,
        host: &Host,
    ) -> Self {
        let all = executor.into_iter().chain(tasks.iter().map(|task| &*task.0));
        let (id, name) = all.clone().next().map_or(("", ""), |it| (&it.id.value, &it.name));
        let mut resources = Bag::default();
        all.for_each(|facts| resources += &facts.needs);
        let mut head =
            json!({"framework_id": card.id, "executor_id": id, "executor_name": name, "source": id})
                .to_string();
        head.replace_range(head.len() - 1.., r#","statistics":"#);
        let tasks = tasks.iter().map(|(facts, state, since)| {
            monitoring::Task::new(facts, &card.id, &host.id.value, *state, *since)
        });
        let executor = kaon_mesos::raw(&Executor {
            id,
            name,
            source: id,
            container: &watch.cgroup,
            directory,
            resources: resources.summary(),
            tasks: tasks.collect(),
            queued_tasks: [],
            completed_tasks: [],
        });
        Self { card, head, executor, disk: resources.disk }
    }
}

#[derive(Serialize)]
struct Statistics {
    timestamp: f64,
    cpus_limit: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    mem_limit_bytes: Option<u64>,
    #[serde(flatten)]
    measured: Option<Measured>,
}

#[derive(Serialize)]
struct Measured {
    cpus_user_time_secs: f64,
    cpus_system_time_secs: f64,
    cpus_nr_periods: u64,
    cpus_nr_throttled: u64,
    cpus_throttled_time_secs: f64,
    mem_total_bytes: u64,
    mem_rss_bytes: u64,
    mem_cache_bytes: u64,
    processes: u64,
    threads: u64,
}

pub(super) fn statistics(tasks: &[(&Watch, &Entry, Option<&Usage>)], now: f64) -> Vec<u8> {
    let (mut page, seconds) = (Vec::with_capacity(2 + 512 * tasks.len()), |us: u64| us as f64 / 1e6);
    page.push(b'[');
    for (at, (watch, entry, usage)) in tasks.iter().enumerate() {
        let measured = usage.map(|usage| Measured {
            cpus_user_time_secs: seconds(usage.cpu_us[0].saturating_sub(watch.earlier_user_us)),
            cpus_system_time_secs: seconds(usage.cpu_us[1].saturating_sub(watch.earlier_system_us)),
            cpus_nr_periods: usage.periods,
            cpus_nr_throttled: usage.throttled_periods,
            cpus_throttled_time_secs: seconds(usage.throttled_us),
            mem_total_bytes: usage.mem_bytes,
            mem_rss_bytes: usage.rss_bytes,
            mem_cache_bytes: usage.cache_bytes,
            processes: usage.processes,
            threads: usage.threads,
        });
        let mem_limit_bytes = Some(watch.needs.mem_bytes).filter(|&bytes| bytes > 0);
        let _ = write!(page, "{}{}", if at == 0 { "" } else { "," }, entry.head);
        let statistics = Statistics {
            timestamp: now,
            cpus_limit: watch.needs.milli_cpus.0 as f64 / 1e3,
            mem_limit_bytes,
            measured,
        };
        serde_json::to_writer(&mut page, &statistics).expect("it is plain data");
        page.push(b'}');
    }
    page.push(b']');
    page
}

#[derive(Serialize)]
struct State<'a> {
    #[serde(flatten)]
    host: Value,
    frameworks: Vec<Framework<'a>>,
}

#[derive(Serialize)]
struct Framework<'a> {
    #[serde(flatten)]
    card: &'a Card,
    executors: Vec<&'a RawValue>,
    completed_executors: [(); 0],
}

pub(super) fn state<'a>(host: &Host, entries: impl Iterator<Item = &'a Entry>) -> Vec<u8> {
    let mut frameworks = BTreeMap::new();
    for Entry { card, executor, .. } in entries {
        let new = || Framework { card, executors: Vec::new(), completed_executors: [] };
        frameworks.entry(card.key()).or_insert_with(new).executors.push(executor);
    }
    let host = json!({
        "id": host.id.value, "pid": host.pid, "hostname": host.name, "version": kaon_mesos::VERSION,
        "start_time": host.started, "resources": host.total.summary(), "attributes": monitoring::attributes(&host.labels),
        "flags": {}, "master_hostname": host.master, "completed_frameworks": [],
    });
    serde_json::to_vec(&State { host, frameworks: frameworks.into_values().collect() })
        .expect("it is plain data")
}

pub(super) fn metrics<'a>(
    host: &Host,
    tally: &Tally,
    entries: impl Iterator<Item = &'a Entry> + Clone,
) -> Metrics {
    let natives = entries.clone().filter(|entry| entry.card.principal.is_none()).count() as u64;
    let tasks = |state| {
        tally.tasks.get(&state).unwrap_or(&0) + if state == kaon_mesos::State::Running { natives } else { 0 }
    };
    let used =
        Bag { firm: tally.used, disk: entries.clone().map(|entry| entry.disk).sum(), ..Bag::default() };
    let mut metrics = Metrics::new("slave", &host.total, &used, tasks);
    metrics.set("registered", tally.is_registered.into());
    metrics.set("executors_running", entries.clone().count() as f64);
    metrics.set("frameworks_active", BTreeSet::from_iter(entries.map(|it| it.card.key())).len() as f64);
    metrics
}
