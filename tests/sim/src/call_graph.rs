//! A pool whose calls take each other's values, with the real table of values. None is computed again, since each call must
//! have one result here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use fastrand::Rng;
use kaon_dispatch::{CallPreference, Dispatcher};
use kaon_schema::{AgentId, Report};
use kaon_values::wire::{Located, NewCall, NewValue, StoreKey};
use kaon_values::{CallError, ValueEffect, ValueTable};

use crate::truth::JobPlan;

#[derive(Default)]
pub struct CallGraph {
    table: ValueTable,
    arguments: BTreeMap<u64, Vec<u64>>,
    /// Each value's key is its call's index.
    stores: BTreeSet<(u64, AgentId)>,
    started: BTreeSet<u64>,
}

impl CallGraph {
    pub fn new(plan: &JobPlan, rng: &mut Rng) -> Self {
        let mut graph = Self::default();
        for index in plan.indexes {
            let count = if index == 0 { 0 } else { rng.usize(..3) };
            let arguments = Vec::from_iter((0..count).map(|_| rng.u64(..index)));
            graph.arguments.insert(index, arguments.clone());
            let call = NewCall { input: plan.input(index), arguments, returns: 1, ..NewCall::default() };
            graph.table.add_call(index, call, None);
        }
        plan.indexes.into_iter().for_each(|index| graph.table.release(index));
        graph
    }

    pub fn on_result(&mut self, agent: Option<AgentId>, report: &Report) {
        let answer = match agent.filter(|_| report.succeeded()) {
            Some(agent) => {
                self.stores.insert((report.index, agent));
                // Its executor has fetched them.
                for &argument in &self.arguments[&report.index] {
                    if self.stores.iter().any(|&(key, _)| key == argument) {
                        self.stores.insert((argument, agent));
                    }
                }
                Ok(vec![NewValue::Stored(StoreKey { key: report.index, size: 1 << (report.index % 28) })])
            }
            None => Err(CallError::Failed(Vec::new())),
        };
        self.table.on_end(report.index, agent, answer);
    }

    pub fn on_agent_lost(&mut self, lost: AgentId) {
        self.stores.retain(|&(_, agent)| agent != lost);
        self.table.on_agent_lost(lost);
    }

    pub fn has_work(&self) -> bool {
        !self.table.effects.is_empty()
    }

    /// Starts the calls that are ready, and adds to `results` those that have failed with an argument.
    pub fn advance(&mut self, dispatcher: &mut Dispatcher, results: &mut BTreeSet<u64>, now: Instant) {
        while self.has_work() {
            for effect in std::mem::take(&mut self.table.effects) {
                match effect {
                    ValueEffect::Ready { index, was_blocked } => {
                        self.start(index, was_blocked, dispatcher, now)
                    }
                    ValueEffect::Finished(index, _) if !self.started.contains(&index) => {
                        assert!(results.insert(index), "a call has two results");
                    }
                    ValueEffect::Free(key, _) => self.stores.retain(|&(it, _)| it != key),
                    _ => {}
                }
            }
        }
        if self.table.unfinished() == 0 {
            assert!(self.table.is_empty() && self.stores.is_empty(), "a value is left: {:?}", self.stores);
        }
    }

    fn start(&mut self, index: u64, is_first: bool, dispatcher: &mut Dispatcher, now: Instant) {
        let Some(call) = self.table.start(index) else { return };
        assert!(self.started.insert(index), "a call starts twice");
        for argument in &call.input.arguments {
            let Located::Stored { key, agents, .. } = argument else { panic!("no value here is small") };
            let is_there = agents.iter().any(|&agent| self.stores.contains(&(key.key, AgentId(agent))));
            assert!(is_there, "call {index} starts without its argument {argument:?}");
        }
        let preference = CallPreference { is_first, agent: call.preference };
        dispatcher.on_preferred_call(index, call.input.input, preference, now);
    }
}
