//! Pauses an agent on which a job has only failed, where no retry shows whether the tasks or the agent are at fault.
//!
//! A broken agent fails much faster than a sound one works, so it is paused before the others have any result. No pause
//! is final, because the agent may only have got a run of bad inputs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kaon_schema::AgentId;
use rustc_hash::FxHashSet;

/// The fewest failures that pause an agent.
const SHORTEST_STREAK: u32 = 8;
/// Nothing is queued at an agent with fewer, since that would fail too before a pause could begin.
const SHORTEST_QUEUED_STREAK: u32 = 64;
/// A streak pauses its agent if it is less likely than this, at the rate at which tasks fail on the others.
const SIGNIFICANCE: f64 = 0.001;
/// While the others give no evidence, paused agents get more tasks this often, and twice as many each time.
const PROBE_INTERVAL: Duration = Duration::from_secs(4);
/// Paused agents get one task after this many successes, and again whenever those have grown fourfold.
const FIRST_PROBE: u64 = 1024;

#[derive(Default)]
struct Streak {
    failures: u32,
    /// How many more tasks the agent gets before it may be paused.
    allowance: u32,
}

/// What a review has to know of the job.
#[derive(Clone, Copy)]
pub(crate) struct StreakContext {
    /// Whether it has a lease on an agent that is no [suspect](Streaks::is_suspect).
    pub has_other_lease: bool,
    pub has_tasks_out: bool,
    pub has_tasks_waiting: bool,
    /// How many agents could run its tasks.
    pub usable_agents: usize,
}

#[derive(Default)]
pub(crate) struct Streaks {
    /// Of agents on which nothing has succeeded.
    streaks: BTreeMap<AgentId, Streak>,
    suspects: BTreeSet<AgentId>,
    pub paused: BTreeSet<AgentId>,
    /// The agents on which something has succeeded, and the attempts there.
    working: FxHashSet<AgentId>,
    successes: u64,
    failures: u64,
    waiting_since: Option<Instant>,
    waits: u32,
    last_probe: u64,
}

impl Streaks {
    pub fn on_successes(&mut self, agent: AgentId, count: u64) {
        self.successes += count;
        if self.working.insert(agent) {
            self.failures += u64::from(self.forget(agent));
        }
    }

    pub fn on_failure(&mut self, agent: AgentId) {
        if self.working.contains(&agent) {
            self.failures += 1;
            return;
        }
        let streak = self.streaks.entry(agent).or_default();
        streak.failures = streak.failures.saturating_add(1);
        if streak.failures == SHORTEST_STREAK {
            self.suspects.insert(agent);
        }
    }

    pub fn on_sent(&mut self, agent: AgentId) {
        if let Some(streak) = self.streaks.get_mut(&agent).filter(|streak| streak.allowance > 0) {
            streak.allowance -= 1;
            if streak.allowance == 0 {
                self.paused.insert(agent);
            }
        }
    }

    pub fn on_agent_lost(&mut self, agent: AgentId) {
        self.working.remove(&agent);
        self.forget(agent);
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// Whether its streak is long enough for a pause.
    pub fn is_suspect(&self, agent: AgentId) -> bool {
        self.suspects.contains(&agent)
    }

    /// Whether pauses rest on successes elsewhere, and don't just wait for the first.
    pub fn has_evidence(&self) -> bool {
        self.successes > 0
    }

    pub fn may_queue(&self, agent: AgentId) -> bool {
        self.streaks.get(&agent).is_none_or(|streak| {
            streak.failures >= SHORTEST_QUEUED_STREAK
                && streak.allowance == 0
                && !self.paused.contains(&agent)
        })
    }

    /// Decides which agents are paused, and returns when the next review is due.
    pub fn review(&mut self, context: StreakContext, now: Instant) -> Option<Instant> {
        self.paused.clear();
        if self.has_evidence() || context.has_other_lease {
            let failure_rate = (self.failures + 1) as f64 / (self.failures + self.successes + 2) as f64;
            let shortest = if self.has_evidence() { SIGNIFICANCE.ln() / failure_rate.ln() } else { 0.0 };
            let is_due = |streak: &Streak| f64::from(streak.failures) >= shortest && streak.allowance == 0;
            self.paused.extend(self.suspects.iter().filter(|agent| is_due(&self.streaks[agent])));
        }
        if self.paused.len() >= context.usable_agents {
            self.paused.clear();
        }
        if !self.paused.is_empty() && self.successes >= FIRST_PROBE.max(self.last_probe.saturating_mul(4)) {
            self.last_probe = self.successes;
            self.allow(1);
        }
        let others_work = self.has_evidence() && context.has_tasks_out;
        let is_waiting = !self.paused.is_empty() && context.has_tasks_waiting && !others_work;
        self.waiting_since = is_waiting.then(|| self.waiting_since.unwrap_or(now));
        if self.waiting_since.take_if(|since| now >= *since + PROBE_INTERVAL).is_some() {
            self.allow(SHORTEST_STREAK << self.waits.min(24));
            self.waits += 1;
        }
        self.waiting_since.map(|since| since + PROBE_INTERVAL)
    }

    fn allow(&mut self, tasks: u32) {
        for agent in std::mem::take(&mut self.paused) {
            self.streaks.entry(agent).or_default().allowance = tasks;
        }
    }

    /// Returns the length of its streak.
    fn forget(&mut self, agent: AgentId) -> u32 {
        self.suspects.remove(&agent);
        self.paused.remove(&agent);
        self.streaks.remove(&agent).map_or(0, |streak| streak.failures)
    }
}
