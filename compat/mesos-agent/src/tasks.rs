//! Frameworks' tasks on this agent, each with the updates that its framework has not acknowledged. A new master learns
//! of them from here.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use kaon_agent::extension::{BulkLeases, BulkShare, FIRST_EXTENSION_LEASE};
use kaon_mesos::tunnel::{FrameworkKey, FrameworkRecord, MesosAgentEvent, TaskProperties, UnackedUpdate};
use kaon_mesos::{MesosId, MesosTaskState, MesosTaskStatus, Raw, StatusReason, StatusSource};
use kaon_runtime::saved::{As, Same, Seq};
use kaon_schema::LeaseId;
use kaon_schema::message::Started;
use serde::{Deserialize, Serialize};

use crate::status_change::StatusChange;

const MAX_UPDATES: usize = 1024;
const MAX_HELD_BYTES: usize = 1 << 30;
/// In Mesos, a command's own executor gives these.
const EXECUTORS_REASONS: [StatusReason; 3] = [
    StatusReason::TaskKilledDuringLaunch,
    StatusReason::TaskHealthCheckStatusUpdated,
    StatusReason::MaxCompletionTimeReached,
];

#[derive(Serialize, Deserialize)]
pub(crate) struct AgentTask {
    pub framework: Arc<FrameworkRecord>,
    pub properties: Arc<TaskProperties>,
    pub state: MesosTaskState,
    /// When it entered that state, in seconds since 1970.
    pub since: f64,
    /// It is given back when the task ends.
    share: Option<BulkShare>,
    /// The lease of a command's process.
    pub process: Option<LeaseId>,
    /// A command's `container_status`, once it has started.
    #[serde(default)]
    container: Option<Raw>,
    #[serde(default)]
    healthy: Option<bool>,
    updates: VecDeque<Arc<UnackedUpdate>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AgentTasks {
    #[serde(with = "As::<Seq<(Same, Same)>>")]
    pub all: BTreeMap<(FrameworkKey, MesosId), AgentTask>,
    pub agent: MesosId,
    /// The agent's address, unless it advertises a name.
    #[serde(default)]
    ip: Option<IpAddr>,
    /// How many are in each live state, and how many have ended in each final one.
    pub counts: BTreeMap<MesosTaskState, u64>,
    /// The last update's uuid. They count up from a random number.
    uuid: u128,
    held_bytes: usize,
    pub notes: VecDeque<MesosAgentEvent>,
}

impl AgentTasks {
    pub fn new(agent: MesosId, ip: Option<IpAddr>) -> Self {
        let uuid = u128::from_be_bytes(kaon_runtime::tls::random());
        Self {
            all: BTreeMap::new(),
            agent,
            ip,
            counts: BTreeMap::new(),
            uuid,
            held_bytes: 0,
            notes: VecDeque::new(),
        }
    }

    pub fn add(
        &mut self,
        framework: Arc<FrameworkRecord>,
        properties: TaskProperties,
        share: Option<BulkShare>,
        since: f64,
    ) -> &mut AgentTask {
        *self.counts.entry(MesosTaskState::Staging).or_default() += 1;
        let (key, properties) = ((framework.key.clone(), properties.id.clone()), Arc::new(properties));
        let task = AgentTask {
            framework,
            properties,
            state: MesosTaskState::Staging,
            since,
            share,
            process: None,
            container: None,
            healthy: None,
            updates: VecDeque::new(),
        };
        self.all.entry(key).or_insert(task)
    }

    pub fn get(&self, framework: &FrameworkKey, id: &MesosId) -> Option<&AgentTask> {
        self.all.get(&(framework.clone(), id.clone()))
    }

    pub fn container_status(&self, started: &Started) -> Raw {
        let id = MesosId::new(format!("{}-C{}", self.agent, started.lease.0 - FIRST_EXTENSION_LEASE.0));
        kaon_mesos::container_status(id, started.pid, started.address.parse().ok().or(self.ip))
    }

    pub fn on_command_started(&mut self, framework: &FrameworkKey, id: &MesosId, started: &Started) {
        let container = self.container_status(started);
        if let Some(task) = self.all.get_mut(&(framework.clone(), id.clone())) {
            task.container = Some(container);
        }
    }

    pub fn set_health(&mut self, framework: &FrameworkKey, id: &MesosId, is_healthy: bool) {
        if let Some(task) = self.all.get_mut(&(framework.clone(), id.clone()))
            && task.healthy.replace(is_healthy) != Some(is_healthy)
        {
            self.notes.push_back(MesosAgentEvent::Health {
                framework: framework.clone(),
                task: id.clone(),
                is_healthy,
            });
        }
    }

