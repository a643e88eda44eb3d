//! The executors of frameworks, and the API that they call.

mod executor;
mod listener;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use http::{Request, StatusCode};
use kaon_agent::AgentEvent;
use kaon_mesos::executor::{
    Acknowledged, ExecutorCallBody, ExecutorUpdate, MesosExecutorCall, MesosExecutorEvent,
};
use kaon_mesos::transport::{self, MesosHttpError};
use kaon_mesos::tunnel::{FrameworkKey, MesosAgentEvent};
use kaon_mesos::{MesosId, MesosTaskState, StatusReason};
use kaon_runtime::saved::{As, Monotonic, Same, Seq};
use kaon_runtime::{ConnId, HttpAnswer, Io, Sender};
use kaon_schema::LeaseId;
use kaon_schema::message::Started;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) use self::executor::CustomExecutor;
use self::executor::SUBSCRIBE_TIME;
pub(crate) use self::listener::ExecutorConnection;
use self::listener::{ExecutorListener, ExecutorPeer};
use crate::status_change::StatusChange;
use crate::turn::ExtensionTurn;

/// An executor's last update may be read after the launcher has reported its exit.
const LAST_UPDATE_WAIT: Duration = Duration::from_millis(100);
const MAX_EARLY_CALLS: usize = 8;
/// Beyond this many notes on their way to the master, a message is dropped, as Mesos allows.
const MAX_NOTES: usize = 1024;

/// The executor's id comes first, since a call doesn't say whose its framework is.
type ExecutorName = (MesosId, FrameworkKey);

#[derive(Serialize, Deserialize)]
pub(crate) struct ExecutorApi {
    #[serde(with = "As::<Seq<(Same, Same)>>")]
    pub all: BTreeMap<ExecutorName, CustomExecutor>,
    /// Those that may have events to send, or a new deadline.
    changed: BTreeSet<ExecutorName>,
    #[serde(with = "As::<BTreeSet<(Monotonic, Same)>>")]
    deadlines: BTreeSet<(Instant, ExecutorName)>,
    listener: Option<ExecutorListener>,
    /// With the executor that has subscribed on it.
    connections: FxHashMap<ConnId, (ExecutorPeer, Option<ExecutorName>)>,
    hostname: String,
    #[serde(skip)]
    shard: Sender<AgentEvent>,
}

impl ExecutorApi {
    pub fn new(hostname: String) -> Self {
        Self {
            all: BTreeMap::new(),
            changed: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            listener: None,
            connections: FxHashMap::default(),
            hostname,
            shard: Sender::default(),
        }
    }

    /// Opens the port, if it isn't.
    pub fn address(&mut self) -> std::io::Result<std::net::SocketAddr> {
        let listener = self.listener.take().map_or_else(|| ExecutorListener::open(self.shard.clone()), Ok)?;
        Ok(self.listener.insert(listener).address)
    }

    pub fn pause(&mut self) {
        if let Some(listener) = &mut self.listener {
            listener.pause();
        }
    }

    pub fn resume(&mut self, shard: &Sender<AgentEvent>) -> std::io::Result<()> {
        self.shard = shard.clone();
        self.listener.as_mut().map_or(Ok(()), |listener| listener.resume(shard.clone()))
    }

    pub fn add(&mut self, executor: CustomExecutor) {
        self.all.insert((executor.properties.id.clone(), executor.framework.key.clone()), executor);
    }

    pub fn get(&mut self, framework: &FrameworkKey, id: &MesosId) -> Option<&mut CustomExecutor> {
        let name = (id.clone(), framework.clone());
        let executor = self.all.get_mut(&name)?;
        self.changed.insert(name);
        Some(executor)
    }

    pub fn on_started(
        &mut self,
        framework: &FrameworkKey,
        id: &MesosId,
        started: Started,
        io: &mut Io,
        turn: &mut ExtensionTurn<'_>,
    ) {
        if let Some(listener) = self.listener.as_ref().filter(|_| started.uid == 0) {
            listener.set_root(started.pid, true);
        }
        let Some(executor) = self.get(framework, id) else { return };
        executor.container = Some(turn.tasks.container_status(&started));
        executor.started = Some(started);
        executor.deadline = Some(io.now() + SUBSCRIBE_TIME);
        for (conn, call) in std::mem::take(&mut executor.early) {
            self.on_call(conn, call, io, turn)
                .unwrap_or_else(|it| io.answer(conn, HttpAnswer::Whole(it.into_response())));
        }
    }

    pub fn on_ended(&mut self, framework: &FrameworkKey, id: &MesosId, ending: StatusChange, now: Instant) {
        let Some(executor) = self.get(framework, id) else { return };
        let may_have_spoken = executor.started.is_some() && !executor.tasks.is_empty();
        executor.ending = Some(ending);
        executor.deadline = Some(if may_have_spoken { now + LAST_UPDATE_WAIT } else { now });
    }

    pub fn on_connected(&mut self, conn: ConnId, peer: ExecutorPeer) {
        self.connections.insert(conn, (peer, None));
    }

