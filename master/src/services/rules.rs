//! Applies a version's placement rules. The allocator doesn't know of them, so a service's claim avoids the agents that
//! they exclude.

use std::collections::{BTreeMap, BTreeSet};

use kaon_schema::message::{AgentInfo, ApplyService};
use kaon_schema::{AgentId, LabelPattern, PlacementRule, RuleKind};

use crate::cluster::agent_table::AgentTable;

struct RuleState<'a> {
    rule: &'a PlacementRule,
    pattern: LabelPattern,
    /// How many instances have each value.
    counts: BTreeMap<&'a str, u32>,
    /// The least of those.
    least: u32,
    /// For GroupBy: how many values must be in use before one gets a second instance.
    groups: usize,
}

impl RuleState<'_> {
    /// Whether the agent meets it, wherever the other instances are.
    fn suits(&self, agent: &AgentInfo) -> bool {
        match (self.rule.kind, self.rule.value_of(agent)) {
            (kind, None) => matches!(kind, RuleKind::Unlike | RuleKind::LikeOrAbsent),
            (RuleKind::Like | RuleKind::LikeOrAbsent, Some(value)) => self.pattern.matches(value),
            (RuleKind::Unlike, Some(value)) => !self.pattern.matches(value),
            (RuleKind::MaxPer | RuleKind::GroupBy | RuleKind::Same, Some(_)) => true,
        }
    }

    fn has_room_on(&self, agent: &AgentInfo) -> bool {
        let count = self.rule.value_of(agent).and_then(|value| self.counts.get(value)).copied().unwrap_or(0);
        match self.rule.kind {
            RuleKind::Like | RuleKind::Unlike | RuleKind::LikeOrAbsent => true,
            RuleKind::MaxPer => count < self.rule.count,
            RuleKind::GroupBy => count == 0 || (self.counts.len() >= self.groups && count == self.least),
            RuleKind::Same => count > 0 || self.counts.is_empty(),
        }
    }
}

/// The rules of one version, and where its instances are.
pub(super) struct RuleCheck<'a> {
    description: &'a ApplyService,
    agents: &'a AgentTable,
    states: Vec<RuleState<'a>>,
}

