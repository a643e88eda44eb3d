//! The sums over a snapshot's tasks, executors and offers.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use kaon_mesos::snapshot::{Activity, Agent, Snapshot, Task};
use kaon_mesos::{Bag, Id, State};
use kaon_schema::Resources;
use serde::{Serialize, Serializer};

/// Of tasks, by state.
#[derive(Clone, Default)]
pub struct Counts(pub BTreeMap<State, u64>);

impl Counts {
    pub fn of<'a>(tasks: impl Iterator<Item = &'a Task>) -> Self {
        let mut counts = Self::default();
        tasks.for_each(|task| counts.add(task));
        counts
    }

    pub fn get(&self, state: State) -> u64 {
        self.0.get(&state).copied().unwrap_or_default()
    }

    fn add(&mut self, task: &Task) {
        *self.0.entry(task.state).or_default() += 1;
    }
}

impl Serialize for Counts {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(State::COUNTED.map(|(state, _)| (state, self.get(state))))
    }
}

/// Of one agent. What is revocable is left out, since it is lent from what others have.
pub struct Usage<'a> {
    pub agent: &'a Agent,
    /// By kaon's own jobs and services too.
    pub used: Bag,
    pub offered: Bag,
    pub tasks: Counts,
    pub frameworks: BTreeSet<&'a str>,
}

impl<'a> Usage<'a> {
    /// Of each agent, in the order of their ids.
    pub fn of(snapshot: &'a Snapshot) -> Vec<Self> {
        let new = |agent: &'a Agent| {
            let (used, offered, tasks, frameworks) = Default::default();
            (&agent.id, Self { agent, used, offered, tasks, frameworks })
        };
        let mut all: HashMap<&Id, Self> = snapshot.agents.iter().map(new).collect();
        for activity in &snapshot.frameworks {
            for (agent, needs) in holdings(activity) {
                let Some(usage) = all.get_mut(agent) else { continue };
                usage.used += needs;
                usage.frameworks.insert(&activity.framework.key.1.value);
            }
            for (_, agent, bag) in &activity.offers {
                all.entry(agent).and_modify(|usage| usage.offered += bag);
            }
            for task in activity.tasks.iter().chain(&activity.completed_tasks) {
                all.entry(&task.agent).and_modify(|usage| usage.tasks.add(task));
            }
        }
        let mut all = Vec::from_iter(all.into_values());
        for Self { agent, used, offered, .. } in &mut all {
            // The greater of the two: tasks from before a master's restart are in no lease.
            used.firm += agent.info.leased - offered.firm - used.firm;
            (used.revocable, offered.revocable) = (Resources::NONE, Resources::NONE);
        }
        all.sort_unstable_by_key(|usage| &usage.agent.id);
        all
    }
}

/// What a framework's live tasks and its executors have, each with its agent.
pub fn holdings(activity: &Activity) -> impl Iterator<Item = (&Id, &Bag)> {
    let tasks =
        activity.tasks.iter().filter(|it| !it.state.is_final()).map(|it| (&it.agent, &it.facts.needs));
    tasks.chain(activity.executors.iter().map(|(agent, facts)| (agent, &facts.needs)))
}
