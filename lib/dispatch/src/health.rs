//! Tells a broken agent from a broken task, for one job. An agent is benched for good once its failed tasks have done
//! better elsewhere, and for a while by a [streak](crate::streaks). Nothing counts where the job has succeeded.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kaon_schema::{AgentId, Report};

use crate::streaks::{Situation, Streaks};
use crate::{Action, News};

/// This much evidence puts an agent on probation while it is unproven, and benches it once proven.
const ENOUGH: u32 = 8;

/// One task's failure on one agent.
#[derive(Clone, Copy)]
pub(crate) struct Strike {
    pub agent: AgentId,
    pub at_launch: bool,
    /// Whether every task of the job would fail there in the same way.
    pub is_telling: bool,
}

impl Strike {
    fn weight(self) -> u32 {
        if self.is_telling { ENOUGH } else { 1 }
    }
}

#[derive(Default)]
struct Record {
    succeeded: bool,
    /// Whether an executor there lacked something that a call needs. No success makes up for that.
    has_refused: bool,
    /// The weight of strikes by tasks that have no result yet.
    open: u32,
    proven: u32,
    last_failure: String,
}

impl Record {
    fn is_benched(&self) -> bool {
        !self.succeeded && self.proven >= ENOUGH
    }

    fn takes_fresh(&self) -> bool {
        self.succeeded || (self.open < ENOUGH && self.proven < ENOUGH)
    }
}

#[derive(Default)]
pub(crate) struct Health {
    records: BTreeMap<AgentId, Record>,
    /// The agents of `records` that take no fresh tasks: few, where `records` may be many.
    doubted: Vec<AgentId>,
    /// How many agents could fit a task of the job.
    pub fitting: usize,
    pub awaits_agents: bool,
    pub streaks: Streaks,
    /// The agents whose benching the client has heard of.
    told: BTreeSet<AgentId>,
}

impl Health {
    pub fn on_success(&mut self, agent: AgentId) {
        self.change(agent, |record| record.succeeded = !record.has_refused);
        self.streaks.on_success(agent);
    }

    pub fn on_refusal(&mut self, agent: AgentId) {
        self.change(agent, |record| (record.succeeded, record.has_refused) = (false, true));
    }

    pub fn on_strike(&mut self, strike: Strike, report: &Report) {
        self.change(strike.agent, |record| {
            record.open += strike.weight();
            record.last_failure =
                if strike.at_launch { report.message.clone() } else { "its tasks keep failing".into() };
        });
    }

    /// Closes a strike. Returns the reason, if that benches its agent.
    pub fn resolve(&mut self, strike: Strike, proven: bool) -> Option<String> {
        self.records.get(&strike.agent)?;
        self.change(strike.agent, |record| {
            record.open -= strike.weight();
            record.proven = record.proven.saturating_add(if proven { strike.weight() } else { 0 });
        });
        let is_news = self.records[&strike.agent].is_benched() && self.told.insert(strike.agent);
        is_news.then(|| self.last_failure(strike.agent))
    }

    /// Says when it next has to.
    pub fn review_streaks(
        &mut self,
        situation: Situation,
        now: Instant,
        out: &mut Vec<Action>,
    ) -> Option<Instant> {
        let is_out = |agent: &&AgentId| self.records[agent].is_benched() && !self.streaks.is_suspect(**agent);
        let usable_agents =
            situation.usable_agents.saturating_sub(self.doubted.iter().filter(is_out).count());
        let due = self.streaks.review(Situation { usable_agents, ..situation }, now);
        if self.streaks.has_evidence() {
            let news = self.streaks.paused.iter().filter(|&&agent| self.told.insert(agent));
            let why = "its tasks keep failing, and others succeed elsewhere";
            out.extend(news.map(|&agent| Action::Tell(News::Benched(agent, why.into()))));
        }
        due
    }

    pub fn on_agent_lost(&mut self, agent: AgentId) {
        self.records.remove(&agent);
        self.told.remove(&agent);
        self.streaks.on_agent_lost(agent);
        self.doubted.retain(|&other| other != agent);
    }

    /// Gives benched agents another chance when no other is left.
    pub fn pardon_if_alone(&mut self) {
        if !self.has_other_than(&[]) {
            self.doubted.clone().into_iter().for_each(|agent| self.change(agent, |record| record.proven = 0));
        }
    }

    pub fn last_failure(&self, agent: AgentId) -> String {
        self.records.get(&agent).map(|record| record.last_failure.clone()).unwrap_or_default()
    }

    pub fn doubted(&self) -> impl Iterator<Item = AgentId> {
        let others = self.doubted.iter().filter(|agent| !self.streaks.paused.contains(agent));
        others.chain(&self.streaks.paused).copied()
    }

    pub fn takes_fresh(&self, agent: AgentId) -> bool {
        !self.doubted.contains(&agent) && !self.streaks.paused.contains(&agent)
    }

    /// Whether tasks have failed there, and none has succeeded yet.
    pub fn is_unproven(&self, agent: AgentId) -> bool {
        self.records
            .get(&agent)
            .is_some_and(|record| !record.succeeded && (record.open, record.proven) != (0, 0))
            || !self.streaks.may_queue(agent)
    }

    pub fn is_benched(&self, agent: AgentId) -> bool {
        self.streaks.paused.contains(&agent) || self.is_proven_broken(agent)
    }

    fn is_proven_broken(&self, agent: AgentId) -> bool {
        self.doubted.contains(&agent) && self.records[&agent].is_benched()
    }

    /// Whether some agent that isn't benched, and isn't one of these, could fit a task.
    pub fn has_other_than(&self, agents: &[AgentId]) -> bool {
        let present = agents.iter().filter(|agent| self.records.contains_key(agent)).count();
        // An agent that is paused until the first success may well be back soon.
        let is_out = |&agent: &AgentId| {
            self.is_proven_broken(agent) || self.streaks.has_evidence() && self.is_benched(agent)
        };
        let benched = self.doubted().filter(|agent| is_out(agent) && !agents.contains(agent)).count();
        self.awaits_agents || present + benched < self.fitting
    }

    fn change(&mut self, agent: AgentId, change: impl FnOnce(&mut Record)) {
        let record = self.records.entry(agent).or_default();
        change(record);
        self.doubted.retain(|&other| other != agent);
        self.doubted.extend((!record.takes_fresh()).then_some(agent));
    }
}
