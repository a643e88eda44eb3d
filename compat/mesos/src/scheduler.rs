//! The calls of a framework's scheduler, and the events that it gets.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

pub use crate::bag::Allocation;
use crate::json::nullable;
use crate::task::KillPolicy;
use crate::transport::{self, Refusal, body_of};
use crate::{Id, Parsed, Raw, Resource, Status, TaskInfo};

const USUAL_REFUSAL: Duration = Duration::from_secs(5);
const YEAR: Duration = Duration::from_secs(365 * 86_400);
/// It goes with every task to its agent.
const FRAMEWORK_INFO_BYTES: usize = 64 << 10;

pub struct Call {
    pub framework_id: Option<Id>,
    pub body: Body,
}

pub enum Body {
    Subscribe(Subscribe),
    /// Also a decline, which has no tasks.
    Accept {
        offers: Vec<Id>,
        tasks: Vec<Parsed<TaskInfo>>,
        refusal: Duration,
    },
    Suppress,
    Revive,
    Kill(TaskRef),
    Acknowledge(Acknowledge),
    Reconcile(Vec<TaskRef>),
    Message(ToExecutor),
    Shutdown(ToExecutor),
    Teardown,
    /// A hint.
    Request,
}

#[derive(Deserialize)]
pub struct Subscribe {
    pub framework_info: Parsed<FrameworkInfo>,
    #[serde(default, deserialize_with = "nullable")]
    pub suppressed_roles: Vec<String>,
    /// Of a client that sends no header.
    pub credentials: Option<Credentials>,
}

/// mesoshttp sends a list of one.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Credentials {
    List(Vec<Credential>),
    One(Credential),
}

#[derive(Deserialize)]
pub struct Credential {
    #[serde(default)]
    secret: String,
}

impl Credentials {
    pub fn secret(&self) -> Option<&String> {
        match self {
            Self::List(all) => all.first().map(|it| &it.secret),
            Self::One(it) => Some(&it.secret),
        }
    }
}

#[derive(Debug, Deserialize)]
pub struct FrameworkInfo {
    pub id: Option<Id>,
    #[serde(default, deserialize_with = "nullable")]
    pub user: String,
    pub name: String,
    failover_timeout: Option<f64>,
    role: Option<String>,
    #[serde(default, deserialize_with = "nullable")]
    roles: Vec<String>,
    #[serde(default, deserialize_with = "nullable")]
    capabilities: Vec<Capability>,
}

#[derive(Debug, Deserialize)]
struct Capability {
    #[serde(rename = "type")]
    name: Option<String>,
}

#[derive(Deserialize)]
pub struct TaskRef {
    pub task_id: Id,
    pub agent_id: Option<Id>,
    pub kill_policy: Option<KillPolicy>,
}

#[derive(Deserialize)]
pub struct Acknowledge {
    pub task_id: Id,
    pub uuid: String,
}

#[derive(Deserialize)]
pub struct ToExecutor {
    pub agent_id: Id,
    pub executor_id: Id,
    pub data: Option<Raw>,
}

#[derive(Deserialize)]
struct Envelope {
    #[serde(rename = "type")]
    name: Option<String>,
    framework_id: Option<Id>,
    subscribe: Option<Subscribe>,
    accept: Option<Accept>,
    decline: Option<Accept>,
    kill: Option<TaskRef>,
    acknowledge: Option<Acknowledge>,
    reconcile: Option<Reconcile>,
    message: Option<ToExecutor>,
    shutdown: Option<ToExecutor>,
}

#[derive(Deserialize)]
struct Accept {
    #[serde(default, deserialize_with = "nullable")]
    offer_ids: Vec<Id>,
    #[serde(default, deserialize_with = "nullable")]
    operations: Vec<Operation>,
    filters: Option<Filters>,
}

#[derive(Deserialize)]
struct Operation {
    #[serde(rename = "type", default)]
    name: String,
    launch: Option<Launch>,
}

#[derive(Deserialize)]
struct Launch {
    #[serde(default, deserialize_with = "nullable")]
    task_infos: Vec<Parsed<TaskInfo>>,
}

#[derive(Deserialize)]
struct Filters {
    refuse_seconds: Option<f64>,
}

#[derive(Deserialize)]
struct Reconcile {
    #[serde(default, deserialize_with = "nullable")]
    tasks: Vec<TaskRef>,
}

