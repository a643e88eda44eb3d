//! `/monitor/statistics` and `/state`, in the shapes that Mesos's monitors read. A job or a service is a framework,
//! and each task has an executor of its own id. What never changes of a task is rendered once.

use std::collections::BTreeMap;
use std::io::Write;

use kaon_schema::message::{Class, Watch};
use kaon_schema::{JobId, Resources};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::cgroups::Usage;

/// Each page's paths.
pub(super) const STATISTICS: &[&str] = &[
    "/monitor/statistics",
    "/monitor/statistics.json",
    "/slave(1)/monitor/statistics",
    "/slave(1)/monitor/statistics.json",
];
pub(super) const STATE: &[&str] = &["/state", "/state.json", "/slave(1)/state", "/slave(1)/state.json"];
/// The release of Mesos whose shapes these are. Monitors choose their parser by it.
const MESOS_VERSION: &str = "1.11.0";

/// What `/state` says of the agent.
pub(crate) struct Host {
    pub name: String,
    pub http: String,
    pub resources: Resources,
    pub started: std::time::SystemTime,
    pub master: String,
}

pub(super) struct Entry {
    /// Its object in the statistics, up to the value of `statistics`.
    head: String,
    executor: Box<RawValue>,
}

impl Entry {
    pub fn new(watch: &Watch, host: &Host, now: f64) -> Self {
        let (framework, name) = (watch.job.0.to_string(), framework_name(watch));
        // Two versions of a service may run one index at once.
        let id = format!("{name}.{}.{}-{}", watch.index, watch.lease.0, watch.attempt);
        let mut head =
            json!({"framework_id": framework, "executor_id": id, "executor_name": name, "source": id})
                .to_string();
        head.replace_range(head.len() - 1.., r#","statistics":"#);
        let (resources, started) = (resources(watch.needs, &watch.ports), now - watch.age_us as f64 / 1e6);
        let task = json!({
            "id": id, "name": name, "framework_id": framework, "executor_id": "", "slave_id": host.name,
            "state": "TASK_RUNNING", "resources": resources,
            "statuses": [{"state": "TASK_RUNNING", "timestamp": started}],
        });
        let executor = json!({
            "id": id, "name": name, "source": id, "container": watch.cgroup, "directory": "", "resources": resources,
            "tasks": [task], "queued_tasks": [], "completed_tasks": [],
        });
        Self { head, executor: to_raw_value(&executor).expect("it is JSON") }
    }
}

fn framework_name(watch: &Watch) -> String {
    if watch.class == Class::Service { watch.name.clone() } else { format!("job-{}", watch.job.0) }
}

fn cpus(resources: Resources) -> f64 {
    resources.milli_cpus.0 as f64 / 1000.0
}

fn resources(resources: Resources, ports: &[u32]) -> Value {
    let mem = resources.mem_bytes as f64 / f64::from(1 << 20);
    let mut shown = json!({"cpus": cpus(resources), "mem": mem, "disk": 0.0, "gpus": 0.0});
    if !ports.is_empty() {
        shown["ports"] =
            format!("[{}]", Vec::from_iter(ports.iter().map(|port| format!("{port}-{port}"))).join(", "))
                .into();
    }
    shown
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

pub(super) fn statistics<'a>(
    tasks: impl ExactSizeIterator<Item = (&'a Watch, &'a Entry, Option<&'a Usage>)>,
    now: f64,
) -> Vec<u8> {
    let (mut page, seconds) = (Vec::with_capacity(2 + 512 * tasks.len()), |us: u64| us as f64 / 1e6);
    page.push(b'[');
    for (at, (watch, entry, usage)) in tasks.enumerate() {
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
        let statistics =
            Statistics { timestamp: now, cpus_limit: cpus(watch.needs), mem_limit_bytes, measured };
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
    id: String,
    name: String,
    user: &'static str,
    role: &'static str,
    executors: Vec<&'a RawValue>,
    completed_executors: [(); 0],
}

pub(super) fn state<'a>(host: &Host, tasks: impl Iterator<Item = (&'a Watch, &'a Entry)>) -> Vec<u8> {
    let mut frameworks = BTreeMap::<JobId, Framework<'a>>::new();
    for (watch, entry) in tasks {
        let new = || {
            let (id, name) = (watch.job.0.to_string(), framework_name(watch));
            Framework { id, name, user: "", role: "*", executors: Vec::new(), completed_executors: [] }
        };
        frameworks.entry(watch.job).or_insert_with(new).executors.push(&entry.executor);
    }
    let start_time = host.started.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let host = json!({
        "id": host.name, "pid": format!("slave(1)@{}", host.http), "hostname": host.name, "version": MESOS_VERSION,
        "start_time": start_time, "resources": resources(host.resources, &[]), "attributes": {}, "flags": {},
        "master_hostname": host.master, "completed_frameworks": [],
    });
    serde_json::to_vec(&State { host, frameworks: frameworks.into_values().collect() })
        .expect("it is plain data")
}
