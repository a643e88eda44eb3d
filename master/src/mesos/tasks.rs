//! One framework's tasks, and their updates: each is sent until it is acknowledged, and the next waits behind it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_mesos::notes::{Facts, Update};
use kaon_mesos::scheduler::{self, Event};
use kaon_mesos::{Id, State, snapshot};
use kaon_schema::AgentId;

use super::TASKS_PER_TURN;
use super::stream::Stream;

/// The pause before an update is sent again. It doubles up to the second.
const RESEND: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(600)];
const MOST_COMPLETED: usize = 1000;

/// Where a task or an executor is.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub agent: AgentId,
    /// One that began in an earlier stay of its agent is in no lease, and the agent frees its resources itself.
    pub is_leased: bool,
}

pub(super) struct Task {
    pub shown: snapshot::Task,
    pub place: Place,
    updates: VecDeque<Arc<Update>>,
    /// When the first of those is sent again, and the pause until then.
    resend: Option<(Instant, Duration)>,
}

#[derive(Default)]
pub(super) struct Tasks {
    pub all: BTreeMap<Id, Task>,
    /// Each task behind its agent, so that an agent which comes or goes costs no visit to all.
    by_agent: BTreeSet<(Id, Id)>,
    resends: BTreeSet<(Instant, Id)>,
    pub completed: VecDeque<snapshot::Task>,
}

impl Tasks {
    pub fn add(&mut self, facts: Arc<Facts>, (agent, place): (Id, Place), state: State, since: f64) {
        self.take(&facts.id);
        self.by_agent.insert((agent.clone(), facts.id.clone()));
        let (id, shown) = (facts.id.clone(), snapshot::Task { facts, agent, state, since });
        self.all.insert(id, Task { shown, place, updates: VecDeque::new(), resend: None });
    }

    /// Those whose agents' ids start so.
    pub fn on_agents<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Task> {
        let from = self.by_agent.range((Id::new(prefix), Id::default())..);
        from.take_while(move |(agent, _)| agent.value.starts_with(prefix)).map(|(_, id)| &self.all[id])
    }

    /// The task must be here.
    pub fn on_update(&mut self, update: Arc<Update>, stream: &mut Stream, (now, time): (Instant, f64)) {
        let Some(task) = self.all.get_mut(&update.task) else { return };
        if !task.shown.state.is_final() {
            (task.shown.state, task.shown.since) = (update.state, time);
        }
        task.updates.push_back(update.clone());
        if task.updates.len() == 1 {
            self.send_first(&update.task, RESEND[0], stream, now);
        }
    }

    /// Returns the agent that holds the update, if it is the one that was sent.
    pub fn acknowledge(&mut self, id: &Id, uuid: &str, stream: &mut Stream, now: Instant) -> Option<AgentId> {
        let task =
            self.all.get_mut(id).filter(|task| task.updates.front().is_some_and(|it| it.uuid == uuid))?;
        let (agent, update) = (task.place.agent, task.updates.pop_front()?);
        if update.state.is_final() {
            self.complete(id, update.state);
        } else {
            self.send_first(id, RESEND[0], stream, now);
        }
        Some(agent)
    }

    /// Gives what has not been acknowledged of a task, which nobody will any more.
    pub fn drop_updates(&mut self, id: &Id) -> VecDeque<Arc<Update>> {
        let Some(task) = self.all.get_mut(id) else { return VecDeque::new() };
        task.resend.take().inspect(|(due, _)| _ = self.resends.remove(&(*due, id.clone())));
        std::mem::take(&mut task.updates)
    }

    pub fn complete(&mut self, id: &Id, state: State) {
        self.completed.truncate(MOST_COMPLETED - 1);
        if let Some(task) = self.take(id) {
            self.completed.push_front(snapshot::Task { state, ..task.shown });
        }
    }

    /// For a scheduler that has come back.
    pub fn resend_all(&mut self, now: Instant) {
        let due = std::mem::take(&mut self.resends).into_iter().map(|(_, id)| {
            self.all.entry(id.clone()).and_modify(|task| task.resend = Some((now, RESEND[0] / 2)));
            (now, id)
        });
        self.resends = due.collect();
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.resends.first().map(|it| it.0)
    }

    pub fn step(&mut self, stream: &mut Stream, now: Instant) {
        for _ in 0..TASKS_PER_TURN {
            let due = self.resends.first().filter(|it| it.0 <= now && !stream.is_behind());
            let Some((_, id)) = due.cloned() else { return };
            let pause = self.all[&id].resend.map_or(RESEND[0], |(_, last)| RESEND[1].min(last * 2));
            self.send_first(&id, pause, stream, now);
        }
    }

    fn send_first(&mut self, id: &Id, pause: Duration, stream: &mut Stream, now: Instant) {
        let Some(task) = self.all.get_mut(id) else { return };
        task.resend.take().inspect(|(due, _)| _ = self.resends.remove(&(*due, id.clone())));
        let Some(update) = task.updates.front() else { return };
        let (due, pause) = if stream.is_behind() {
            (now, pause / 2)
        } else {
            stream.send(&Event::Update { update: scheduler::Update::Passed { status: &update.status } });
            (now + pause, pause)
        };
        task.resend = Some((due, pause));
        self.resends.insert((due, id.clone()));
    }

    fn take(&mut self, id: &Id) -> Option<Task> {
        self.drop_updates(id);
        self.all.remove(id).inspect(|task| _ = self.by_agent.remove(&(task.shown.agent.clone(), id.clone())))
    }
}
