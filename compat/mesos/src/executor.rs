//! The executor API: the calls that a framework's own executor makes, and the events that it receives.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::json::nullable;
use crate::protobuf::{self, Definition};
use crate::transport::{self, Encoding, Encodings, MesosHttpError, body_of};
use crate::{MesosId, MesosTaskState, Raw};

#[derive(Serialize, Deserialize)]
pub struct MesosExecutorCall {
    pub framework_id: MesosId,
    pub executor_id: MesosId,
    pub body: ExecutorCallBody,
    /// How it wants its events, if it subscribes.
    #[serde(default)]
    pub events: Encoding,
}

#[derive(Serialize, Deserialize)]
pub enum ExecutorCallBody {
    /// With the updates, and the tasks, that have not been acknowledged.
    Subscribe(Vec<ExecutorUpdate>, Vec<MesosId>),
    Update(ExecutorUpdate),
    Message(Raw),
    Heartbeat,
}

#[derive(Serialize, Deserialize)]
pub struct ExecutorUpdate {
    pub task_id: MesosId,
    pub state: MesosTaskState,
    pub uuid: String,
    fields: BTreeMap<String, Raw>,
}

#[derive(Deserialize)]
struct RawExecutorCall {
    #[serde(rename = "type")]
    name: String,
    framework_id: MesosId,
    executor_id: MesosId,
    subscribe: Option<ExecutorSubscribe>,
    update: Option<RawUpdate>,
    message: Option<Data<Raw>>,
}

#[derive(Default, Deserialize)]
struct ExecutorSubscribe {
    #[serde(default, deserialize_with = "nullable")]
    unacknowledged_updates: Vec<RawUpdate>,
    #[serde(default, deserialize_with = "nullable")]
    unacknowledged_tasks: Vec<UnackedTask>,
}

#[derive(Deserialize)]
struct UnackedTask {
    task_id: MesosId,
}

#[derive(Deserialize)]
struct RawUpdate {
    status: BTreeMap<String, Raw>,
}

impl MesosExecutorCall {
    pub fn parse(body: &[u8], encodings: Encodings) -> Result<Self, MesosHttpError> {
        let RawExecutorCall { name, framework_id, executor_id, subscribe, update, message } =
            transport::parse(body, encodings.call, protobuf::executor::CALL)?;
        let body = match &*name {
            "SUBSCRIBE" => {
                let ExecutorSubscribe { unacknowledged_updates: updates, unacknowledged_tasks: tasks } =
                    subscribe.unwrap_or_default();
                let updates = updates.into_iter().map(ExecutorUpdate::new).collect::<Result<_, _>>()?;
                ExecutorCallBody::Subscribe(updates, tasks.into_iter().map(|it| it.task_id).collect())
            }
            "UPDATE" => ExecutorCallBody::Update(ExecutorUpdate::new(body_of(&name, update)?)?),
            "MESSAGE" => ExecutorCallBody::Message(body_of(&name, message)?.data),
            "HEARTBEAT" => ExecutorCallBody::Heartbeat,
            other => return Err(MesosHttpError::unsupported(format!("the call {other}"))),
        };
        Ok(Self { framework_id, executor_id, body, events: encodings.events })
    }
}

impl ExecutorUpdate {
    fn new(RawUpdate { status: fields }: RawUpdate) -> Result<Self, MesosHttpError> {
        fn field<T: serde::de::DeserializeOwned>(
            fields: &BTreeMap<String, Raw>,
            name: &str,
        ) -> Result<T, MesosHttpError> {
            let value = fields.get(name).and_then(|raw| serde_json::from_str(raw.get()).ok());
            value.ok_or_else(|| MesosHttpError::bad(format!("a status needs a valid `{name}`")))
        }
        let (task_id, state, uuid) =
            (field(&fields, "task_id")?, field(&fields, "state")?, field::<String>(&fields, "uuid")?);
        if matches!(state, MesosTaskState::Staging | MesosTaskState::Unreachable | MesosTaskState::Unknown)
            || !(1..=64).contains(&uuid.len())
        {
            return Err(MesosHttpError::bad(
                "an executor's status has a uuid of 16 bytes, and is not staging, unreachable or unknown",
            ));
        }
        Ok(Self { task_id, state, uuid, fields })
    }

    pub fn healthy(&self) -> Option<bool> {
        serde_json::from_str(self.fields.get("healthy")?.get()).ok()
    }

    /// The status to pass on to the framework, with the fields that the agent fills in.
    pub fn into_status(
        mut self,
        agent: &MesosId,
        executor: &MesosId,
        container: Option<&Raw>,
        timestamp: f64,
    ) -> Raw {
        let own = [
            ("agent_id", crate::raw(agent)),
            ("executor_id", crate::raw(executor)),
            ("source", crate::raw(&crate::StatusSource::Executor)),
        ];
        self.fields.extend(own.map(|(name, value)| (name.into(), value)));
        self.fields.entry("timestamp".into()).or_insert_with(|| crate::raw(&timestamp));
        if let Some(container) = container {
            self.fields.entry("container_status".into()).or_insert_with(|| container.clone());
        }
        crate::raw(&self.fields)
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum MesosExecutorEvent<'a> {
    Subscribed { subscribed: ExecutorSubscribed<'a> },
    Launch { launch: LaunchEvent<'a> },
    Kill { kill: KillEvent<'a> },
    Acknowledged { acknowledged: Acknowledged<'a> },
    Message { message: Data<&'a RawValue> },
    Shutdown,
}

impl transport::Event for MesosExecutorEvent<'_> {
    const DEFINITION: Definition = protobuf::executor::EVENT;
}

#[derive(Serialize)]
pub struct ExecutorSubscribed<'a> {
    pub executor_info: &'a RawValue,
    pub framework_info: &'a RawValue,
    pub agent_info: Value,
}

#[derive(Serialize)]
pub struct LaunchEvent<'a> {
    pub task: &'a RawValue,
}

#[derive(Serialize)]
pub struct KillEvent<'a> {
    pub task_id: &'a MesosId,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kill_policy: Option<Value>,
}

#[derive(Serialize)]
pub struct Acknowledged<'a> {
    pub task_id: &'a MesosId,
    pub uuid: &'a str,
}

#[derive(Serialize, Deserialize)]
pub struct Data<T> {
    pub data: T,
}