    /// A framework has changed its `framework_info`.
    pub fn describe(&mut self, framework: &Arc<FrameworkRecord>) {
        let from = self.all.range_mut((framework.key.clone(), MesosId::default())..);
        for (_, task) in from.take_while(|((key, _), _)| *key == framework.key) {
            task.framework = framework.clone();
        }
    }

    /// Whether it can hold another of an executor's or a health check's updates.
    pub fn has_room_for(&self, task: &AgentTask) -> bool {
        task.updates.len() < MAX_UPDATES && self.held_bytes < MAX_HELD_BYTES
    }

    /// Makes an update whose source is the agent, or for a command the executor that Mesos would have run it in.
    pub fn make(
        &mut self,
        framework: &FrameworkRecord,
        task: &MesosId,
        executor: Option<&MesosId>,
        container: Option<&Raw>,
        ending: &StatusChange,
        timestamp: f64,
    ) -> UnackedUpdate {
        self.uuid = self.uuid.wrapping_add(1);
        let (StatusChange { state, reason, message, healthy, .. }, uuid) =
            (ending, BASE64_STANDARD.encode(self.uuid.to_be_bytes()));
        let state = state.for_framework(framework.info.fields.is_partition_aware());
        let is_executors = executor.is_none() && reason.is_none_or(|it| EXECUTORS_REASONS.contains(&it));
        let status = kaon_mesos::raw(&MesosTaskStatus {
            task_id: task,
            state,
            source: if is_executors { StatusSource::Executor } else { StatusSource::Agent },
            reason: *reason,
            message,
            agent_id: Some(&self.agent),
            executor_id: Some(executor.unwrap_or(task)),
            uuid: Some(&uuid),
            timestamp,
            healthy: *healthy,
            container_status: container.map(|it| &**it),
        });
        UnackedUpdate { task: task.clone(), state, uuid, status }
    }

    /// Makes an update for one of these tasks, and records it.
    pub fn report(
        &mut self,
        key: &FrameworkKey,
        id: &MesosId,
        ending: &StatusChange,
        timestamp: f64,
        bulk_leases: &mut BulkLeases,
    ) {
        let Some((framework, properties, container)) =
            self.get(key, id).map(|it| (it.framework.clone(), it.properties.clone(), it.container.clone()))
        else {
            return;
        };
        let update =
            self.make(&framework, id, properties.executor.as_ref(), container.as_ref(), ending, timestamp);
        self.record(key, update, timestamp, bulk_leases);
    }

    /// Nothing follows a final update, and none comes twice.
    pub fn record(
        &mut self,
        key: &FrameworkKey,
        update: UnackedUpdate,
        time: f64,
        bulk_leases: &mut BulkLeases,
    ) {
        let is_open = |task: &&mut AgentTask| {
            !task.state.is_final() && task.updates.iter().all(|it| it.uuid != update.uuid)
        };
        let Some(task) = self.all.get_mut(&(key.clone(), update.task.clone())).filter(is_open) else {
            return;
        };
        self.counts.entry(task.state).and_modify(|count| *count -= 1);
        *self.counts.entry(update.state).or_default() += 1;
        task.state = update.state;
        task.since = time;
        if let Some(share) = task.share.take_if(|_| update.state.is_final()) {
            bulk_leases.give_back(share);
        }
        self.held_bytes += update.status.get().len();
        let update = Arc::new(update);
        task.updates.push_back(update.clone());
        self.notes.push_back(MesosAgentEvent::Update(key.clone(), update));
    }

    pub fn acknowledge(&mut self, framework: FrameworkKey, id: MesosId, uuid: &str) {
        let key = (framework, id);
        let Some(task) = self.all.get_mut(&key) else { return };
        let count = task.updates.iter().position(|update| update.uuid == uuid).map_or(0, |at| at + 1);
        self.held_bytes -= task.updates.drain(..count).map(|update| update.status.get().len()).sum::<usize>();
        if task.state.is_final() && task.updates.is_empty() {
            self.all.remove(&key);
        }
    }

    /// For a new connection to the master, once that has been told of the frameworks.
    pub fn tell_all(&mut self) {
        for ((key, id), task) in &self.all {
            self.notes.push_back(MesosAgentEvent::Task(key.clone(), task.properties.clone(), task.state));
            if let Some(is_healthy) = task.healthy {
                self.notes.push_back(MesosAgentEvent::Health {
                    framework: key.clone(),
                    task: id.clone(),
                    is_healthy,
                });
            }
            self.notes.extend(
                task.updates.iter().map(|update| MesosAgentEvent::Update(key.clone(), update.clone())),
            );
        }
    }
}
