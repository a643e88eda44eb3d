//! Ends the tasks and executors of a framework that is gone, a slice in each turn.

use std::ops::Bound;

use kaon_mesos::notes::{Key, Order};
use kaon_mesos::{Id, State};
use kaon_schema::AgentId;

use super::framework::{Executors, acknowledge};
use super::tasks::Tasks;
use super::{Scene, visit_slice};

/// What it has yet to reach.
pub(super) enum Teardown {
    Tasks(Bound<Id>),
    Executors(Bound<(AgentId, Id)>),
}

impl Teardown {
    pub const WHOLE: Self = Self::Tasks(Bound::Unbounded);

    /// Returns what is left.
    pub fn step(
        self,
        framework: &Key,
        tasks: &mut Tasks,
        executors: &Executors,
        scene: &mut Scene<'_>,
    ) -> Option<Self> {
        match self {
            Self::Tasks(from) => {
                let mut ids = Vec::new();
                let rest = visit_slice(&tasks.all, from, |id, _| ids.push(id.clone()));
                ids.into_iter().for_each(|id| abandon(framework, id, tasks, scene));
                Some(rest.map_or(Self::Executors(Bound::Unbounded), Self::Tasks))
            }
            Self::Executors(from) => {
                let rest = visit_slice(executors, from, |(agent, executor), _| {
                    let (framework, executor) = (framework.clone(), executor.clone());
                    scene.agents.order(*agent, Order::Shutdown { framework, executor });
                });
                rest.map(Self::Executors)
            }
        }
    }
}

fn abandon(framework: &Key, id: Id, tasks: &mut Tasks, scene: &mut Scene<'_>) {
    let task = &tasks.all[&id];
    let (agent, state, has_executor) =
        (task.place.agent, task.shown.state, task.shown.facts.executor.is_some());
    tasks.drop_updates(&id).iter().for_each(|update| acknowledge(framework, agent, update, scene));
    if state >= State::Unreachable {
        tasks.complete(&id, state);
    } else if !has_executor {
        scene.agents.order(agent, Order::Kill { framework: framework.clone(), task: id, grace: None });
    }
}
