//! Tells a framework where its tasks stand, a slice in each turn.

use std::collections::VecDeque;
use std::ops::Bound;
use std::time::{Duration, Instant};

use kaon_mesos::scheduler::TaskRef;
use kaon_mesos::{Id, Reason, State};

use super::Scene;
use super::stream::{Stream, Verdict};
use super::tasks::{Task, Tasks};

const PER_TURN: usize = 512;
const MOST_ASKED: usize = 2_000_000;
/// How soon it looks again at a scheduler that is behind, or for tasks whose agents may yet come back.
const PAUSE: Duration = Duration::from_millis(20);

struct Question {
    task: TaskRef,
    is_kill: bool,
}

#[derive(Default)]
pub(super) struct Reconciliation {
    asked: VecDeque<Question>,
    /// Those about tasks that are not known yet.
    deferred: VecDeque<Question>,
    /// Where an implicit one has got to.
    implicit: Option<Bound<Id>>,
    pub due: Option<Instant>,
}

impl Reconciliation {
    /// With no tasks, it is about all. Returns whether there was room.
    pub fn ask(&mut self, tasks: Vec<TaskRef>, is_kill: bool, now: Instant) -> bool {
        let has_room = self.asked.len() + self.deferred.len() + tasks.len() <= MOST_ASKED;
        if tasks.is_empty() {
            self.implicit = Some(Bound::Unbounded);
        }
        self.asked.extend(tasks.into_iter().filter(|_| has_room).map(|task| Question { task, is_kill }));
        self.due = Some(now);
        has_room
    }

    /// Returns the tasks that were to be killed before they were known.
    pub fn step(&mut self, tasks: &Tasks, stream: &mut Stream, scene: &Scene<'_>) -> Vec<TaskRef> {
        let mut to_kill = Vec::new();
        if self.due.take_if(|due| *due <= scene.now).is_none() {
            return to_kill;
        }
        if self.asked.is_empty() {
            std::mem::swap(&mut self.asked, &mut self.deferred);
        }
        let slice = if stream.is_behind() { 0 } else { PER_TURN };
        for question in self.asked.drain(..slice.min(self.asked.len())) {
            let TaskRef { task_id, agent_id, .. } = &question.task;
            match tasks.all.get(task_id) {
                Some(task) if question.is_kill && task.shown.state < State::Unreachable => {
                    to_kill.push(question.task)
                }
                Some(task) => tell_of(task, stream, scene),
                None => match state_of_unknown(agent_id.as_ref(), scene) {
                    Some(state) => stream
                        .tell(verdict(task_id, agent_id.as_ref(), state, "the task is unknown"), scene.time),
                    None => self.deferred.push_back(question),
                },
            }
        }
        if let Some(from) = self.implicit.take_if(|_| !stream.is_behind()) {
            let slice = tasks.all.range((from, Bound::Unbounded)).take(PER_TURN);
            self.implicit = slice
                .inspect(|(_, task)| tell_of(task, stream, scene))
                .last()
                .map(|(id, _)| Bound::Excluded(id.clone()));
        }
        self.due = match !self.asked.is_empty() || self.implicit.is_some() {
            true => Some(scene.now),
            false if self.deferred.is_empty() => None,
            false => Some(scene.now + PAUSE),
        };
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