    /// Whether a connection is from the account of any executor. One that has yet to start may turn out to be.
    pub fn admits(&self, conn: ConnId) -> bool {
        let may_be = |peer: &ExecutorPeer, it: &CustomExecutor| {
            it.started.as_ref().is_none_or(|it| peer.may_be(it.pid, it.uid))
        };
        self.connections
            .get(&conn)
            .is_some_and(|(peer, own)| own.is_some() || self.all.values().any(|it| may_be(peer, it)))
    }

    /// The processes of the executors that a connection may speak for.
    pub fn processes_of(&self, conn: ConnId) -> impl Iterator<Item = LeaseId> {
        let peer = self.connections.get(&conn).map(|(peer, _)| peer);
        let is_its = move |it: &&CustomExecutor| {
            peer.zip(it.started.as_ref()).is_some_and(|(peer, it)| peer.may_be(it.pid, it.uid))
        };
        self.all.values().filter(is_its).map(|it| it.process)
    }

    pub fn on_request(
        &mut self,
        conn: ConnId,
        request: &Request<Vec<u8>>,
        io: &mut Io,
        turn: &mut ExtensionTurn<'_>,
    ) {
        let handled = match request.uri().path().ends_with("/api/v1/executor") {
            true => transport::check_head(request).and_then(|encodings| {
                self.on_call(conn, MesosExecutorCall::parse(request.body(), encodings)?, io, turn)
            }),
            false => Err(MesosHttpError(
                StatusCode::NOT_FOUND,
                "only /api/v1/executor and /state are served here".into(),
            )),
        };
        handled.unwrap_or_else(|refusal| io.answer(conn, HttpAnswer::Whole(refusal.into_response())));
    }

    /// Returns whether it was a connection to this API.
    pub fn on_closed(&mut self, conn: ConnId, now: Instant) -> bool {
        let Some((_, name)) = self.connections.remove(&conn) else { return false };
        if let Some(executor) = name.and_then(|(id, framework)| self.get(&framework, &id))
            && executor.stream.take_if(|(stream, _)| *stream == conn).is_some()
        {
            executor.deadline.get_or_insert(now + SUBSCRIBE_TIME);
        }
        true
    }

    /// Sends events and acts on deadlines. Returns the next deadline.
    pub fn step(&mut self, io: &mut Io, turn: &mut ExtensionTurn<'_>) -> Option<Instant> {
        for name in std::mem::take(&mut self.changed) {
            let Some(executor) = self.all.get_mut(&name) else { continue };
            executor.flush(io);
            if let Some(due) = executor.deadline {
                self.deadlines.insert((due, name));
            }
        }
        while let Some((due, name)) = self.deadlines.first().cloned() {
            let executor = self.all.get_mut(&name).filter(|it| it.deadline == Some(due));
            match executor {
                Some(_) if io.now() < due => break,
                Some(CustomExecutor { ending: Some(_), .. }) => self.conclude(&name, io, turn),
                Some(executor) => {
                    let reason = match executor.has_subscribed {
                        true => StatusReason::ExecutorReregistrationTimeout,
                        false => StatusReason::ExecutorRegistrationTimeout,
                    };
                    let ending = StatusChange::new(
                        MesosTaskState::Failed,
                        reason,
                        "its executor did not subscribe in time",
                    );
                    turn.processes.end(executor.process, Some(ending), false, executor.deadline.take());
                }
                None => {}
            }
            self.deadlines.pop_first();
        }
        if self.all.is_empty() && self.listener.take().is_some() {
            for &conn in self.connections.keys() {
                io.close(conn, kaon_runtime::LinkError::Closed);
            }
        }
        self.deadlines.first().map(|it| it.0)
    }

    fn conclude(&mut self, name @ (id, framework): &ExecutorName, io: &mut Io, turn: &mut ExtensionTurn<'_>) {
        let Some(mut executor) = self.all.remove(name) else { return };
        executor.close_stream(io);
        for (conn, _) in &executor.early {
            io.close(*conn, kaon_runtime::LinkError::Closed);
        }
        if let (Some(listener), Some(started)) = (&self.listener, &executor.started) {
            listener.set_root(started.pid, false);
        }
        let ending = match executor.ending.expect("only one that has ended is concluded") {
            own @ StatusChange { reason: Some(_), .. } => own,
            StatusChange { message, status, .. } => {
                let state =
                    if executor.is_shutting_down { MesosTaskState::Gone } else { MesosTaskState::Failed };
                StatusChange {
                    status,
                    ..StatusChange::new(
                        state,
                        StatusReason::ExecutorTerminated,
                        format!("its executor has ended: {message}"),
                    )
                }
            }
        };
        for task in &executor.tasks {
            turn.report(framework, task, &ending);
        }
        turn.bulk_leases.give_back(executor.share);
        turn.tasks.notes.push_back(MesosAgentEvent::ExecutorEnded {
            framework: framework.clone(),
            executor: id.clone(),
            serial: executor.properties.serial,
            status: ending.status,
        });
    }

