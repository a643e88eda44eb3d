//! A job's tasks that are in no lease: those never issued, and those to be sent again.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use kaon_schema::{AgentId, Range};
use rustc_hash::FxHashSet;

use crate::health::Strike;
use crate::history::{CRASH_BUDGET, History};

/// How long a retry waits for another agent before it takes any.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);

/// A master has one for each task that runs, so its size counts.
pub(crate) struct Task {
    pub index: u64,
    pub input: Box<[u8]>,
    /// The attempt that is out now, or that comes next.
    pub attempt: u32,
    pub ready_at: Instant,
    pub sent_at: Instant,
    /// Absent until something goes wrong, which keeps the common task small.
    pub past: Option<Box<Past>>,
}

#[derive(Default)]
pub(crate) struct Past {
    pub retries_used: u32,
    pub crashes: u32,
    pub strikes: Vec<Strike>,
    pub care: Care,
}

/// Where a task that is sent again may go.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Care {
    /// Sorted.
    pub avoid: Vec<AgentId>,
    /// Whether it can't start on those agents at all, or would only rather not.
    pub firmly: bool,
    pub suspicion: Suspicion,
}

/// Whether a task was out on agents that were lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Suspicion {
    #[default]
    None,
    Some,
    /// One more loss would end it. Such tasks run apart, so that the one that kills agents takes no other along.
    LastLife,
}

impl Task {
    pub fn new(index: u64, input: Vec<u8>, history: History, now: Instant) -> Self {
        let mut task =
            Self { index, input: input.into(), attempt: 1, ready_at: now, sent_at: now, past: None };
        task.set_history(history);
        task
    }

    pub fn history(&self) -> History {
        let (retries_used, crashes) =
            self.past.as_ref().map_or((0, 0), |past| (past.retries_used, past.crashes));
        History { attempt: self.attempt, retries_used, crashes }
    }

    pub fn set_history(&mut self, History { attempt, retries_used, crashes }: History) {
        self.attempt = attempt;
        if (retries_used, crashes) != (0, 0) {
            let past = self.past.get_or_insert_default();
            (past.retries_used, past.crashes) = (retries_used, crashes);
            past.care.suspicion = match crashes {
                0 => Suspicion::None,
                1..CRASH_BUDGET => Suspicion::Some,
                _ => Suspicion::LastLife,
            };
        }
    }

    pub fn is_on_last_life(&self) -> bool {
        self.past.as_ref().is_some_and(|past| past.care.suspicion == Suspicion::LastLife)
    }
}

struct Group {
    tasks: VecDeque<Task>,
    /// When it was formed, or last gave a task.
    moved_at: Instant,
}

/// Which tasks a slot may take.
#[derive(Clone, Copy)]
pub(crate) struct Opening {
    pub agent: AgentId,
    pub takes_fresh: bool,
    pub takes_last_life: bool,
    /// Whether the task would wait at the agent for a slot.
    pub queued: bool,
}

pub(crate) struct Backlog {
    /// The indexes to come. A streamed job needs none: its inputs then count from 0.
    ranges: VecDeque<Range>,
    /// How many more inputs a streamed job has indexes for.
    room: Option<u64>,
    /// From the index `next_input` on. One that was withdrawn leaves a gap.
    inputs: VecDeque<Option<(Vec<u8>, Instant)>>,
    next_input: u64,
    /// Those that the driver has picked itself.
    picked: VecDeque<Task>,
    pub submitted_at: Instant,
    fresh: u64,
    pub issued: u64,
    pub horizon: u64,
    /// Whether more inputs may come.
    pub open: bool,
    again: BTreeMap<Care, Group>,
    again_count: u64,
}

impl Backlog {
    pub fn new(ranges: Vec<Range>, open: bool, horizon: Option<u64>, now: Instant) -> Self {
        let count = ranges.iter().map(|range| range.count).sum();
        Self {
            fresh: if open { 0 } else { count },
            room: open.then_some(if count > 0 { count } else { u64::MAX }),
            ranges: ranges.into_iter().filter(|range| range.count > 0).collect(),
            inputs: VecDeque::new(),
            next_input: 0,
            picked: VecDeque::new(),
            submitted_at: now,
            issued: 0,
            horizon: horizon.unwrap_or(u64::MAX),
            open,
            again: BTreeMap::new(),
            again_count: 0,
        }
    }

    pub fn takes_inputs(&self, count: usize) -> bool {
        self.open && self.room.is_some_and(|room| room >= count as u64)
    }

    pub fn push_input(&mut self, input: Vec<u8>, now: Instant) {
        self.room = self.room.map(|room| room.saturating_sub(1));
        self.inputs.push_back(Some((input, now)));
        self.fresh += 1;
    }

    pub fn push_picked(&mut self, task: Task, now: Instant) {
        if task.past.is_some() {
            return self.push_again(task, now);
        }
        self.picked.push_back(task);
        self.fresh += 1;
    }

