//! The agent's monitoring pages, as Mesos has them.
//!
//! [`UsageReporter`] runs on the shard, and describes frameworks' processes. [`MesosPages`] runs on the usage collector's
//! thread, and renders whole pages after each sample. A scrape gets those bytes, and reads nothing.

mod pages;
mod usage_reporter;

use std::collections::BTreeMap;
use std::time::SystemTime;

use http::header::CONTENT_TYPE;
use http::{Method, Request, Response};
use kaon_agent::AgentEvent;
use kaon_agent::extension::AgentFacts;
use kaon_agent::usage::{CgroupUsage, UsageEvent, UsagePublisher};
use kaon_runtime::http::HttpRoutes;
use kaon_runtime::{ConnId, Sender};
use kaon_schema::LeaseId;
use kaon_schema::message::Watch;
use serde::{Deserialize, Serialize};

use self::pages::{AgentDescription, AgentTaskCounts, FrameworkProcess, PageEntry};
pub(crate) use self::usage_reporter::{MesosView, UsageReporter};

/// From the shard to the collector's thread.
enum MonitoringEvent {
    /// What a lease's watched process is to its framework. It comes again when that changes.
    Process(LeaseId, FrameworkProcess),
    Counts(AgentTaskCounts),
}

/// From the collector's thread to the shard: a sample of an executor.
pub(crate) struct ExecutorMemory {
    pub lease: LeaseId,
    pub rss_bytes: u64,
}

struct ShownTask {
    cgroup: String,
    /// A framework's process has none until the shard has described it.
    entry: Option<PageEntry>,
    is_executor: bool,
}

/// `/state` on the executors' port, which asks for no token. So it shows only the executors that the caller may speak for.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ExecutorsStatePage(AgentDescription);

impl ExecutorsStatePage {
    pub fn new(agent: &AgentFacts<'_>) -> Self {
        Self(AgentDescription::new(agent.join, agent.disk_mib, seconds_since_1970()))
    }

    pub fn is_asked_for<B>(request: &Request<B>) -> bool {
        let path = request.uri().path().replace("%281%29", "(1)");
        [Method::GET, Method::HEAD].contains(request.method()) && pages::STATE.contains(&&*path)
    }

    pub fn render(&self, conn: ConnId, reporter: &UsageReporter, view: MesosView<'_>) -> Response<Vec<u8>> {
        let processes = view.executors.processes_of(conn).filter_map(|lease| reporter.process(lease, view));
        let entries = Vec::from_iter(processes.map(|it| PageEntry::of_framework_process(&it, "", &self.0)));
        let head = Response::builder().header(CONTENT_TYPE, "application/json");
        head.body(pages::state(&self.0, entries.iter())).expect("its header is valid")
    }
}

pub(crate) struct MesosPages {
    agent: AgentDescription,
    routes: HttpRoutes,
    shard: Sender<AgentEvent>,
    tasks: BTreeMap<(LeaseId, u64), ShownTask>,
    counts: AgentTaskCounts,
    /// Whether `/state` and `/metrics/snapshot` are out of date.
    has_changed: bool,
}

impl MesosPages {
    pub fn new(agent: &AgentFacts<'_>, routes: HttpRoutes) -> Self {
        routes.publish(pages::VERSION, kaon_mesos::monitoring::version());
        Self {
            agent: AgentDescription::new(agent.join, agent.disk_mib, seconds_since_1970()),
            routes,
            shard: agent.primary_shard.clone(),
            tasks: BTreeMap::new(),
            counts: AgentTaskCounts::default(),
            has_changed: true,
        }
    }
}

impl UsagePublisher for MesosPages {
    fn on_event(&mut self, event: &UsageEvent) {
        match event {
            UsageEvent::Watch { watch, is_native } => {
                let entry = is_native.then(|| PageEntry::of_native(watch, &self.agent, seconds_since_1970()));
                let task = ShownTask { cgroup: watch.cgroup.clone(), entry, is_executor: false };
                self.tasks.insert((watch.lease, watch.index), task);
            }
            UsageEvent::Unwatch(unwatch) => _ = self.tasks.remove(&(unwatch.lease, unwatch.index)),
            UsageEvent::LeaseLost(lost) => self.tasks.retain(|(lease, _), _| lease != lost),
            UsageEvent::JoinedMaster(address) => self.agent.master.clone_from(address),
            UsageEvent::Extension(event) => match event.downcast_ref() {
                Some(MonitoringEvent::Process(lease, process)) => {
                    let Some(task) = self.tasks.get_mut(&(*lease, 0)) else { return };
                    task.entry = Some(PageEntry::of_framework_process(process, &task.cgroup, &self.agent));
                    task.is_executor = process.executor.is_some();
                }
                Some(MonitoringEvent::Counts(counts)) => self.counts = counts.clone(),
                None => return,
            },
            UsageEvent::LauncherStarted
            | UsageEvent::BatchCpus(_)
            | UsageEvent::Measure(_)
            | UsageEvent::Flush(_)
            | UsageEvent::Save(_) => return,
        }
        self.has_changed = true;
    }

    fn publish(&mut self, samples: &[(&Watch, Option<&CgroupUsage>)]) {
        let mut shown = Vec::with_capacity(samples.len());
        for &(watch, usage) in samples {
            let Some(ShownTask { entry: Some(entry), is_executor, .. }) =
                self.tasks.get(&(watch.lease, watch.index))
            else {
                continue;
            };
            shown.push((watch, entry, usage));
            if let Some(usage) = usage.filter(|_| *is_executor) {
                let sample = ExecutorMemory { lease: watch.lease, rss_bytes: usage.rss_bytes };
                self.shard.push(AgentEvent::Extension(Box::new(sample)));
            }
        }
        self.routes.publish(pages::STATISTICS, pages::statistics(&shown, seconds_since_1970()));
        if std::mem::take(&mut self.has_changed) {
            let entries = shown.iter().map(|&(_, entry, _)| entry);
            let metrics = pages::metrics(&self.agent, &self.counts, entries.clone());
            let started = self.agent.started;
            // The uptime and the load change while the collector sleeps.
            self.routes.publish_fresh(pages::METRICS, move || {
                metrics.clone().render(seconds_since_1970() - started, kaon_runtime::metrics::system())
            });
            self.routes.publish(pages::STATE, pages::state(&self.agent, entries));
        }
        self.shard.flush_blocking();
    }
}

fn seconds_since_1970() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
