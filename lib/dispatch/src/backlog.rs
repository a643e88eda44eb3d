//! A job's tasks that are in no lease: those never issued, and those to be sent again.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use kaon_schema::{AgentId, Range};
use rustc_hash::FxHashSet;

use crate::health::AgentFailure;
use crate::history::{CRASH_BUDGET, History};
use crate::preferred::PreferredCalls;

/// How long a retry waits for another agent before it takes any.
pub(crate) const AVOIDANCE_TIMEOUT: Duration = Duration::from_secs(1);

/// A master has one for each task that runs, so its size counts.
pub(crate) struct TrackedTask {
    pub index: u64,
    pub input: Box<[u8]>,
    /// The attempt that is out now, or that comes next.
    pub attempt: u32,
    pub ready_at: Instant,
    pub sent_at: Instant,
    /// Absent until an attempt fails, which keeps the common task small.
    pub failures: Option<Box<Failures>>,
}

#[derive(Default)]
pub(crate) struct Failures {
    pub retries_used: u32,
    pub crashes: u32,
    pub by_agent: Vec<AgentFailure>,
    pub placement: Placement,
}

/// Where a task that is sent again may go.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Placement {
    /// The agents to avoid, sorted.
    pub avoid: Vec<AgentId>,
    /// True if the task can't start on those agents at all. Otherwise avoiding them is a preference that times out.
    pub is_required: bool,
    pub crash_risk: CrashRisk,
}

/// How likely a task is to be what crashes agents, judged by how many were lost while they had it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CrashRisk {
    #[default]
    None,
    Some,
    /// One more loss would end it. Such tasks run apart, so that the one that kills agents takes no other along.
    LastAttempt,
}

impl TrackedTask {
    #[inline]
    pub fn new(index: u64, input: Vec<u8>, history: History, now: Instant) -> Self {
        let mut task =
            Self { index, input: input.into(), attempt: 1, ready_at: now, sent_at: now, failures: None };
        task.set_history(history);
        task
    }

    pub fn history(&self) -> History {
        let (retries_used, crashes) =
            self.failures.as_ref().map_or((0, 0), |failures| (failures.retries_used, failures.crashes));
        History { attempt: self.attempt, retries_used, crashes }
    }

    pub fn set_history(&mut self, History { attempt, retries_used, crashes }: History) {
        self.attempt = attempt;
        if (retries_used, crashes) != (0, 0) {
            let failures = self.failures.get_or_insert_default();
            failures.retries_used = retries_used;
            failures.crashes = crashes;
            failures.placement.crash_risk = match crashes {
                0 => CrashRisk::None,
                1..CRASH_BUDGET => CrashRisk::Some,
                _ => CrashRisk::LastAttempt,
            };
        }
    }

    pub fn is_on_last_attempt(&self) -> bool {
        self.failures.as_ref().is_some_and(|failures| failures.placement.crash_risk == CrashRisk::LastAttempt)
    }
}

struct RetryGroup {
    tasks: VecDeque<TrackedTask>,
    /// When it was formed, or last gave a task.
    moved_at: Instant,
}

/// Which tasks a slot may take.
#[derive(Clone, Copy)]
pub(crate) struct FreeSlot {
    pub agent: AgentId,
    pub takes_fresh: bool,
    pub takes_last_attempt: bool,
    /// Whether the task would wait at the agent for a slot.
    pub queued: bool,
}