    fn on_call(
        &mut self,
        conn: ConnId,
        call: MesosExecutorCall,
        io: &mut Io,
        turn: &mut ExtensionTurn<'_>,
    ) -> Result<(), MesosHttpError> {
        let Some((peer, subscriber)) = self.connections.get_mut(&conn) else { return Ok(()) };
        if matches!(call.body, ExecutorCallBody::Heartbeat) {
            io.answer(conn, HttpAnswer::Whole(transport::accepted()));
            return Ok(());
        }
        let same_id = self
            .all
            .range_mut((call.executor_id.clone(), FrameworkKey(Default::default(), MesosId::default()))..);
        let mut named = same_id
            .take_while(|(name, _)| name.0 == call.executor_id)
            .filter(|(name, _)| name.1.1 == call.framework_id)
            .peekable();
        named.peek().ok_or_else(|| MesosHttpError::bad("no such executor of that framework runs here"))?;
        let found = named.find(|(_, it)| {
            it.started.as_ref().map_or(it.early.len() < MAX_EARLY_CALLS, |it| peer.may_be(it.pid, it.uid))
        });
        let (name, executor) = found.ok_or_else(|| {
            MesosHttpError::forbidden("this connection is another account's than the executor's")
        })?;
        if executor.started.is_none() {
            executor.early.push((conn, call));
            return Ok(());
        }
        self.changed.insert(name.clone());
        match call.body {
            ExecutorCallBody::Subscribe(updates, held) => {
                let mut sent = executor.tasks.clone();
                for id in executor.queued.iter().map(|(id, _)| id).chain(&held) {
                    sent.remove(id);
                }
                let port = self.listener.as_ref().map(|listener| listener.address.port());
                *subscriber = Some(name.clone());
                executor.subscribe(
                    conn,
                    call.events,
                    json!({"hostname": self.hostname, "id": turn.tasks.agent, "port": port}),
                    io,
                );
                // An update that finds no room comes again at the next subscription.
                for update in updates {
                    let _ = on_update(executor, update, turn);
                }
                for task in &sent {
                    drop_if_unheard_of(executor, task, turn);
                }
                return Ok(());
            }
            _ if !executor.has_subscribed => {
                return Err(MesosHttpError::forbidden("the executor is not subscribed"));
            }
            ExecutorCallBody::Update(update) => on_update(executor, update, turn)?,
            ExecutorCallBody::Message(data) if turn.tasks.notes.len() < MAX_NOTES => {
                turn.tasks.notes.push_back(MesosAgentEvent::Message {
                    framework: name.1.clone(),
                    executor: name.0.clone(),
                    data,
                });
            }
            ExecutorCallBody::Message(_) | ExecutorCallBody::Heartbeat => {}
        }
        io.answer(conn, HttpAnswer::Whole(transport::accepted()));
        Ok(())
    }
}

/// For a task that was sent on a stream that broke, and that its executor doesn't say it has.
fn drop_if_unheard_of(executor: &mut CustomExecutor, id: &MesosId, turn: &mut ExtensionTurn<'_>) {
    let key = &executor.framework.key;
    let Some(task) = turn.tasks.get(key, id).filter(|task| task.state == MesosTaskState::Staging) else {
        return;
    };
    executor.tasks.remove(id);
    turn.processes.on_task_removed(executor.process, &task.properties.needs);
    let ending = StatusChange::new(
        MesosTaskState::Dropped,
        StatusReason::AgentRestarted,
        "its executor's stream broke before the task reached it",
    );
    turn.report(key, id, &ending);
}

/// An update for a task that has ended, or isn't its own, is only acknowledged.
fn on_update(
    executor: &mut CustomExecutor,
    update: ExecutorUpdate,
    turn: &mut ExtensionTurn<'_>,
) -> Result<(), MesosHttpError> {
    let (key, task, state, uuid) =
        (&executor.framework.key, update.task_id.clone(), update.state, update.uuid.clone());
    if let Some(known) = turn.tasks.get(key, &task).filter(|_| executor.tasks.contains(&task)) {
        if !turn.tasks.has_room_for(known) {
            return Err(MesosHttpError(
                StatusCode::SERVICE_UNAVAILABLE,
                "too many updates wait for their framework to acknowledge them".into(),
            ));
        }
        if state.is_final() && executor.tasks.remove(&task) {
            turn.processes.on_task_removed(executor.process, &known.properties.needs);
        }
        if let Some(is_healthy) = update.healthy() {
            turn.tasks.set_health(key, &task, is_healthy);
        }
        let status = update.into_status(
            &turn.tasks.agent,
            &executor.properties.id,
            executor.container.as_ref(),
            turn.time,
        );
        turn.tasks.record(
            key,
            kaon_mesos::tunnel::UnackedUpdate { task: task.clone(), state, uuid: uuid.clone(), status },
            turn.time,
            turn.bulk_leases,
        );
    }
    executor.send(&MesosExecutorEvent::Acknowledged {
        acknowledged: Acknowledged { task_id: &task, uuid: &uuid },
    });
    Ok(())
}
