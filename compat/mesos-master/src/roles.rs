//! Which of a framework's roles an offer is for.
//!
//! kaon shares the cluster among users, so a role is only a name on an offer. But a framework may use an offer only for
//! that role's work. So the roles take turns on each agent, and what one of them refuses is offered to the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use kaon_schema::{AgentId, Resources};
use rustc_hash::FxHashMap;

struct Role {
    name: Arc<str>,
    is_suppressed: bool,
}

/// Roles are known here by their index.
#[derive(Default)]
struct AgentTurns {
    next: usize,
    /// The firm and revocable resources that a role has refused, and until when.
    refusals: BTreeMap<usize, ([Resources; 2], Instant)>,
}

impl AgentTurns {
    /// Until when the role refuses that much, if it does now.
    fn refusal_end(&self, role: usize, amounts: [Resources; 2], now: Instant) -> Option<Instant> {
        let &(refused, end) = self.refusals.get(&role)?;
        (now < end && refused[0].covers(amounts[0]) && refused[1].covers(amounts[1])).then_some(end)
    }
}

#[derive(Default)]
pub(crate) struct FrameworkRoles {
    all: Vec<Role>,
    /// It stays empty for a framework with one role.
    turns: FxHashMap<AgentId, AgentTurns>,
}

impl FrameworkRoles {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>, suppressed: &[String]) -> Self {
        let mut all = Vec::<Role>::new();
        for name in names {
            if all.iter().all(|role| *role.name != *name) {
                all.push(Role { name: name.into(), is_suppressed: suppressed.iter().any(|it| it == name) });
            }
        }
        Self { all, turns: FxHashMap::default() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.all.iter().any(|role| *role.name == *name)
    }

    pub fn wants_offers(&self) -> bool {
        self.all.iter().any(|role| !role.is_suppressed)
    }

    /// No names stand for all.
    pub fn suppress(&mut self, names: &[String]) {
        for role in self.all.iter_mut().filter(|role| is_among(role, names)) {
            role.is_suppressed = true;
        }
    }

    /// As [`Self::suppress`]. It also drops those roles' refusals.
    pub fn revive(&mut self, names: &[String]) {
        let is_revived = Vec::from_iter(self.all.iter().map(|role| is_among(role, names)));
        for (role, &is_revived) in self.all.iter_mut().zip(&is_revived) {
            role.is_suppressed &= !is_revived;
        }
        for turns in self.turns.values_mut() {
            turns.refusals.retain(|&role, _| !is_revived[role]);
        }
    }

    /// The role of the next offer on an agent. Some role must want offers.
    pub fn pick(&mut self, agent: AgentId, amounts: [Resources; 2], now: Instant) -> Arc<str> {
        if let [only] = &self.all[..] {
            return only.name.clone();
        }
        let turns = self.turns.entry(agent).or_default();
        let in_turn = (turns.next..self.all.len()).chain(0..turns.next);
        let mut active = in_turn.filter(|&role| !self.all[role].is_suppressed);
        let willing = active.clone().find(|&role| turns.refusal_end(role, amounts, now).is_none());
        let role = willing.or_else(|| active.next()).expect("an offer is made only while a role wants one");
        turns.next = role + 1;
        self.all[role].name.clone()
    }

    /// A role refuses that much of an agent until `end`. Returns until when no role wants it.
    pub fn refuse(
        &mut self,
        agent: AgentId,
        name: &str,
        amounts: [Resources; 2],
        end: Instant,
        now: Instant,
    ) -> Instant {
        if self.all.len() == 1 {
            return end;
        }
        let turns = self.turns.entry(agent).or_default();
        if let Some(role) = self.all.iter().position(|role| *role.name == *name) {
            turns.refusals.insert(role, (amounts, end));
        }
        let active = (0..self.all.len()).filter(|&role| !self.all[role].is_suppressed);
        active.map(|role| turns.refusal_end(role, amounts, now).unwrap_or(now)).min().unwrap_or(end)
    }

    /// More has come free on the agent.
    pub fn drop_refusals(&mut self, agent: AgentId) {
        self.turns.entry(agent).and_modify(|turns| turns.refusals.clear());
    }

    pub fn on_agent_lost(&mut self, agent: AgentId) {
        self.turns.remove(&agent);
    }
}

fn is_among(role: &Role, names: &[String]) -> bool {
    names.is_empty() || names.iter().any(|name| **name == *role.name)
}
