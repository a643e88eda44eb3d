//! A framework's own executor: what waits for it to subscribe, and the events that it gets.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_agent::extension::BulkShare;
use kaon_mesos::executor::{self, MesosExecutorCall, MesosExecutorEvent};
use kaon_mesos::transport::{self, Encoding, RecordIoBuffer};
use kaon_mesos::tunnel::{FrameworkRecord, TaskProperties};
use kaon_mesos::{MesosId, Raw};
use kaon_runtime::saved::{As, Monotonic};
use kaon_runtime::{ConnId, HttpAnswer, Io};
use kaon_schema::LeaseId;
use kaon_schema::message::Started;
use serde::{Deserialize, Serialize};

use crate::status_change::StatusChange;

/// How long it has to subscribe, at its start and when its stream breaks.
pub(crate) const SUBSCRIBE_TIME: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(crate) struct CustomExecutor {
    pub framework: Arc<FrameworkRecord>,
    pub properties: Arc<TaskProperties>,
    pub info: Raw,
    pub share: BulkShare,
    pub process: LeaseId,
    pub grace: Duration,
    pub started: Option<Started>,
    /// Its `container_status`, from then on.
    #[serde(default)]
    pub container: Option<Raw>,
    /// Calls that came before the launcher reported its start. Until then nobody can tell whether they are its own.
    pub early: Vec<(ConnId, MesosExecutorCall)>,
    /// Its tasks that have not ended.
    pub tasks: BTreeSet<MesosId>,
    /// Those of them that it has not been sent.
    pub queued: Vec<(MesosId, Raw)>,
    pub stream: Option<(ConnId, RecordIoBuffer)>,
    pub has_subscribed: bool,
    pub is_shutting_down: bool,
    /// Once its process is gone.
    pub ending: Option<StatusChange>,
    /// When it is killed for not subscribing, or when its end is reported.
    #[serde(with = "As::<Option<Monotonic>>")]
    pub deadline: Option<Instant>,
}

impl CustomExecutor {
    pub fn new(
        framework: Arc<FrameworkRecord>,
        properties: TaskProperties,
        info: Raw,
        share: BulkShare,
        process: LeaseId,
        grace: Duration,
    ) -> Self {
        Self {
            framework,
            properties: Arc::new(properties),
            info,
            share,
            process,
            grace,
            started: None,
            container: None,
            early: Vec::new(),
            tasks: BTreeSet::new(),
            queued: Vec::new(),
            stream: None,
            has_subscribed: false,
            is_shutting_down: false,
            ending: None,
            deadline: None,
        }
    }

    pub fn subscribe(
        &mut self,
        conn: ConnId,
        encoding: Encoding,
        agent_info: serde_json::Value,
        io: &mut Io,
    ) {
        self.close_stream(io);
        self.has_subscribed = true;
        io.answer(conn, HttpAnswer::Stream(transport::stream_head(None, encoding)));
        let subscribed = executor::ExecutorSubscribed {
            executor_info: &self.info,
            framework_info: &self.framework.info.raw,
            agent_info,
        };
        let mut records = RecordIoBuffer::new(encoding);
        records.push(&MesosExecutorEvent::Subscribed { subscribed });
        self.stream = Some((conn, records));
        if self.ending.is_none() {
            self.deadline = None;
        }
        for (id, task) in std::mem::take(&mut self.queued) {
            self.launch(id, task);
        }
        if self.is_shutting_down {
            self.send(&MesosExecutorEvent::Shutdown);
        }
    }

    pub fn launch(&mut self, id: MesosId, task: Raw) {
        self.tasks.insert(id.clone());
        match self.stream {
            Some(_) => {
                self.send(&MesosExecutorEvent::Launch { launch: executor::LaunchEvent { task: &task } })
            }
            None => self.queued.push((id, task)),
        }
    }

    /// One that is not subscribed misses it.
    pub fn send(&mut self, event: &MesosExecutorEvent<'_>) {
        if let Some((_, records)) = &mut self.stream {
            records.push(event);
        }
    }

    pub fn flush(&mut self, io: &mut Io) {
        if let Some((conn, records)) = self.stream.as_mut().filter(|(_, records)| !records.bytes.is_empty()) {
            io.answer(*conn, HttpAnswer::Chunk(std::mem::take(&mut records.bytes)));
        }
    }

    pub fn close_stream(&mut self, io: &mut Io) {
        if let Some((conn, _)) = self.stream.take() {
            io.answer(conn, HttpAnswer::Chunk(Vec::new()));
        }
    }
}
