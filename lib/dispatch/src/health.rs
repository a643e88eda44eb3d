//! Tells a broken agent from a broken task, for one job.
//!
//! If tasks fail on one agent and then do better on others, the job excludes that agent for good. Without retries there is
//! no such proof, and a [streak](crate::streaks) of failures pauses the agent instead. Failures never count against an agent
//! on which the job has succeeded.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kaon_schema::{AgentId, Report};

use crate::streaks::{StreakContext, Streaks};
use crate::{DispatchAction, JobEvent};

/// An agent gets no new tasks once its open failures weigh this much, and is excluded once its proven ones do.
const FAILURE_THRESHOLD: u32 = 8;

/// One task's failure on one agent.
#[derive(Clone, Copy)]
pub(crate) struct AgentFailure {
    pub agent: AgentId,
    pub at_launch: bool,
    /// Whether every task of the job would fail there in the same way.
    pub affects_all_tasks: bool,
}

impl AgentFailure {
    fn weight(self) -> u32 {
        if self.affects_all_tasks { FAILURE_THRESHOLD } else { 1 }
    }
}

#[derive(Default)]
struct AgentRecord {
    succeeded: bool,
    /// Whether an executor there lacked something that a call needs. No success makes up for that.
    has_refused: bool,
    /// The weight of strikes by tasks that have no result yet.
    open: u32,
    /// The weight of failures of tasks that then did better on another agent.
    proven: u32,
    last_failure: String,
}

impl AgentRecord {
    fn is_excluded(&self) -> bool {
        !self.succeeded && self.proven >= FAILURE_THRESHOLD
    }

    fn takes_fresh(&self) -> bool {
        self.succeeded || (self.open < FAILURE_THRESHOLD && self.proven < FAILURE_THRESHOLD)
    }
}

#[derive(Default)]
pub(crate) struct AgentHealth {
    records: BTreeMap<AgentId, AgentRecord>,
    /// The agents of `records` that take no fresh tasks: few, where `records` may be many.
    restricted: Vec<AgentId>,
    /// How many agents could fit a task of the job.
    pub fitting: usize,
    pub awaits_agents: bool,
    pub streaks: Streaks,
    /// The agents whose exclusion has been reported to the client.
    reported: BTreeSet<AgentId>,
}

impl AgentHealth {
    pub fn on_successes(&mut self, agent: AgentId, count: u64) {
        self.change(agent, |record| record.succeeded = !record.has_refused);
        self.streaks.on_successes(agent, count);
    }

    pub fn on_refusal(&mut self, agent: AgentId) {
        self.change(agent, |record| {
            record.succeeded = false;
            record.has_refused = true;
        });
    }

    pub fn on_failure(&mut self, failure: AgentFailure, report: &Report) {
        self.change(failure.agent, |record| {
            record.open += failure.weight();
            record.last_failure =
                if failure.at_launch { report.message.clone() } else { "its tasks keep failing".into() };
        });
    }

    /// Closes a strike. Returns the reason, if that excludes its agent.
    pub fn resolve(&mut self, failure: AgentFailure, proven: bool) -> Option<String> {
        self.records.get(&failure.agent)?;
        self.change(failure.agent, |record| {
            record.open -= failure.weight();
            record.proven = record.proven.saturating_add(if proven { failure.weight() } else { 0 });
        });
        let is_new = self.records[&failure.agent].is_excluded() && self.reported.insert(failure.agent);
        is_new.then(|| self.last_failure(failure.agent))
    }

    /// Pauses and resumes agents by their streaks. Returns when the next review is due.
    pub fn review_streaks(
        &mut self,
        context: StreakContext,
        now: Instant,
        out: &mut Vec<DispatchAction>,
    ) -> Option<Instant> {
        let is_out =
            |agent: &&AgentId| self.records[agent].is_excluded() && !self.streaks.is_suspect(**agent);
        let usable_agents =
            context.usable_agents.saturating_sub(self.restricted.iter().filter(is_out).count());
        let due = self.streaks.review(StreakContext { usable_agents, ..context }, now);
        if self.streaks.has_evidence() {
            let newly_paused = self.streaks.paused.iter().filter(|&&agent| self.reported.insert(agent));
            let why = "its tasks keep failing, and others succeed elsewhere";
            out.extend(
                newly_paused.map(|&agent| DispatchAction::Tell(JobEvent::AgentExcluded(agent, why.into()))),
            );
        }
        due
    }

    pub fn on_agent_lost(&mut self, agent: AgentId) {
        self.records.remove(&agent);
        self.reported.remove(&agent);
        self.streaks.on_agent_lost(agent);
        self.restricted.retain(|&other| other != agent);
    }

    /// Gives excluded agents another chance when no other is left.
    pub fn readmit_if_no_other_agent(&mut self) {
        if !self.has_other_than(&[]) {
            for agent in self.restricted.clone() {
                self.change(agent, |record| record.proven = 0);
            }
        }
    }

    pub fn last_failure(&self, agent: AgentId) -> String {
        self.records.get(&agent).map(|record| record.last_failure.clone()).unwrap_or_default()
    }

    pub fn restricted(&self) -> impl Iterator<Item = AgentId> {
        let others = self.restricted.iter().filter(|agent| !self.streaks.paused.contains(agent));
        others.chain(&self.streaks.paused).copied()
    }

    pub fn takes_fresh(&self, agent: AgentId) -> bool {
        !self.restricted.contains(&agent) && !self.streaks.paused.contains(&agent)
    }

    /// Whether tasks have failed there, and none has succeeded yet.
    pub fn is_unproven(&self, agent: AgentId) -> bool {
        self.records
            .get(&agent)
            .is_some_and(|record| !record.succeeded && (record.open, record.proven) != (0, 0))
            || !self.streaks.may_queue(agent)
    }

    pub fn is_excluded(&self, agent: AgentId) -> bool {
        self.streaks.paused.contains(&agent) || self.is_proven_broken(agent)
    }

    fn is_proven_broken(&self, agent: AgentId) -> bool {
        self.restricted.contains(&agent) && self.records[&agent].is_excluded()
    }

    /// Whether some agent that isn't excluded, and isn't one of these, could fit a task.
    pub fn has_other_than(&self, agents: &[AgentId]) -> bool {
        let present = agents.iter().filter(|agent| self.records.contains_key(agent)).count();
        // An agent that is paused until the first success may well be back soon.
        let is_out = |&agent: &AgentId| {
            self.is_proven_broken(agent) || self.streaks.has_evidence() && self.is_excluded(agent)
        };
        let excluded = self.restricted().filter(|agent| is_out(agent) && !agents.contains(agent)).count();
        self.awaits_agents || present + excluded < self.fitting
    }

    fn change(&mut self, agent: AgentId, change: impl FnOnce(&mut AgentRecord)) {
        let record = self.records.entry(agent).or_default();
        change(record);
        self.restricted.retain(|&other| other != agent);
        if !record.takes_fresh() {
            self.restricted.push(agent);
        }
    }
}