pub(crate) struct Backlog {
    /// The indexes to come. A streamed job needs none: its inputs then count from 0.
    ranges: VecDeque<Range>,
    /// How many more inputs a streamed job has indexes for.
    room: Option<u64>,
    /// From the index `next_input` on.
    inputs: VecDeque<(Vec<u8>, Instant)>,
    next_input: u64,
    /// Tasks that the driver has added one by one: a detached job's from the store, or a pool's calls.
    picked: VecDeque<TrackedTask>,
    pub preferred: PreferredCalls,
    pub submitted_at: Instant,
    /// How many tasks are here that have never been sent.
    fresh: u64,
    /// How many tasks have been sent at least once.
    pub issued: u64,
    /// The most tasks that the client allows to be issued for now.
    pub horizon: u64,
    /// Whether more inputs may come.
    pub open: bool,
    /// The tasks to send again, grouped by where they may go.
    retry_groups: BTreeMap<Placement, RetryGroup>,
    retry_count: u64,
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
            preferred: PreferredCalls::default(),
            submitted_at: now,
            issued: 0,
            horizon: horizon.unwrap_or(u64::MAX),
            open,
            retry_groups: BTreeMap::new(),
            retry_count: 0,
        }
    }

    pub fn takes_inputs(&self, count: usize) -> bool {
        self.open && self.room.is_some_and(|room| room >= count as u64)
    }

    pub fn push_input(&mut self, input: Vec<u8>, now: Instant) {
        self.room = self.room.map(|room| room.saturating_sub(1));
        self.inputs.push_back((input, now));
        self.fresh += 1;
    }

    #[inline]
    pub fn push_picked(&mut self, task: TrackedTask, now: Instant) {
        if task.failures.is_some() {
            return self.push_retry(task, now);
        }
        self.picked.push_back(task);
        self.fresh += 1;
    }

    /// Drops those of `calls` that are here and have never started, and moves them to `withdrawn`.
    pub fn withdraw(&mut self, calls: &mut FxHashSet<u64>, withdrawn: &mut FxHashSet<u64>) {
        self.preferred.retain(|task| !(calls.remove(&task.index) && withdrawn.insert(task.index)));
        let before = self.picked.len();
        self.picked.retain(|task| !(calls.remove(&task.index) && withdrawn.insert(task.index)));
        self.fresh -= (before - self.picked.len()) as u64;
        self.retry_groups.retain(|_, group| {
            let before = group.tasks.len();
            group.tasks.retain(|task| {
                !(task.failures.is_none() && calls.remove(&task.index) && withdrawn.insert(task.index))
            });
            self.retry_count -= (before - group.tasks.len()) as u64;
            !group.tasks.is_empty()
        });
    }

    /// Takes out those of a detached job's tasks that have these indexes.
    pub fn remove(&mut self, indexes: &FxHashSet<u64>) -> Vec<TrackedTask> {
        let mut removed = Vec::new();
        let mut remove_from = |tasks: &mut VecDeque<TrackedTask>| {
            let (found, kept): (VecDeque<_>, _) =
                tasks.drain(..).partition(|task| indexes.contains(&task.index));
            *tasks = kept;
            let count = found.len() as u64;
            removed.extend(found);
            count
        };
        self.fresh -= remove_from(&mut self.picked);
        self.retry_groups.retain(|_, group| {
            self.retry_count -= remove_from(&mut group.tasks);
            !group.tasks.is_empty()
        });
        removed
    }

    pub fn push_retry(&mut self, task: TrackedTask, now: Instant) {
        let placement = task.failures.as_ref().map(|failures| failures.placement.clone()).unwrap_or_default();
        let group = self
            .retry_groups
            .entry(placement)
            .or_insert_with(|| RetryGroup { tasks: VecDeque::new(), moved_at: now });
        group.tasks.push_back(task);
        self.retry_count += 1;
    }

    pub fn is_exhausted(&self) -> bool {
        !self.open && self.fresh == 0 && self.retry_count == 0
    }

    fn fresh_in_horizon(&self) -> u64 {
        self.fresh.min(self.horizon.saturating_sub(self.issued))
    }

    pub fn issued_and_fresh(&self) -> u64 {
        self.issued + self.fresh
    }

    pub fn waiting(&self) -> u64 {
        self.retry_count + self.fresh + self.preferred.count()
    }

    /// How many tasks could be sent now, given the right agents.
    pub fn runnable(&self) -> u64 {
        self.retry_count + self.fresh_in_horizon() + self.preferred.count()
    }

    pub fn has_last_attempt(&self) -> bool {
        self.retry_groups.keys().any(|placement| placement.crash_risk == CrashRisk::LastAttempt)
    }

    pub fn take(&mut self, opening: FreeSlot, now: Instant) -> Option<TrackedTask> {
        if opening.takes_fresh && self.preferred.count() > 0 {
            // In a queue, it would be taken back for the first idle slot elsewhere.
            if opening.queued && self.preferred.has_for(opening.agent) {
                return None;
            }
            if let Some(task) = self.preferred.take(opening.agent) {
                return Some(task);
            }
        }
        let suits = |placement: &Placement| {
            !placement.avoid.contains(&opening.agent)
                && (opening.takes_last_attempt || placement.crash_risk != CrashRisk::LastAttempt)
        };
        let Some((placement, group)) = self.retry_groups.iter_mut().find(|(placement, _)| suits(placement))
        else {
            return if opening.takes_fresh { self.take_fresh(now) } else { None };
        };
        // A task with a past goes only to a free slot. Queuing nothing before it lets one come free.
        if opening.queued && *placement != Placement::default() {
            return None;
        }
        let task = group.tasks.pop_front();
        group.moved_at = now;
        self.retry_count -= 1;
        if group.tasks.is_empty() {
            self.retry_groups.retain(|_, group| !group.tasks.is_empty());
        }
        task
    }

    fn take_fresh(&mut self, now: Instant) -> Option<TrackedTask> {
        if self.fresh_in_horizon() == 0 { None } else { self.issue(now) }
    }

    /// Whether the task is yet to be issued.
    pub fn has_index(&self, index: u64) -> bool {
        self.ranges.iter().any(|range| range.contains(index))
    }

    /// The next task that was never sent, whatever the horizon.
    pub fn issue(&mut self, now: Instant) -> Option<TrackedTask> {
        if let Some(task) = self.picked.pop_front() {
            self.fresh -= 1;
            self.issued += 1;
            return Some(task);
        }
        let (input, ready_at) = match self.room {
            None if !self.ranges.is_empty() => (Vec::new(), self.submitted_at),
            _ => {
                let next = self.inputs.pop_front()?;
                self.next_input += 1;
                next
            }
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
        Some(TrackedTask { index, input: input.into(), attempt: 1, ready_at, sent_at: now, failures: None })
    }

    /// The agents that no runnable task would go to, given those that take no fresh ones.
    pub fn unusable_agents(&self, no_fresh: impl Iterator<Item = AgentId>) -> Vec<AgentId> {
        let mut agents: Vec<AgentId> = match self.retry_groups.keys().next() {
            Some(placement) if self.fresh_in_horizon() + self.preferred.count() == 0 => {
                placement.avoid.clone()
            }
            _ => no_fresh.collect(),
        };
        agents.retain(|agent| self.retry_groups.keys().all(|placement| placement.avoid.contains(agent)));
        agents
    }

    /// Lets tasks go to any agent, where `relax` says so of their group and the time at which it last moved.
    pub fn relax(&mut self, now: Instant, relax: impl Fn(&Placement, Instant) -> bool) {
        let relaxes = |placement: &Placement, group: &RetryGroup| {
            !placement.avoid.is_empty() && relax(placement, group.moved_at)
        };
        let relaxed: Vec<Placement> = self
            .retry_groups
            .iter()
            .filter(|(placement, group)| relaxes(placement, group))
            .map(|(placement, _)| placement.clone())
            .collect();
        for placement in relaxed {
            for mut task in self.retry_groups.remove(&placement).into_iter().flat_map(|group| group.tasks) {
                task.failures.get_or_insert_default().placement =
                    Placement { crash_risk: placement.crash_risk, ..Placement::default() };
                self.retry_count -= 1;
                self.push_retry(task, now);
            }
        }
    }

    /// When each group that avoids an agent stops waiting for another.
    pub fn avoidance_deadlines(&self) -> impl Iterator<Item = (&Placement, Instant)> {
        let avoiding = self.retry_groups.iter().filter(|(placement, _)| !placement.avoid.is_empty());
        avoiding.map(|(placement, group)| (placement, group.moved_at + AVOIDANCE_TIMEOUT))
    }

    /// Forgets the tasks that were never issued, and gives up those that were.
    pub fn clear(&mut self) -> Vec<TrackedTask> {
        self.ranges = VecDeque::new();
        self.inputs = VecDeque::new();
        self.picked = VecDeque::new();
        self.preferred = PreferredCalls::default();
        self.fresh = 0;
        self.retry_count = 0;
        self.open = false;
        std::mem::take(&mut self.retry_groups).into_values().flat_map(|group| group.tasks).collect()
    }
}