    /// Drops those of `calls` that are here and have never started, and moves them to `withdrawn`.
    pub fn withdraw(&mut self, calls: &mut FxHashSet<u64>, withdrawn: &mut FxHashSet<u64>) {
        let mut take_fresh = |index: &u64| {
            let place = index.checked_sub(self.next_input).and_then(|at| self.inputs.get_mut(at as usize));
            place.and_then(Option::take).inspect(|_| self.fresh -= 1).is_some()
        };
        withdrawn.extend(calls.extract_if(&mut take_fresh));
        self.again.retain(|_, group| {
            let before = group.tasks.len();
            group.tasks.retain(|task| {
                !(task.past.is_none() && calls.remove(&task.index) && withdrawn.insert(task.index))
            });
            self.again_count -= (before - group.tasks.len()) as u64;
            !group.tasks.is_empty()
        });
    }

    pub fn push_again(&mut self, task: Task, now: Instant) {
        let care = task.past.as_ref().map(|past| past.care.clone()).unwrap_or_default();
        let group = self.again.entry(care).or_insert_with(|| Group { tasks: VecDeque::new(), moved_at: now });
        group.tasks.push_back(task);
        self.again_count += 1;
    }

    pub fn is_exhausted(&self) -> bool {
        !self.open && self.fresh == 0 && self.again_count == 0
    }

    fn fresh_in_horizon(&self) -> u64 {
        self.fresh.min(self.horizon.saturating_sub(self.issued))
    }

    pub fn issued_and_fresh(&self) -> u64 {
        self.issued + self.fresh
    }

    pub fn waiting(&self) -> u64 {
        self.again_count + self.fresh
    }

    /// How many tasks could be sent now, given the right agents.
    pub fn runnable(&self) -> u64 {
        self.again_count + self.fresh_in_horizon()
    }

    pub fn has_last_life(&self) -> bool {
        self.again.keys().any(|care| care.suspicion == Suspicion::LastLife)
    }

    pub fn take(&mut self, opening: Opening, now: Instant) -> Option<Task> {
        let suits = |care: &Care| {
            !care.avoid.contains(&opening.agent)
                && (opening.takes_last_life || care.suspicion != Suspicion::LastLife)
        };
        let Some((care, group)) = self.again.iter_mut().find(|(care, _)| suits(care)) else {
            return if opening.takes_fresh { self.take_fresh(now) } else { None };
        };
        // A task with a past goes only to a free slot. Queuing nothing before it lets one come free.
        if opening.queued && *care != Care::default() {
            return None;
        }
        let task = group.tasks.pop_front();
        group.moved_at = now;
        self.again_count -= 1;
        if group.tasks.is_empty() {
            self.again.retain(|_, group| !group.tasks.is_empty());
        }
        task
    }

    fn take_fresh(&mut self, now: Instant) -> Option<Task> {
        if self.fresh_in_horizon() == 0 {
            return None;
        }
        if let Some(task) = self.picked.pop_front() {
            (self.fresh, self.issued) = (self.fresh - 1, self.issued + 1);
            return Some(task);
        }
        let (input, ready_at) = match self.room {
            None if !self.ranges.is_empty() => (Vec::new(), self.submitted_at),
            _ => loop {
                let next = self.inputs.pop_front()?;
                self.next_input += 1;
                if let Some(input) = next {
                    break input;
                }
            },
        };
        let index = match self.ranges.front_mut() {
            Some(range) => {
                let index = range.next()?;
                if range.count == 0 {
                    self.ranges.pop_front();
                }
                index
            }
            None => self.next_input - 1,
        };
        self.fresh -= 1;
        self.issued += 1;
        Some(Task { index, input: input.into(), attempt: 1, ready_at, sent_at: now, past: None })
    }

    /// The agents that no runnable task would go to, given those that take no fresh ones.
    pub fn unwelcome(&self, no_fresh: impl Iterator<Item = AgentId>) -> Vec<AgentId> {
        let mut agents: Vec<AgentId> = match self.again.keys().next() {
            Some(care) if self.fresh_in_horizon() == 0 => care.avoid.clone(),
            _ => no_fresh.collect(),
        };
        agents.retain(|agent| self.again.keys().all(|care| care.avoid.contains(agent)));
        agents
    }

    /// Lets tasks go to any agent, where `relax` says so of their group and the time at which it last moved.
    pub fn relax(&mut self, now: Instant, relax: impl Fn(&Care, Instant) -> bool) {
        let relaxes = |care: &Care, group: &Group| !care.avoid.is_empty() && relax(care, group.moved_at);
        let relaxed: Vec<Care> = self
            .again
            .iter()
            .filter(|(care, group)| relaxes(care, group))
            .map(|(care, _)| care.clone())
            .collect();
        for care in relaxed {
            for mut task in self.again.remove(&care).into_iter().flat_map(|group| group.tasks) {
                task.past.get_or_insert_default().care =
                    Care { suspicion: care.suspicion, ..Care::default() };
                self.again_count -= 1;
                self.push_again(task, now);
            }
        }
    }

    /// When each group that avoids an agent runs out of patience.
    pub fn impatient(&self) -> impl Iterator<Item = (&Care, Instant)> {
        let avoiding = self.again.iter().filter(|(care, _)| !care.avoid.is_empty());
        avoiding.map(|(care, group)| (care, group.moved_at + PATIENCE))
    }

    /// Forgets the tasks that were never issued, and gives up those that were.
    pub fn clear(&mut self) -> Vec<Task> {
        (self.ranges, self.inputs, self.picked) = Default::default();
        (self.fresh, self.again_count, self.open) = (0, 0, false);
        std::mem::take(&mut self.again).into_values().flat_map(|group| group.tasks).collect()
    }
}
