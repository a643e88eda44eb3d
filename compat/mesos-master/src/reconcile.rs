//! Tells a framework the states of its tasks, a few hundred in each turn.

use std::collections::VecDeque;
use std::ops::Bound;
use std::time::{Duration, Instant};

use kaon_mesos::scheduler::TaskRef;
use kaon_mesos::{MesosId, MesosTaskState, StatusReason};

use crate::context::FrameworkContext;
use crate::stream::{EventStream, StatusFromMaster};
use crate::tasks::{FrameworkTask, FrameworkTasks, TASKS_PER_TURN, visit_slice};

const MAX_ASKED: usize = 2_000_000;
/// How soon it looks again for tasks whose agents may yet come back.
const PAUSE: Duration = Duration::from_millis(20);
/// The pause grows by this for each such task, which leaves most of the shard's time to the returning agents.
const PAUSE_PER_TASK: Duration = Duration::from_micros(2);

/// The tasks of one call, as it was read. Copying a large one would hold up the shard.
struct PendingReconcile {
    tasks: std::vec::IntoIter<TaskRef>,
    is_kill: bool,
}

#[derive(Default)]
pub(crate) struct Reconciliation {
    asked: VecDeque<PendingReconcile>,
    /// Those about tasks that are not known yet.
    deferred: VecDeque<PendingReconcile>,
    /// When those are asked again. New questions don't put it off.
    again: Option<Instant>,
    /// How many tasks the two have.
    open: usize,
    /// How far a reconciliation of all tasks has got.
    implicit: Option<Bound<MesosId>>,
    pub due: Option<Instant>,
}

impl Reconciliation {
    /// With no tasks, it is about all. Returns whether there was room.
    pub fn ask(&mut self, tasks: Vec<TaskRef>, is_kill: bool, now: Instant) -> bool {
        let has_room = self.open + tasks.len() <= MAX_ASKED;
        if tasks.is_empty() {
            self.implicit = Some(Bound::Unbounded);
        } else if has_room {
            self.open += tasks.len();
            self.asked.push_back(PendingReconcile { tasks: tasks.into_iter(), is_kill });
        }
        self.due = Some(now);
        has_room
    }

    /// Returns the tasks that were to be killed before they were known.
    pub fn step(
        &mut self,
        tasks: &FrameworkTasks,
        stream: &mut EventStream,
        cx: &FrameworkContext<'_>,
    ) -> Vec<TaskRef> {
        let mut to_kill = Vec::new();
        if self.due.take_if(|due| *due <= cx.now).is_none() {
            return to_kill;
        }
        if self.again.take_if(|again| *again <= cx.now).is_some() {
            self.asked.append(&mut self.deferred);
        }
        let mut budget = if stream.is_behind() { 0 } else { TASKS_PER_TURN };
        while let Some(PendingReconcile { tasks: asked, is_kill }) =
            self.asked.front_mut().filter(|_| budget > 0)
        {
            let (slice, mut unknown) = (budget.min(asked.len()), Vec::new());
            for question in asked.take(slice) {
                let TaskRef { task_id, agent_id, .. } = &question;
                match tasks.all.get(task_id) {
                    Some(task) if *is_kill && task.shown.state < MesosTaskState::Unreachable => {
                        to_kill.push(question)
                    }
                    Some(task) => tell_of(task, stream, cx),
                    None => match state_of_unknown(agent_id.as_ref(), cx) {
                        Some(state) => stream.tell(
                            master_status(task_id, agent_id.as_ref(), state, "the task is unknown"),
                            cx.time,
                        ),
                        None => unknown.push(question),
                    },
                }
            }
            budget -= slice;
            self.open = self.open - slice + unknown.len();
            if !unknown.is_empty() {
                self.deferred.push_back(PendingReconcile { tasks: unknown.into_iter(), is_kill: *is_kill });
            }
            if asked.len() == 0 {
                self.asked.pop_front();
            }
        }
        if let Some(from) = self.implicit.take_if(|_| !stream.is_behind()) {
            self.implicit = visit_slice(&tasks.all, from, |_, task| tell_of(task, stream, cx));
        }
        if !self.deferred.is_empty() {
            self.again.get_or_insert(cx.now + PAUSE + PAUSE_PER_TASK * self.open as u32);
        }
        self.due = if self.asked.is_empty() && self.implicit.is_none() { self.again } else { Some(cx.now) };
        to_kill
    }
}

/// The state of a task that the master doesn't know, or `None` while its agent may still reconnect.
fn state_of_unknown(agent: Option<&MesosId>, cx: &FrameworkContext<'_>) -> Option<MesosTaskState> {
    match agent {
        Some(agent) if cx.agents.find(agent).is_some() && !cx.shard.awaits_agents => {
            Some(MesosTaskState::Gone)
        }
        _ => (!cx.shard.awaits_agents).then_some(MesosTaskState::Unknown),
    }
}

fn tell_of(
    FrameworkTask { shown, healthy, .. }: &FrameworkTask,
    stream: &mut EventStream,
    cx: &FrameworkContext<'_>,
) {
    let status = master_status(&shown.properties.id, Some(&shown.agent), shown.state, "");
    stream.tell(StatusFromMaster { healthy: *healthy, ..status }, cx.time);
}

fn master_status<'a>(
    task: &'a MesosId,
    agent: Option<&'a MesosId>,
    state: MesosTaskState,
    message: &'a str,
) -> StatusFromMaster<'a> {
    StatusFromMaster { task, agent, state, reason: StatusReason::Reconciliation, message, healthy: None }
}