impl Call {
    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        let call: Envelope = transport::parse(body)?;
        let name = call.name.as_deref().ok_or_else(|| Refusal::bad("a call needs a `type`"))?;
        let body = match name {
            "SUBSCRIBE" => {
                Body::Subscribe(body_of(name, call.subscribe)?.checked(call.framework_id.as_ref())?)
            }
            "ACCEPT" => body_of(name, call.accept)?.into_body()?,
            "DECLINE" => Accept { operations: Vec::new(), ..body_of(name, call.decline)? }.into_body()?,
            "SUPPRESS" => Body::Suppress,
            "REVIVE" => Body::Revive,
            "KILL" => Body::Kill(body_of(name, call.kill)?),
            "ACKNOWLEDGE" => Body::Acknowledge(body_of(name, call.acknowledge)?),
            "RECONCILE" => Body::Reconcile(call.reconcile.map(|it| it.tasks).unwrap_or_default()),
            "MESSAGE" => Body::Message(body_of(name, call.message.filter(|it| it.data.is_some()))?),
            "SHUTDOWN" => Body::Shutdown(body_of(name, call.shutdown)?),
            "TEARDOWN" => Body::Teardown,
            "REQUEST" => Body::Request,
            other => return Err(Refusal::unsupported(format!("the call {other}"))),
        };
        Ok(Self { framework_id: call.framework_id, body })
    }
}

impl Subscribe {
    fn checked(self, framework_id: Option<&Id>) -> Result<Self, Refusal> {
        let Parsed { fields: info, raw } = &self.framework_info;
        let [outer, inner] = [framework_id, info.id.as_ref()].map(|id| id.filter(|id| !id.value.is_empty()));
        match () {
            () if outer.is_some() && outer != inner => {
                Err(Refusal::bad("framework_id differs from framework_info.id"))
            }
            () if raw.get().len() > FRAMEWORK_INFO_BYTES => {
                Err(Refusal::bad("framework_info has over 64 KiB"))
            }
            () if self.framework_info.members().is_none() => {
                Err(Refusal::bad("framework_info must be an object"))
            }
            () if info.roles.len() > 1 => Err(Refusal::unsupported("several roles for one framework")),
            () => inner.map_or(Ok(()), |id| id.check("framework_id")).map_err(Refusal::bad).map(|()| self),
        }
    }
}

impl Accept {
    fn into_body(self) -> Result<Body, Refusal> {
        let mut tasks = Vec::new();
        for Operation { name, launch } in self.operations {
            if name != "LAUNCH" {
                return Err(Refusal::unsupported(format!("the operation {name}, but only LAUNCH")));
            }
            tasks.extend(body_of(&name, launch)?.task_infos);
        }
        let seconds = self.filters.and_then(|it| it.refuse_seconds).filter(|seconds| *seconds >= 0.0);
        Ok(Body::Accept { offers: self.offer_ids, tasks, refusal: seconds.map_or(USUAL_REFUSAL, time) })
    }
}

impl FrameworkInfo {
    pub fn role(&self) -> &str {
        self.roles.first().or(self.role.as_ref()).map_or("*", |role| role)
    }

    /// Its name, its user and its role, cut to what a page shows of them.
    pub fn names(&self) -> [String; 3] {
        [&self.name, &self.user, self.role()].map(|text| format!("{text:.255}"))
    }

    pub fn failover_timeout(&self) -> Duration {
        time(self.failover_timeout.unwrap_or(0.0))
    }

    pub fn is_able(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|it| it.name.as_deref() == Some(capability))
    }

    pub fn is_partition_aware(&self) -> bool {
        self.is_able("PARTITION_AWARE")
    }
}

impl Parsed<FrameworkInfo> {
    /// Executors expect to find it there.
    pub fn with_id(mut self, id: Id) -> Self {
        let mut all = self.members().unwrap_or_default();
        all.insert("id".into(), crate::raw(&id));
        self.fields.id = Some(id);
        Self { raw: crate::raw(&all), ..self }
    }

    /// Their values stay text, since what kaon doesn't read may be no number or string that it could hold.
    fn members(&self) -> Option<BTreeMap<String, Raw>> {
        serde_json::from_str(self.raw.get()).ok()
    }
}

