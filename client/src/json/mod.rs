//! The JSON forms that the command line prints and the master's API serves.

mod result;

use std::time::{Duration, SystemTime};

use serde_json::{Map, Value, json};

pub use self::result::{InputJson, from_base64, input, line, preview, text};
use crate::detached::TaskStatus;
use crate::services::{Address, Instance, ServiceInfo, ServicePlan};
use crate::users::{Amount, UserInfo};
use crate::work::{CallStats, UsageKey, UsageRow, WorkInfo, WorkKind};
use crate::{AgentInfo, AgentState, Isolation, JobInfo, MilliCpus, Named, Reason, TaskState};

/// Where a job stands.
pub fn job(info: &JobInfo) -> Value {
    let counts: Map<_, Value> =
        TaskState::ALL.iter().map(|&state| (state.word().to_owned(), info.count(state).into())).collect();
    json!({
        "job": info.job.0, "name": present(&info.name), "state": info.state.word(), "tasks": info.tasks(),
        "counts": counts, "command": info.command, "submitted": time(info.submitted_us),
        "ended": info.ended_us.map(time), "note": present(&info.note), "user": info.user, "priority": info.priority,
        "steps": info.steps, "graph": (info.graph.0 > 0).then_some(info.graph.0),
        "after": Vec::from_iter(info.after.iter().map(dependency)),
    })
}

fn dependency(dependency: &crate::Dependency) -> Value {
    let mut fields = json!({"job": dependency.job.0, "by_index": dependency.by_index});
    if dependency.is_any_end {
        fields["any_end"] = true.into();
    }
    fields
}

/// Where a task stands.
pub fn task(TaskStatus { job, index, state, attempts, agent, usage }: &TaskStatus) -> Value {
    json!({
        "job": job.0, "index": index, "state": state.word(), "attempts": attempts, "agent": agent.as_deref(),
        "run_us": usage.map(|it| it.run_us), "cpu_us": usage.map(|it| it.cpu_us),
        "rss_bytes": usage.map(|it| it.rss_bytes),
    })
}

/// An agent.
pub fn agent(agent: &AgentInfo) -> Value {
    json!({
        "name": agent.name, "state": agent_state(agent), "cpus": cpus(agent.resources.milli_cpus),
        "mem_bytes": agent.resources.mem_bytes, "leased_cpus": cpus(agent.leased.milli_cpus),
        "leased_mem_bytes": agent.leased.mem_bytes, "labels": agent.labels,
        "enforces": enforces(agent), "http": agent.http, "resources": named(&agent.resources.named),
        "leased_resources": named(&agent.leased.named), "load": agent.milli_load.map(|it| f64::from(it) / 1000.0),
    })
}

/// The word for an agent's state.
pub fn agent_state(agent: &AgentInfo) -> &'static str {
    match agent.state {
        AgentState::Up => "up",
        AgentState::Draining => "draining",
        AgentState::Lost if agent.is_awaited => "reconnecting",
        AgentState::Lost => "lost",
    }
}

/// The words for what an agent enforces.
pub fn enforces(agent: &AgentInfo) -> Vec<&'static str> {
    let Isolation { limits, containers } = agent.isolation.unwrap_or_default();
    limits.then_some("limits").into_iter().chain(containers.then_some("containers")).collect()
}

/// A service, without its members.
pub fn service(info: &ServiceInfo) -> Value {
    json!({
        "name": info.name, "state": info.state.word(), "version": info.version, "instances": info.instances,
        "running": info.running, "cpus": cpus(info.needs.milli_cpus), "mem_bytes": info.needs.mem_bytes,
        "image": present(&info.image), "command": info.command, "note": present(&info.note), "user": info.user,
    })
}

/// A service, with its members.
pub fn service_status(info: &ServiceInfo) -> Value {
    let mut status = service(info);
    status["members"] = info.members.iter().map(member).collect();
    status
}

/// Where one instance of a service is reached.
pub fn service_address(it: &Address) -> Value {
    json!({"index": it.index, "agent": it.agent, "host": it.host, "port": it.port, "ports": it.ports})
}

/// What applying a service would do.
pub fn service_plan(plan: &ServicePlan) -> Value {
    json!({
        "name": plan.name, "action": crate::services::action(plan).word(), "changes": plan.changes,
        "version": (plan.version > 0).then_some(plan.version), "new_version": plan.new_version,
        "instances": plan.instances, "new_instances": plan.new_instances, "note": present(&plan.note),
    })
}

