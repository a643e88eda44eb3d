//! The JSON forms that the command line prints and the master's API serves.

mod result;

use std::time::{Duration, SystemTime};

use serde_json::{Map, Value, json};

pub use self::result::{InputJson, from_base64, input, line, preview, text};
use crate::detached::TaskStatus;
use crate::services::{Instance, ServiceInfo};
use crate::users::{Amount, UserInfo};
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
    object
}

/// What a job waits for.
pub fn explanation(info: &JobInfo, reasons: &[Reason]) -> Value {
    let reason =
        |it: &Reason| json!({"waits_for": it.obstacle.word(), "message": it.message, "cure": it.cure});
    json!({
        "job": info.job.0, "state": info.state.word(), "waiting": info.count(TaskState::Waiting),
        "running": info.count(TaskState::Running), "reasons": Vec::from_iter(reasons.iter().map(reason)),
    })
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
