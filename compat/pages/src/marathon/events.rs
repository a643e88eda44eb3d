//! `/v2/events`. Each subscriber has a connection of its own to the master, and so sees only what its token may. It asks
//! for the services that have changed, and each event is a difference between two looks at one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant, SystemTime};

use hyper::StatusCode;
use kaon_client::services::{Health, Instance, InstanceState, ServiceInfo, ServiceState, Services};
use kaon_client::{Denial, Error};
use kaon_marathon::app_id;
use kaon_mesos::snapshot::PageFeed;
use serde_json::{Value, json};

use super::{MarathonError, MarathonRequest, MarathonResult, render, response};

const POLL_TIME: Duration = Duration::from_millis(100);
/// After this long with no event, an empty line keeps the stream open.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const MAX_PER_USER: usize = 16;

/// The user of each open stream.
static SUBSCRIBERS: Mutex<Vec<Weak<str>>> = Mutex::new(Vec::new());

/// A type, and the fields that are particular to it.
type Event = (&'static str, Value);

struct Subscription {
    services: Services,
    /// If there is none, all types are wanted.
    types: Vec<String>,
    revision: u64,
    /// Every service by name. Those that are apps have their members.
    known: BTreeMap<String, ServiceInfo>,
    /// Absent until the first event.
    last_sent: Option<Instant>,
    _user: Arc<str>,
}

pub(super) fn subscribe(call: MarathonRequest<'_>, user: &str) -> MarathonResult {
    let mut subscription = Subscription {
        _user: admit(user)?,
        types: call.parameters("event_type").collect(),
        services: call.services,
        revision: 0,
        known: BTreeMap::new(),
        last_sent: None,
    };
    // Whatever changes after the response's head is then an event.
    subscription.look(|_, _| {})?;
    let mut head = response(StatusCode::OK, "text/event-stream", String::new());
    head.extensions_mut().insert(PageFeed(Arc::new(Mutex::new(move || subscription.next_bytes()))));
    Ok(head)
}

fn admit(user: &str) -> Result<Arc<str>, MarathonError> {
    let mut subscribers = SUBSCRIBERS.lock().unwrap_or_else(PoisonError::into_inner);
    subscribers.retain(|it| it.strong_count() > 0);
    let own = subscribers.iter().filter_map(Weak::upgrade).filter(|it| **it == *user).count();
    if own >= MAX_PER_USER || subscribers.len() >= PageFeed::MAX_OPEN {
        let most = PageFeed::MAX_OPEN;
        let message =
            format!("at most {most} event streams may be open, and {MAX_PER_USER} for one user; close one");
        return Err(MarathonError::new(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    let entry = Arc::<str>::from(user);
    subscribers.push(Arc::downgrade(&entry));
    Ok(entry)
}

impl Subscription {
    /// There are none once the master refuses its token.
    fn next_bytes(&mut self) -> Option<Vec<u8>> {
        let mut events = Vec::new();
        if self.last_sent.is_none() {
            events.push(("event_stream_attached", json!({})));
        } else {
            std::thread::sleep(POLL_TIME);
            self.look(|old, new| events.extend(between(old, new))).ok()?;
        }
        let timestamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let mut text = String::new();
        for (kind, mut fields) in events {
            if self.types.is_empty() || self.types.iter().any(|it| it == kind) {
                fields["eventType"] = kind.into();
                fields["timestamp"] = json!(timestamp);
                text += &format!("event: {kind}\r\ndata: {fields}\r\n\r\n");
            }
        }
        if text.is_empty() && self.last_sent.is_none_or(|last| last.elapsed() >= KEEP_ALIVE) {
            text += "\r\n";
        }
        if !text.is_empty() {
            self.last_sent = Some(Instant::now());
        }
        Some(text.into())
    }

    /// Gives `on_change` the last look and this one at each app that may have changed.
    fn look(
        &mut self,
        mut on_change: impl FnMut(Option<&ServiceInfo>, Option<&ServiceInfo>),
    ) -> Result<(), Error> {
        let changed = self.services.list_changed(self.revision)?;
        self.revision = changed.revision;
        for listed in changed.services {
            if app_id(&listed.name).is_none() {
                self.known.insert(listed.name.clone(), listed);
                continue;
            }
            let new = match self.services.status(&listed.name) {
                Err(Error::Denied { kind: Denial::NotFound, .. }) => continue,
                other => other?,
            };
            let mut old = self.known.remove(&new.name);
            if let Some(removed) = old.take_if(|old| old.service != new.service) {
                on_change(Some(&removed), None);
            }
            on_change(old.as_ref(), Some(&new));
            self.known.insert(new.name.clone(), new);
        }
        if self.known.len() != changed.total as usize {
            let names = BTreeSet::from_iter(self.services.list()?.into_iter().map(|it| it.name));
            for (name, removed) in self.known.extract_if(.., |name, _| !names.contains(name)) {
                if app_id(&name).is_some() {
                    on_change(Some(&removed), None);
                }
            }
        }
        Ok(())
    }
}

fn between(old: Option<&ServiceInfo>, new: Option<&ServiceInfo>) -> Vec<Event> {
    let (mut events, mut endings) = (Vec::new(), Vec::new());
    // A halt has been told as a failure already.
    let under_way =
        |info: &ServiceInfo| render::deployment(info).filter(|_| info.state != ServiceState::Halted);
    let id_of = |info: &ServiceInfo| render::receipt(info)["deploymentId"].take();
    let is_same = old.zip(new).is_some_and(|(old, new)| id_of(old) == id_of(new));
    let was_under_way = old.and_then(under_way).is_some();
    if let Some(old) = old.filter(|_| was_under_way && !is_same) {
        events.push(("deployment_failed", deployment(old, id_of(old))));
    }
    match (old, new) {
        (_, Some(new)) => {
            if !is_same {
                let (uri, app) =
                    (format!("/v2/apps{}", render::id(new)), render::definition(new, new.versions.last()));
                events.push(("api_post_event", json!({"uri": uri, "appDefinition": app})));
            }
            let is_under_way = under_way(new).is_some();
            if !is_same || (is_under_way && !was_under_way) {
                events.push(("deployment_info", deployment(new, id_of(new))));
            }
            if !is_under_way && (was_under_way || !is_same) {
                let kind = if new.state == ServiceState::Halted {
                    "deployment_failed"
                } else {
                    "deployment_success"
                };
                endings.push((kind, deployment(new, id_of(new))));
            }
        }
        (Some(old), None) => {
            endings.push(("app_terminated_event", json!({"appId": render::id(old)})));
            endings.push((
                "deployment_success",
                deployment(old, render::removal_receipt(old)["deploymentId"].take()),
            ));
        }
        (None, None) => {}
    }
    task_events(old, new, &mut events);
    events.append(&mut endings);
    events
}

fn deployment(info: &ServiceInfo, id: Value) -> Value {
    let steps = render::deployment(info).map_or(json!([]), |mut it| it["steps"].take());
    let version = info.versions.last().map(render::version);
    // Some clients fail on a plan without the groups that it goes from and to.
    let root = json!({"id": "/"});
    json!({"id": id, "plan": {"id": id, "version": version, "steps": steps, "original": root, "target": root}})
}

fn task_events(old: Option<&ServiceInfo>, new: Option<&ServiceInfo>, events: &mut Vec<Event>) {
    let [before, after] = [old, new].map(|info| {
        BTreeMap::from_iter(info.iter().flat_map(|it| &it.members).map(|it| ((it.index, it.lease), it)))
    });
    if let Some(old) = old {
        for was in render::members(old) {
            let now = after.get(&(was.index, was.lease));
            if now.is_none_or(|now| now.restarts != was.restarts || !render::is_task(now)) {
                let message = now.map_or("", |now| &now.message);
                events.push(status_update(old, was, final_state(was, now.copied()), message));
            }
        }
    }
    let Some(new) = new else { return };
    for now in &new.members {
        let was = before.get(&(now.index, now.lease)).filter(|was| was.restarts == now.restarts);
        if render::is_task(now) && was.is_none_or(|was| was.state != now.state) {
            events.push(status_update(new, now, render::task_state(now), ""));
        } else if was.is_none() && now.state == InstanceState::Backoff {
            // The whole run fell between two looks.
            events.push(status_update(new, now, "TASK_FAILED", &now.message));
        }
        if now.health != Health::Unknown && was.is_none_or(|was| was.health != now.health) {
            let (id, version) = (render::task_id(new, now), render::task_version(new, now));
            let alive = now.health == Health::Healthy;
            let fields = json!({"appId": render::id(new), "taskId": id, "instanceId": id, "version": version, "alive": alive});
            events.push(("health_status_changed_event", fields));
        }
    }
}

/// `now` is what has become of the task's instance, if that is known.
fn final_state(was: &Instance, now: Option<&Instance>) -> &'static str {
    let has_failed = |now: &Instance| now.restarts > was.restarts || now.state == InstanceState::Backoff;
    match now {
        Some(now) if now.message.ends_with("agent was lost") => "TASK_LOST",
        Some(now) if has_failed(now) && !now.message.ends_with("killed on request") => "TASK_FAILED",
        _ => "TASK_KILLED",
    }
}

fn status_update(info: &ServiceInfo, member: &Instance, state: &str, message: &str) -> Event {
    let fields = json!({
        "appId": render::id(info), "taskId": render::task_id(info, member), "taskStatus": state, "message": message,
        "host": member.agent, "slaveId": member.agent, "ports": member.ports, "ipAddresses": render::ip_addresses(member),
        "version": render::task_version(info, member),
    });
    ("status_update_event", fields)
}
