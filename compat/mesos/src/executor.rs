//! The calls of a framework's own executor, and the events that it gets.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::json::nullable;
use crate::transport::{self, Refusal, body_of};
use crate::{Id, Raw, State};

pub struct Call {
    pub framework_id: Id,
    pub executor_id: Id,
    pub body: Body,
}

pub enum Body {
    /// With the updates, and the tasks, that it has had no acknowledgement of.
    Subscribe(Vec<Update>, Vec<Id>),
    Update(Update),
    Message(Raw),
    Heartbeat,
}

pub struct Update {
    pub task_id: Id,
    pub state: State,
    pub uuid: String,
    fields: BTreeMap<String, Raw>,
}

#[derive(Deserialize)]
struct Envelope {
    #[serde(rename = "type")]
    name: String,
    framework_id: Id,
    executor_id: Id,
    subscribe: Option<Subscribe>,
    update: Option<Unchecked>,
    message: Option<Data<Raw>>,
}

#[derive(Default, Deserialize)]
struct Subscribe {
    #[serde(default, deserialize_with = "nullable")]
    unacknowledged_updates: Vec<Unchecked>,
    #[serde(default, deserialize_with = "nullable")]
    unacknowledged_tasks: Vec<HeldTask>,
}

#[derive(Deserialize)]
struct HeldTask {
    task_id: Id,
}

#[derive(Deserialize)]
struct Unchecked {
    status: BTreeMap<String, Raw>,
}

impl Call {
    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        let Envelope { name, framework_id, executor_id, subscribe, update, message } =
            transport::parse(body)?;
        let body = match &*name {
            "SUBSCRIBE" => {
                let Subscribe { unacknowledged_updates: updates, unacknowledged_tasks: tasks } =
                    subscribe.unwrap_or_default();
                let updates = updates.into_iter().map(Update::new).collect::<Result<_, _>>()?;
                Body::Subscribe(updates, tasks.into_iter().map(|it| it.task_id).collect())
            }
            "UPDATE" => Body::Update(Update::new(body_of(&name, update)?)?),
            "MESSAGE" => Body::Message(body_of(&name, message)?.data),
            "HEARTBEAT" => Body::Heartbeat,
            other => return Err(Refusal::unsupported(format!("the call {other}"))),
        };
        Ok(Self { framework_id, executor_id, body })
    }
}

impl Update {
    fn new(Unchecked { status: fields }: Unchecked) -> Result<Self, Refusal> {
        fn field<T: serde::de::DeserializeOwned>(
            fields: &BTreeMap<String, Raw>,
            name: &str,
        ) -> Result<T, Refusal> {
            let value = fields.get(name).and_then(|raw| serde_json::from_str(raw.get()).ok());
            value.ok_or_else(|| Refusal::bad(format!("a status needs a valid `{name}`")))
        }
        let (task_id, state, uuid) =
            (field(&fields, "task_id")?, field(&fields, "state")?, field::<String>(&fields, "uuid")?);
        if matches!(state, State::Staging | State::Unreachable | State::Unknown)
            || !(1..=64).contains(&uuid.len())
        {
            return Err(Refusal::bad(
                "an executor's status has a uuid of 16 bytes, and is not staging, unreachable or unknown",
            ));
        }
        Ok(Self { task_id, state, uuid, fields })
    }

    /// As its framework gets it.
    pub fn into_status(mut self, agent: &Id, executor: &Id, timestamp: f64) -> Raw {
        let own = [
            ("agent_id", crate::raw(agent)),
            ("executor_id", crate::raw(executor)),
            ("source", crate::raw(&crate::Source::Executor)),
        ];
        self.fields.extend(own.map(|(name, value)| (name.into(), value)));
        self.fields.entry("timestamp".into()).or_insert_with(|| crate::raw(&timestamp));
        crate::raw(&self.fields)
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Event<'a> {
    Subscribed { subscribed: Subscribed<'a> },
    Launch { launch: Launch<'a> },
    Kill { kill: Kill<'a> },
    Acknowledged { acknowledged: Acknowledged<'a> },
    Message { message: Data<&'a RawValue> },
    Shutdown,
}

#[derive(Serialize)]
pub struct Subscribed<'a> {
    pub executor_info: &'a RawValue,
    pub framework_info: &'a RawValue,
    pub agent_info: Value,
}

#[derive(Serialize)]
pub struct Launch<'a> {
    pub task: &'a RawValue,
}

#[derive(Serialize)]
pub struct Kill<'a> {
    pub task_id: &'a Id,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kill_policy: Option<Value>,
}

#[derive(Serialize)]
pub struct Acknowledged<'a> {
    pub task_id: &'a Id,
    pub uuid: &'a str,
}

#[derive(Serialize, Deserialize)]
pub struct Data<T> {
    pub data: T,
}