impl<'a> RuleCheck<'a> {
    /// With no instance yet.
    pub fn new(description: &'a ApplyService, agents: &'a AgentTable) -> Self {
        // The rules were checked when the version was applied.
        let state = |rule: &'a PlacementRule| {
            let (pattern, groups) = (rule.compile().ok()?, rule.count as usize);
            Some(RuleState { rule, pattern, counts: BTreeMap::new(), least: 0, groups })
        };
        Self { description, agents, states: description.rules.iter().filter_map(state).collect() }
    }

    /// Whether any agent that gets work could have an instance, if there were no other.
    pub fn suits_any(&self) -> bool {
        self.states.is_empty() || self.suitable().next().is_some()
    }

    /// Counts the instances on these agents. A GroupBy with no count then spreads over the values of all suitable agents.
    pub fn with_instances(mut self, on: impl IntoIterator<Item = AgentId>) -> Self {
        for at in 0..self.states.len() {
            let rule = self.states[at].rule;
            if rule.kind == RuleKind::GroupBy && rule.count == 0 {
                let values = BTreeSet::from_iter(self.suitable().filter_map(|agent| rule.value_of(agent)));
                self.states[at].groups = values.len();
            }
        }
        if !self.states.is_empty() {
            self.add(on);
        }
        self
    }

    /// Counts one more instance on the agent, if the rules allow it.
    pub fn take(&mut self, agent: AgentId) -> bool {
        let is_allowed =
            self.states.is_empty() || self.agents.get(agent).is_some_and(|it| self.allows(&it.info));
        if is_allowed {
            self.add([agent]);
        }
        is_allowed
    }

    /// The agents that can't have the next instance.
    pub fn excluded(&self) -> Vec<AgentId> {
        if self.states.is_empty() {
            return Vec::new();
        }
        self.agents.members().filter(|it| !self.allows(&it.info)).map(|it| it.id).collect()
    }

    fn allows(&self, agent: &AgentInfo) -> bool {
        self.states.iter().all(|state| state.suits(agent) && state.has_room_on(agent))
    }

    fn suitable(&self) -> impl Iterator<Item = &'a AgentInfo> {
        let (agents, ApplyService { needs, template, .. }) = (self.agents, self.description);
        agents.members().filter(|it| !agents.is_draining(it.id)).map(|it| &it.info).filter(|it| {
            it.resources.covers(*needs)
                && it.meets(&template.on)
                && self.states.iter().all(|state| state.suits(it))
        })
    }

    fn add(&mut self, on: impl IntoIterator<Item = AgentId>) {
        let agents = self.agents;
        for agent in on.into_iter().filter_map(|id| agents.get(id)) {
            for state in &mut self.states {
                if let Some(value) = state.rule.value_of(&agent.info) {
                    *state.counts.entry(value).or_default() += 1;
                }
            }
        }
        for state in self.states.iter_mut().filter(|it| it.rule.kind == RuleKind::GroupBy) {
            state.least = state.counts.values().copied().min().unwrap_or(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use kaon_schema::message::Join;
    use proptest::prelude::*;

    use super::*;
    use crate::mailbox::member::JoinedAgent;

    /// Places instances on whichever allowed agents `choices` picks. Returns how many each rack has, the last being that
    /// of the agents with no label.
    fn place(rule: PlacementRule, racks: &[usize], choices: &[usize]) -> [u32; 4] {
        let mut agents = AgentTable::default();
        for (id, rack) in racks.iter().enumerate() {
            let labels = Vec::from_iter((*rack < 3).then(|| format!("rack=r{rack}")));
            let join = Join { name: format!("n{id}"), labels, ..Join::default() };
            agents.add(Arc::new(JoinedAgent::new(AgentId(id as u64), join)));
        }
        let description = ApplyService { rules: vec![rule], ..ApplyService::default() };
        let (mut placed, mut counts) = (Vec::new(), [0; 4]);
        for choice in choices {
            let mut check = RuleCheck::new(&description, &agents).with_instances(placed.clone());
            let excluded = check.excluded();
            assert!(excluded.iter().all(|&agent| !check.take(agent)));
            let allowed =
                Vec::from_iter((0..racks.len() as u64).map(AgentId).filter(|it| !excluded.contains(it)));
            if let Some(&agent) = allowed.get(choice % allowed.len().max(1)) {
                assert!(check.take(agent));
                placed.push(agent);
                counts[racks[agent.0 as usize]] += 1;
            }
        }
        counts
    }

    fn rule(kind: RuleKind, pattern: &str, count: u32) -> PlacementRule {
        PlacementRule { key: "rack".into(), kind, pattern: pattern.into(), count }
    }

    proptest! {
        #[test]
        fn every_rule_holds_whichever_allowed_agents_are_chosen(
            more in prop::collection::vec(0..4usize, 0..6),
            choices in prop::collection::vec(0..99usize, 6..20),
        ) {
            let (racks, all) = ([&[0, 1, 2, 3][..], &more].concat(), choices.len() as u32);
            let place = |kind, pattern, count| place(rule(kind, pattern, count), &racks, &choices);
            prop_assert_eq!(place(RuleKind::MaxPer, "", 2), [2, 2, 2, 0]);
            prop_assert_eq!(place(RuleKind::Like, "r[1]", 0), [0, all, 0, 0]);
            let [a, b, c, none] = place(RuleKind::Unlike, "r0|r2", 0);
            prop_assert_eq!((a, c, b + none), (0, 0, all));
            let [a, b, c, none] = place(RuleKind::LikeOrAbsent, "r2", 0);
            prop_assert_eq!((a, b, c + none), (0, 0, all));
            prop_assert!(place(RuleKind::Same, "", 0)[..3].contains(&all));
            prop_assert_eq!(place(RuleKind::GroupBy, "", 4), [1, 1, 1, 0]);
            for count in [0, 3] {
                let [a, b, c, _] = place(RuleKind::GroupBy, "", count);
                prop_assert!(a + b + c == all && a.max(b).max(c) - a.min(b).min(c) <= 1);
            }
        }
    }
}
