//! Tells a framework where its tasks stand, a slice in each turn.

use std::collections::VecDeque;
use std::ops::Bound;
use std::time::{Duration, Instant};

use kaon_mesos::scheduler::TaskRef;
use kaon_mesos::{Id, Reason, State};

use super::stream::{Stream, Verdict};
use super::tasks::{Task, Tasks};
use super::{Scene, TASKS_PER_TURN, visit_slice};

const MOST_ASKED: usize = 2_000_000;
/// How soon it looks again for tasks whose agents may yet come back.
const PAUSE: Duration = Duration::from_millis(20);
/// And so much later for each of those tasks, which leaves most of the shard to those agents.
const PAUSE_PER_TASK: Duration = Duration::from_micros(2);

/// The tasks of one call, as it was read. Copying a large one would hold up the shard.
struct Questions {
    tasks: std::vec::IntoIter<TaskRef>,
    is_kill: bool,
}

#[derive(Default)]
pub(super) struct Reconciliation {
    asked: VecDeque<Questions>,
    /// Those about tasks that are not known yet.
    deferred: VecDeque<Questions>,
    /// When those are asked again. New questions don't put it off.
    again: Option<Instant>,
    /// How many tasks the two have.
    open: usize,
    /// Where an implicit one has got to.
    implicit: Option<Bound<Id>>,
    pub due: Option<Instant>,
}

impl Reconciliation {
    /// With no tasks, it is about all. Returns whether there was room.
    pub fn ask(&mut self, tasks: Vec<TaskRef>, is_kill: bool, now: Instant) -> bool {
        let has_room = self.open + tasks.len() <= MOST_ASKED;
        if tasks.is_empty() {
            self.implicit = Some(Bound::Unbounded);
        } else if has_room {
            self.open += tasks.len();
            self.asked.push_back(Questions { tasks: tasks.into_iter(), is_kill });
        }
        self.due = Some(now);
        has_room
    }

    /// Returns the tasks that were to be killed before they were known.
    pub fn step(&mut self, tasks: &Tasks, stream: &mut Stream, scene: &Scene<'_>) -> Vec<TaskRef> {
        let mut to_kill = Vec::new();
        if self.due.take_if(|due| *due <= scene.now).is_none() {
            return to_kill;
        }
        if self.again.take_if(|again| *again <= scene.now).is_some() {
            self.asked.append(&mut self.deferred);
        }
        let mut budget = if stream.is_behind() { 0 } else { TASKS_PER_TURN };
        while let Some(Questions { tasks: asked, is_kill }) = self.asked.front_mut().filter(|_| budget > 0) {
            let (slice, mut unknown) = (budget.min(asked.len()), Vec::new());
            for question in asked.take(slice) {
                let TaskRef { task_id, agent_id, .. } = &question;
                match tasks.all.get(task_id) {
                    Some(task) if *is_kill && task.shown.state < State::Unreachable => to_kill.push(question),
                    Some(task) => tell_of(task, stream, scene),
                    None => match state_of_unknown(agent_id.as_ref(), scene) {
                        Some(state) => stream.tell(
                            verdict(task_id, agent_id.as_ref(), state, "the task is unknown"),
                            scene.time,
                        ),
                        None => unknown.push(question),
                    },
                }
            }
            (budget, self.open) = (budget - slice, self.open - slice + unknown.len());
            if !unknown.is_empty() {
                self.deferred.push_back(Questions { tasks: unknown.into_iter(), is_kill: *is_kill });
            }
            if asked.len() == 0 {
                self.asked.pop_front();
            }
        }
        if let Some(from) = self.implicit.take_if(|_| !stream.is_behind()) {
            self.implicit = visit_slice(&tasks.all, from, |_, task| tell_of(task, stream, scene));
        }
        if !self.deferred.is_empty() {
            self.again.get_or_insert(scene.now + PAUSE + PAUSE_PER_TASK * self.open as u32);
        }
        self.due =
            if self.asked.is_empty() && self.implicit.is_none() { self.again } else { Some(scene.now) };
        to_kill
    }
}

/// There is none while its agent may yet come back.
fn state_of_unknown(agent: Option<&Id>, scene: &Scene<'_>) -> Option<State> {
    match agent {
        Some(agent) if scene.agents.find(agent).is_some() && !scene.is_recovering => Some(State::Gone),
        _ => (!scene.is_recovering).then_some(State::Unknown),
    }
}

fn tell_of(Task { shown, .. }: &Task, stream: &mut Stream, scene: &Scene<'_>) {
    stream.tell(verdict(&shown.facts.id, Some(&shown.agent), shown.state, ""), scene.time);
}

fn verdict<'a>(task: &'a Id, agent: Option<&'a Id>, state: State, message: &'a str) -> Verdict<'a> {
    Verdict { task, agent, state, reason: Reason::Reconciliation, message }
}