fn time(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.clamp(0.0, YEAR.as_secs_f64()))
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Event<'a> {
    Subscribed { subscribed: Subscribed<'a> },
    Offers { offers: Offers<'a> },
    Rescind { rescind: Rescind },
    Update { update: Update<'a> },
    Message { message: FromExecutor<'a> },
    Failure { failure: Failure<'a> },
    Error { error: Error<'a> },
    Heartbeat,
}

#[derive(Serialize)]
pub struct Subscribed<'a> {
    pub framework_id: &'a Id,
    pub heartbeat_interval_seconds: f64,
    pub master_info: &'a Value,
}

#[derive(Serialize)]
pub struct Offers<'a> {
    pub offers: Vec<Offer<'a>>,
}

#[derive(Serialize)]
pub struct Offer<'a> {
    pub id: Id,
    pub framework_id: &'a Id,
    pub agent_id: &'a Id,
    pub hostname: &'a str,
    pub allocation_info: Allocation,
    pub resources: Vec<Resource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attributes: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub executor_ids: Vec<Id>,
}

#[derive(Serialize)]
pub struct Rescind {
    pub offer_id: Id,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Update<'a> {
    Own { status: Status<'a> },
    Passed { status: &'a RawValue },
}

#[derive(Serialize)]
pub struct FromExecutor<'a> {
    pub agent_id: &'a Id,
    pub executor_id: &'a Id,
    pub data: &'a RawValue,
}

#[derive(Serialize)]
pub struct Failure<'a> {
    pub agent_id: &'a Id,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub executor_id: Option<&'a Id>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<i32>,
}

#[derive(Serialize)]
pub struct Error<'a> {
    pub message: &'a str,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn parse(call: &Value) -> Result<Body, Refusal> {
        Call::parse(call.to_string().as_bytes()).map(|call| call.body)
    }

    #[test]
    fn a_filter_is_five_seconds_unless_it_says_otherwise_and_at_most_a_year() {
        for (filters, seconds) in [
            (json!(null), 5),
            (json!({}), 5),
            (json!({"refuse_seconds": -1}), 5),
            (json!({"refuse_seconds": 0}), 0),
            (json!({"refuse_seconds": 4294967295u64}), YEAR.as_secs()),
        ] {
            let call = parse(&json!({"type": "DECLINE", "decline": {"offer_ids": null, "filters": filters}}));
            assert!(
                matches!(call, Ok(Body::Accept { refusal, .. }) if refusal.as_secs() == seconds),
                "{filters}"
            );
        }
    }

    proptest! {
        #[test]
        fn a_damaged_launch_is_read_or_refused(at in 0..600usize, text in "[-0-9\"{}\\[\\],:a-z/.]{0,3}") {
            let command = json!({"value": "x", "uris": [{"value": "/a.tgz"}], "environment": {"variables": [{"name": "A", "value": "b"}]}});
            let container = json!({"docker": {"image": "a"}, "volumes": [{"container_path": "/a", "host_path": "/b"}]});
            let task = json!({
                "name": "t", "task_id": {"value": "t"}, "agent_id": {"value": "a"}, "command": command, "container": container,
                "resources": [{"name": "cpus", "scalar": {"value": 1.5}}], "kill_policy": {"grace_period": {"nanoseconds": 9}},
            });
            let call = json!({"type": "ACCEPT", "accept": {"operations": [{"type": "LAUNCH", "launch": {"task_infos": [task]}}]}});
            let mut body = call.to_string();
            let at = at % body.len();
            body.replace_range(at..=at, &text);
            match Call::parse(body.as_bytes()) {
                Ok(Call { body: Body::Accept { tasks, .. }, .. }) => for Parsed { fields, .. } in tasks {
                    let checked = fields.needs().and(fields.process()).map(|it| it.template.check());
                    prop_assert!(checked.map_or_else(|why| !why.is_empty(), |it| it.is_ok()));
                },
                Ok(_) => prop_assert!(false, "it became another call"),
                Err(Refusal(status, _)) => prop_assert!([400, 501].contains(&status.as_u16())),
            }
        }
    }
}

#[test]
fn a_framework_info_keeps_what_kaon_could_not_read() {
    let subscribe = |info| {
        Call::parse(format!(r#"{{"type":"SUBSCRIBE","subscribe":{{"framework_info":{info}}}}}"#).as_bytes())
    };
    let Ok(Call { body: Body::Subscribe(it), .. }) =
        subscribe(r#"{"name":"n","user":"u","x":[1e999,"\udcff"]}"#)
    else {
        panic!()
    };
    let info = it.framework_info.with_id(Id::new("f"));
    assert_eq!(info.raw.get(), r#"{"id":{"value":"f"},"name":"n","user":"u","x":[1e999,"\udcff"]}"#);
}
