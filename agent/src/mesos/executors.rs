//! The executors of frameworks, and the API that they call.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use http::{Request, StatusCode};
use kaon_mesos::executor::{Acknowledged, Body, Call, Event, Update};
use kaon_mesos::notes::{Key, Note};
use kaon_mesos::transport::{self, Refusal};
use kaon_mesos::{Id, Reason, State};
use kaon_runtime::{Answer, ConnId, Io, Sender};
use kaon_schema::message::Started;
use rustc_hash::FxHashMap;
use serde_json::json;

use super::Scene;
use super::door::{Door, Peer};
use super::executor::{Executor, SUBSCRIBE_TIME};
use super::processes::Ending;
use crate::shard::Mail;

/// An executor's last update may be read after the news of its end.
const LAST_WORDS: Duration = Duration::from_millis(100);
const MOST_EARLY_CALLS: usize = 8;
/// Beyond this many notes on their way to the master, a message is dropped, as Mesos allows.
const MOST_NOTES: usize = 1024;

/// The executor's id comes first, since a call doesn't say whose its framework is.
type Name = (Id, Key);

pub(super) struct Executors {
    pub all: BTreeMap<Name, Executor>,
    /// Those that may have events to send, or a new deadline.
    changed: BTreeSet<Name>,
    deadlines: BTreeSet<(Instant, Name)>,
    door: Option<Door>,
    /// With the executor that has subscribed on it.
    connections: FxHashMap<ConnId, (Peer, Option<Name>)>,
    hostname: String,
    shard: Sender<Mail>,
}

impl Executors {
    pub fn new(hostname: String, shard: Sender<Mail>) -> Self {
        let (all, changed, deadlines, door, connections) = Default::default();
        Self { all, changed, deadlines, door, connections, hostname, shard }
    }

    /// Opens the port, if it isn't.
    pub fn address(&mut self) -> std::io::Result<std::net::SocketAddr> {
        let door = self.door.take().map_or_else(|| Door::open(self.shard.clone()), Ok)?;
        Ok(self.door.insert(door).address)
    }

    pub fn add(&mut self, executor: Executor) {
        self.all.insert((executor.facts.id.clone(), executor.framework.key.clone()), executor);
    }

    pub fn get(&mut self, framework: &Key, id: &Id) -> Option<&mut Executor> {
        let name = (id.clone(), framework.clone());
        self.all.get_mut(&name).inspect(|_| _ = self.changed.insert(name))
    }

    pub fn on_started(
        &mut self,
        framework: &Key,
        id: &Id,
        started: Started,
        io: &mut Io,
        scene: &mut Scene<'_>,
    ) {
        self.door.iter().filter(|_| started.uid == 0).for_each(|door| door.set_root(started.pid, true));
        let Some(executor) = self.get(framework, id) else { return };
        (executor.started, executor.deadline) = (Some(started), Some(io.now() + SUBSCRIBE_TIME));
        for (conn, call) in std::mem::take(&mut executor.early) {
            self.on_call(conn, call, io, scene)
                .unwrap_or_else(|it| io.answer(conn, Answer::Whole(it.into_response())));
        }
    }

    pub fn on_ended(&mut self, framework: &Key, id: &Id, ending: Ending, now: Instant) {
        let Some(executor) = self.get(framework, id) else { return };
        let may_have_spoken = executor.started.is_some() && !executor.tasks.is_empty();
        (executor.ending, executor.deadline) =
            (Some(ending), Some(if may_have_spoken { now + LAST_WORDS } else { now }));
    }

    pub fn on_connected(&mut self, conn: ConnId, peer: Peer) {
        self.connections.insert(conn, (peer, None));
    }

    /// Whether a connection is from the account of any executor. One that has yet to start may turn out to be.
    pub fn admits(&self, conn: ConnId) -> bool {
        let may_be =
            |peer: &Peer, it: &Executor| it.started.as_ref().is_none_or(|it| peer.may_be(it.pid, it.uid));
        self.connections
            .get(&conn)
            .is_some_and(|(peer, own)| own.is_some() || self.all.values().any(|it| may_be(peer, it)))
    }

