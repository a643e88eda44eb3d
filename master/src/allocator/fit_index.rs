//! Finds the agents that have room for a slot, without visiting the cluster.
//!
//! Most cpus first is the order of choice, but the agents at its head may lack memory, a GPU or a label. So agents are
//! also kept in the order in which their offers last changed, and each *need* remembers how far along that it has found
//! no room. An agent is thus turned down once for each change and need, however many claims and passes ask.
//!
//! Of the 8 agents with most cpus free, a slot goes to the first that suits. Failing those, it goes to the agent that
//! suits and has been unchanged for longest.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kaon_schema::message::AgentInfo;
use kaon_schema::{AgentId, Constraint, MilliCpus, Resources};

/// Names what some claims ask of an agent. There are far fewer needs than claims.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NeedId(u64);

struct Need {
    least: Resources,
    on: Vec<Constraint>,
    claims: u32,
    /// No offer from before this meets it.
    searched: Cell<u64>,
}

/// An agent's entry, while it has any cpu on offer.
#[derive(Clone, Copy)]
pub(super) struct FitEntry {
    cpus: MilliCpus,
    since: u64,
}

#[derive(Default)]
pub(super) struct FitIndex {
    by_cpus: BTreeSet<(Reverse<MilliCpus>, AgentId)>,
    by_age: BTreeMap<u64, AgentId>,
    needs: BTreeMap<NeedId, Need>,
    clock: u64,
}

impl FitIndex {
    /// Call whenever what an agent has on offer changes.
    pub fn update(&mut self, agent: AgentId, fit_entry: &mut Option<FitEntry>, cpus: MilliCpus) {
        if let Some(old) = fit_entry.take() {
            self.by_cpus.remove(&(Reverse(old.cpus), agent));
            self.by_age.remove(&old.since);
        }
        if cpus > MilliCpus(0) {
            let since = self.tick();
            self.by_cpus.insert((Reverse(cpus), agent));
            self.by_age.insert(since, agent);
            *fit_entry = Some(FitEntry { cpus, since });
        }
    }

    pub fn add_claim(&mut self, least: Resources, on: &[Constraint]) -> NeedId {
        let known = self.needs.iter().find(|(_, it)| it.least == least && it.on == on).map(|(&id, _)| id);
        let id = known.unwrap_or_else(|| NeedId(self.tick()));
        let new = || Need { least, on: on.to_vec(), claims: 0, searched: Cell::new(0) };
        self.needs.entry(id).or_insert_with(new).claims += 1;
        id
    }

    pub fn remove_claim(&mut self, id: NeedId) {
        self.need(id).claims -= 1;
        if self.needs[&id].claims == 0 {
            self.needs.remove(&id);
        }
    }

    /// Most cpus first.
    pub fn by_free_cpus(&self) -> impl Iterator<Item = AgentId> {
        self.by_cpus.iter().map(|&(_, agent)| agent)
    }

    /// All agents that meet a need, the longest unchanged first. `offer` gives what an agent is, and has on offer.
    pub fn meeting<'a>(
        &'a self,
        id: NeedId,
        offer: impl Fn(AgentId) -> (&'a AgentInfo, Resources),
    ) -> impl Iterator<Item = AgentId> {
        let (need, mut has_no_match) = (&self.needs[&id], true);
        self.by_age.range(need.searched.get()..).filter_map(move |(&since, &agent)| {
            let (info, offer) = offer(agent);
            let meets = offer.covers(need.least) && info.meets(&need.on);
            has_no_match &= !meets;
            if has_no_match {
                need.searched.set(since + 1);
            }
            meets.then_some(agent)
        })
    }

    fn need(&mut self, id: NeedId) -> &mut Need {
        self.needs.get_mut(&id).expect("a need lasts as long as its claims")
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}