/// A token, without its secret.
pub fn user(user: &UserInfo) -> Value {
    let limit = |Amount { name, count }: &Amount| match &**name {
        "cpus" => (name.clone(), cpus(MilliCpus(*count))),
        "mem" => ("mem_bytes".into(), json!(count)),
        _ => (name.clone(), json!(count)),
    };
    let mut object = json!({
        "name": user.name, "role": user.role.word(), "unix_user": present(&user.unix_user), "weight": user.weight,
        "quota": Map::from_iter(user.quota.iter().map(limit)),
    });
    if user.default_mem_bytes > 0 {
        object["default_mem_bytes"] = user.default_mem_bytes.into();
    }
    if user.max_time_us > 0 {
        object["max_time_us"] = user.max_time_us.into();
    }
    object
}

/// What a job waits for.
pub fn explanation(info: &JobInfo, reasons: &[Reason]) -> Value {
    json!({
        "job": info.job.0, "state": info.state.word(), "waiting": info.count(TaskState::Waiting),
        "running": info.count(TaskState::Running), "reasons": Vec::from_iter(reasons.iter().map(reason)),
    })
}

/// A row of `kaon ps`.
pub fn work(info: &WorkInfo) -> Value {
    let mut object = json!({
        "id": info.id.0, "kind": info.kind.word(), "user": info.user, "name": present(&info.name),
        "cpus": cpus(info.milli_cpus), "running": info.running, "waiting": info.waiting, "mem_bytes": info.mem_bytes,
        "command": info.command, "since": time(info.since_us), "canceled": info.is_canceled,
    });
    if info.kind == WorkKind::Pool {
        object["calls"] = info.calls_ended.into();
        object["median_latency_us"] = (info.calls_ended > 0).then_some(info.median_latency_us).into();
    }
    object
}

/// What a row of `kaon ps` waits for.
pub fn work_explanation(info: &WorkInfo, reasons: &[Reason]) -> Value {
    json!({
        "id": info.id.0, "kind": info.kind.word(), "waiting": info.waiting, "running": info.running,
        "reasons": Vec::from_iter(reasons.iter().map(reason)),
    })
}

/// The times of a pool's calls, in the form of a job's [trace](crate::trace::Trace::to_json).
pub fn call_trace(calls: &CallStats) -> Value {
    let stages = [("exited", &calls.run), ("total", &calls.latency)].map(|(stage, times)| {
        let [p50, p90, p99, max] = [50.0, 90.0, 99.0, 100.0].map(|it| times.percentile_ns(it) / 1000);
        let mean = times.sum_ns / times.count().max(1) / 1000;
        json!({"stage": stage, "p50_us": p50, "p90_us": p90, "p99_us": p99, "max_us": max, "mean_us": mean})
    });
    json!({"tasks": calls.run.count(), "stages": stages, "slowest": []})
}

/// A row of `kaon usage`.
pub fn usage(by: UsageKey, row: &UsageRow) -> Value {
    json!({by.word(): row.key, "cpu_seconds": (row.cpu_us / 1000) as f64 / 1000.0})
}

fn reason(reason: &Reason) -> Value {
    json!({"waits_for": reason.obstacle.word(), "message": reason.message, "cure": reason.cure})
}

fn named(named: &Named) -> Map<String, Value> {
    named.iter().map(|(kind, count)| (kind.name().into(), thousandths(count.0))).collect()
}

/// Microseconds since 1970, as a date and a time.
pub fn time(us: u64) -> String {
    // The last second that has a four-digit year.
    const LATEST: u64 = 253_402_300_799;
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs((us / 1_000_000).min(LATEST));
    humantime::format_rfc3339_seconds(time).to_string()
}

fn cpus(MilliCpus(milli): MilliCpus) -> Value {
    thousandths(milli)
}

/// A whole number has no decimal point.
fn thousandths(milli: u64) -> Value {
    if milli.is_multiple_of(1000) { json!(milli / 1000) } else { json!(milli as f64 / 1000.0) }
}

fn member(it: &Instance) -> Value {
    json!({
        "index": it.index, "version": it.version, "agent": it.agent, "state": it.state.word(), "ports": it.ports,
        "health": it.health.word(), "restarts": it.restarts, "message": present(&it.message),
        "address": present(&it.address),
    })
}

fn present(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
