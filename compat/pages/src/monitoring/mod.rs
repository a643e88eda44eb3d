//! The pages that monitoring tools read. Each costs one or two passes over a snapshot's tasks.

mod shapes;
mod usage;

use std::time::SystemTime;

use hyper::header::{ALLOW, CONTENT_TYPE, HOST, HeaderValue, LOCATION};
use hyper::{Method, Response, StatusCode};
use kaon_mesos::monitoring::{self, Metrics};
use kaon_mesos::snapshot::{Activity, Snapshot, Visit};
use kaon_mesos::transport::Refusal;
use kaon_mesos::{Bag, Id};
use serde::Serialize;

use self::shapes::{Brief, Framework, Frameworks, Master, Slave, Slaves, State, Summary, Tasks};
use self::usage::{Counts, Usage};

const SERVED: &str = "there is no such page; monitors can read /version, /metrics/snapshot, and under /master: state, \
    state-summary, slaves, frameworks, tasks, redirect and health";
const DEFAULT_LIMIT: usize = 100;

type Page = fn(&Visit) -> Result<Response<Vec<u8>>, Refusal>;

pub fn answer(visit: &Visit) -> Response<Vec<u8>> {
    let Some(page) = page_at(visit.request.uri().path()) else {
        return Refusal(StatusCode::NOT_FOUND, SERVED.into()).into_response();
    };
    if visit.request.method() != Method::GET {
        let mut response =
            Refusal(StatusCode::METHOD_NOT_ALLOWED, "only GET is served here".into()).into_response();
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET"));
        return response;
    }
    page(visit).unwrap_or_else(Refusal::into_response)
}

fn page_at(path: &str) -> Option<Page> {
    Some(match (path, path.strip_prefix("/master").unwrap_or(path)) {
        ("/version", _) => |_| Ok(with_json(monitoring::version())),
        ("/metrics/snapshot", _) => |visit| Ok(with_json(metrics(&visit.snapshot))),
        (_, "/state" | "/state.json") => |visit| Ok(state(&visit.snapshot)),
        (_, "/state-summary") => |visit| Ok(summary(&visit.snapshot)),
        (_, "/slaves") => |visit| Ok(slaves(visit)),
        (_, "/frameworks") => {
            |visit| Ok(json(&frameworks(&visit.snapshot, parameter(visit, "framework_id"))))
        }
        (_, "/tasks" | "/tasks.json") => tasks,
        (_, "/redirect") => redirect,
        _ => return None,
    })
}

fn state(snapshot: &Snapshot) -> Response<Vec<u8>> {
    let usage = Usage::of(snapshot);
    let slaves = Slaves::new(usage.iter().map(Slave::new).collect());
    json(&State { master: Master::new(snapshot), slaves, frameworks: frameworks(snapshot, None) })
}

fn summary(snapshot: &Snapshot) -> Response<Vec<u8>> {
    let usage = Usage::of(snapshot);
    let live = snapshot.frameworks.iter().filter(|it| !it.is_completed);
    json(&Summary {
        hostname: &snapshot.master_info["hostname"],
        slaves: usage.iter().map(Brief::of_slave).collect(),
        frameworks: live.map(Brief::of_framework).collect(),
    })
}

fn slaves(visit: &Visit) -> Response<Vec<u8>> {
    let (usage, id) = (Usage::of(&visit.snapshot), parameter(visit, "slave_id"));
    json(&Slaves::new(usage.iter().filter(|it| matches(&it.agent.id, &id)).map(Slave::new).collect()))
}

fn frameworks(snapshot: &Snapshot, id: Option<String>) -> Frameworks<'_> {
    let list = |is_completed| {
        let is_wanted = |it: &&Activity| it.is_completed == is_completed && matches(&it.framework.key.1, &id);
        snapshot.frameworks.iter().filter(is_wanted).map(Framework::new).collect()
    };
    Frameworks { frameworks: list(false), completed_frameworks: list(true), unregistered_frameworks: [] }
}