    pub fn on_request(
        &mut self,
        conn: ConnId,
        request: &Request<Vec<u8>>,
        io: &mut Io,
        scene: &mut Scene<'_>,
    ) {
        let handled = match request.uri().path().ends_with("/api/v1/executor") {
            true => transport::check_head(request)
                .and_then(|()| self.on_call(conn, Call::parse(request.body())?, io, scene)),
            false => Err(Refusal(StatusCode::NOT_FOUND, "only /api/v1/executor is served here".into())),
        };
        handled.unwrap_or_else(|refusal| io.answer(conn, Answer::Whole(refusal.into_response())));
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

    /// Says when it next has to.
    pub fn step(&mut self, io: &mut Io, scene: &mut Scene<'_>) -> Option<Instant> {
        for name in std::mem::take(&mut self.changed) {
            let Some(executor) = self.all.get_mut(&name) else { continue };
            executor.flush(io);
            self.deadlines.extend(executor.deadline.map(|due| (due, name)));
        }
        while let Some((due, name)) = self.deadlines.first().cloned() {
            let executor = self.all.get_mut(&name).filter(|it| it.deadline == Some(due));
            match executor {
                Some(_) if io.now() < due => break,
                Some(Executor { ending: Some(_), .. }) => self.conclude(&name, io, scene),
                Some(executor) => {
                    let ending = Ending::new(
                        State::Failed,
                        Reason::ExecutorRegistrationTimeout,
                        "its executor did not subscribe in time",
                    );
                    scene.processes.end(executor.process, Some(ending), false, executor.deadline.take());
                }
                None => {}
            }
            self.deadlines.pop_first();
        }
        if self.all.is_empty() && self.door.take().is_some() {
            self.connections.keys().for_each(|&conn| io.close(conn, kaon_runtime::LinkError::Closed));
        }
        self.deadlines.first().map(|it| it.0)
    }

    fn conclude(&mut self, name @ (id, framework): &Name, io: &mut Io, scene: &mut Scene<'_>) {
        let Some(mut executor) = self.all.remove(name) else { return };
        executor.close_stream(io);
        executor.early.iter().for_each(|(conn, _)| io.close(*conn, kaon_runtime::LinkError::Closed));
        self.door.as_ref().zip(executor.started).inspect(|(door, started)| door.set_root(started.pid, false));
        let ending = match executor.ending.expect("only one that has ended is concluded") {
            own @ Ending { reason: Some(_), .. } => own,
            Ending { message, status, .. } => {
                let state = if executor.is_shutting_down { State::Gone } else { State::Failed };
                Ending {
                    status,
                    ..Ending::new(
                        state,
                        Reason::ExecutorTerminated,
                        format!("its executor has ended: {message}"),
                    )
                }
            }
        };
        executor
            .tasks
            .iter()
            .for_each(|task| scene.tasks.report(framework, task, &ending, scene.time, scene.allotments));
        scene.allotments.give_back(executor.ticket);
        scene.tasks.notes.push_back(Note::ExecutorEnded {
            framework: framework.clone(),
            executor: id.clone(),
            serial: executor.facts.serial,
            status: ending.status,
        });
    }

    fn on_call(
        &mut self,
        conn: ConnId,
        call: Call,
        io: &mut Io,
        scene: &mut Scene<'_>,
    ) -> Result<(), Refusal> {
        let Some((peer, subscriber)) = self.connections.get_mut(&conn) else { return Ok(()) };
        if matches!(call.body, Body::Heartbeat) {
            io.answer(conn, Answer::Whole(transport::accepted()));
            return Ok(());
        }
        let same_id =
            self.all.range_mut((call.executor_id.clone(), Key(Default::default(), Id::default()))..);
        let mut named = same_id
            .take_while(|(name, _)| name.0 == call.executor_id)
            .filter(|(name, _)| name.1.1 == call.framework_id)
            .peekable();
        named.peek().ok_or_else(|| Refusal::bad("no such executor of that framework runs here"))?;
        let found = named.find(|(_, it)| {
            it.started.as_ref().map_or(it.early.len() < MOST_EARLY_CALLS, |it| peer.may_be(it.pid, it.uid))
        });
        let (name, executor) = found
            .ok_or_else(|| Refusal::forbidden("this connection is another account's than the executor's"))?;
        if executor.started.is_none() {
            executor.early.push((conn, call));
            return Ok(());
        }
        self.changed.insert(name.clone());
        match call.body {
            Body::Subscribe(updates, held) => {
                let mut sent = executor.tasks.clone();
                executor.queued.iter().map(|(id, _)| id).chain(&held).for_each(|id| _ = sent.remove(id));
                let port = self.door.as_ref().map(|door| door.address.port());
                *subscriber = Some(name.clone());
                executor.subscribe(
                    conn,
                    json!({"hostname": self.hostname, "id": scene.tasks.agent, "port": port}),
                    io,
                );
                // One that finds no room comes again at the next subscription, or never mattered.
                updates.into_iter().for_each(|update| _ = on_update(executor, update, scene));
                sent.iter().for_each(|task| drop_if_unheard_of(executor, task, scene));
                return Ok(());
            }
            _ if !executor.has_subscribed => {
                return Err(Refusal::forbidden("the executor is not subscribed"));
            }
            Body::Update(update) => on_update(executor, update, scene)?,
            Body::Message(data) if scene.tasks.notes.len() < MOST_NOTES => {
                scene.tasks.notes.push_back(Note::Message {
                    framework: name.1.clone(),
                    executor: name.0.clone(),
                    data,
                });
            }
            Body::Message(_) | Body::Heartbeat => {}
        }
        io.answer(conn, Answer::Whole(transport::accepted()));
        Ok(())
    }
}

/// For a task that was sent on a stream that broke, and that its executor doesn't say it has.
fn drop_if_unheard_of(executor: &mut Executor, id: &Id, scene: &mut Scene<'_>) {
    let key = &executor.framework.key;
    let Some(task) = scene.tasks.get(key, id).filter(|task| task.state == State::Staging) else { return };
    executor.tasks.remove(id);
    scene.processes.change_revocable(executor.process, |held| held - task.facts.needs.revocable);
    let ending = Ending::new(
        State::Dropped,
        Reason::AgentRestarted,
        "its executor's stream broke before the task reached it",
    );
    scene.tasks.report(key, id, &ending, scene.time, scene.allotments);
}

/// One for a task that has ended, or isn't its own, is only acknowledged.
fn on_update(executor: &mut Executor, update: Update, scene: &mut Scene<'_>) -> Result<(), Refusal> {
    let (key, task, state, uuid) =
        (&executor.framework.key, update.task_id.clone(), update.state, update.uuid.clone());
    if let Some(known) = scene.tasks.get(key, &task).filter(|_| executor.tasks.contains(&task)) {
        if !scene.tasks.has_room_for(known) {
            return Err(Refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                "too many updates wait for their framework to acknowledge them".into(),
            ));
        }
        if state.is_final() && executor.tasks.remove(&task) {
            let revocable = known.facts.needs.revocable;
            scene.processes.change_revocable(executor.process, |held| held - revocable);
        }
        let status = update.into_status(&scene.tasks.agent, &executor.facts.id, scene.time);
        scene.tasks.record(
            key,
            kaon_mesos::notes::Update { task: task.clone(), state, uuid: uuid.clone(), status },
            scene.time,
            scene.allotments,
        );
    }
    executor.send(&Event::Acknowledged { acknowledged: Acknowledged { task_id: &task, uuid: &uuid } });
    Ok(())
}