/// In the order of their latest changes.
fn tasks(visit: &Visit) -> Result<Response<Vec<u8>>, Refusal> {
    let number = |name, default: usize| {
        let refusal = |_| Refusal::bad(format!("give `{name}` a whole number that is not negative"));
        parameter(visit, name).map_or(Ok(default), |text| text.parse().map_err(refusal))
    };
    let (offset, limit) = (number("offset", 0)?, number("limit", DEFAULT_LIMIT)?);
    let [framework_id, task_id, order] = ["framework_id", "task_id", "order"].map(|it| parameter(visit, it));
    let is_ascending = match order.as_deref() {
        Some("asc") => true,
        Some("desc" | "des") | None => false,
        Some(_) => return Err(Refusal::bad("give `order` as asc or desc")),
    };
    let frameworks =
        visit.snapshot.frameworks.iter().filter(|it| matches(&it.framework.key.1, &framework_id));
    let all =
        frameworks.flat_map(|it| it.tasks.iter().chain(&it.completed_tasks).map(move |task| (it, task)));
    let mut all = Vec::from_iter(all.filter(|(_, task)| matches(&task.facts.id, &task_id)));
    all.sort_by(|one, other| one.1.since.total_cmp(&other.1.since));
    if !is_ascending {
        all.reverse();
    }
    let tasks = all.into_iter().skip(offset).take(limit).map(|(it, task)| shapes::task(it, task)).collect();
    Ok(json(&Tasks { tasks }))
}

/// This master leads, and is best named as the caller has reached it.
fn redirect(visit: &Visit) -> Result<Response<Vec<u8>>, Refusal> {
    let own = visit.snapshot.master_info["pid"].as_str().and_then(|pid| pid.strip_prefix("master@"));
    let host = visit.request.headers().get(HOST).and_then(|it| it.to_str().ok()).or(own);
    let head = Response::builder().status(StatusCode::TEMPORARY_REDIRECT);
    head.header(LOCATION, format!("//{}", host.unwrap_or_default())).body(Vec::new()).map_err(Refusal::bad)
}

fn metrics(snapshot: &Snapshot) -> Vec<u8> {
    let (mut total, mut used) = (Bag::default(), Bag::default());
    for usage in Usage::of(snapshot) {
        total += &usage.agent.total;
        used += &usage.used;
    }
    let Snapshot { agents, frameworks, ended, started, .. } = snapshot;
    let mut tasks = Counts::of(frameworks.iter().flat_map(|it| &it.tasks).filter(|it| !it.state.is_final()));
    tasks.0.extend(ended.iter().copied());
    let mut metrics = Metrics::new("master", &total, &used, |state| tasks.get(state));
    let active = agents.iter().filter(|it| shapes::is_active(it)).count();
    let connected = frameworks.iter().filter(|it| it.is_connected).count();
    let away = frameworks.iter().filter(|it| !it.is_connected && !it.is_completed).count();
    for (name, count) in [
        ("elected", 1),
        ("slaves_connected", agents.len()),
        ("slaves_active", active),
        ("slaves_inactive", agents.len() - active),
        ("frameworks_connected", connected),
        ("frameworks_active", connected),
        ("frameworks_disconnected", away),
        ("frameworks_inactive", away),
        ("outstanding_offers", frameworks.iter().map(|it| it.offers.len()).sum()),
    ] {
        metrics.set(name, count as f64);
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    metrics.render(now - started, kaon_runtime::metrics::system())
}

fn parameter(visit: &Visit, name: &str) -> Option<String> {
    kaon_web::parameter(visit.request.uri().query().unwrap_or_default(), name)
}

fn matches(id: &Id, wanted: &Option<String>) -> bool {
    wanted.as_deref().is_none_or(|wanted| *id.value == *wanted)
}

fn json(page: &impl Serialize) -> Response<Vec<u8>> {
    with_json(serde_json::to_vec(page).expect("it is plain data"))
}

fn with_json(body: Vec<u8>) -> Response<Vec<u8>> {
    Response::builder().header(CONTENT_TYPE, "application/json").body(body).expect("its header is valid")
}
