//! Ends the tasks and executors of a framework that is gone, a slice in each turn.

use std::ops::Bound;

use kaon_mesos::tunnel::{FrameworkKey, GatewayCommand};
use kaon_mesos::{MesosId, MesosTaskState};
use kaon_schema::AgentId;

use crate::context::FrameworkContext;
use crate::tasks::{FrameworkExecutors, FrameworkTasks, acknowledge, visit_slice};

/// Where a teardown goes on in the next turn.
pub(crate) enum Teardown {
    Tasks(Bound<MesosId>),
    Executors(Bound<(AgentId, MesosId)>),
}

impl Teardown {
    pub const WHOLE: Self = Self::Tasks(Bound::Unbounded);

    /// Returns what is left.
    pub fn step(
        self,
        framework: &FrameworkKey,
        tasks: &mut FrameworkTasks,
        executors: &FrameworkExecutors,
        cx: &mut FrameworkContext<'_>,
    ) -> Option<Self> {
        match self {
            Self::Tasks(from) => {
                let mut ids = Vec::new();
                let rest = visit_slice(&tasks.all, from, |id, _| ids.push(id.clone()));
                for id in ids {
                    abandon(framework, id, tasks, cx);
                }
                Some(rest.map_or(Self::Executors(Bound::Unbounded), Self::Tasks))
            }
            Self::Executors(from) => {
                let rest = visit_slice(executors, from, |(agent, executor), _| {
                    let (framework, executor) = (framework.clone(), executor.clone());
                    cx.agents.order(*agent, GatewayCommand::Shutdown { framework, executor });
                });
                rest.map(Self::Executors)
            }
        }
    }
}

fn abandon(framework: &FrameworkKey, id: MesosId, tasks: &mut FrameworkTasks, cx: &mut FrameworkContext<'_>) {
    let task = &tasks.all[&id];
    let (agent, state, has_executor) =
        (task.place.agent, task.shown.state, task.shown.properties.executor.is_some());
    for update in tasks.drop_updates(&id) {
        acknowledge(framework, agent, &update, cx);
    }
    if state >= MesosTaskState::Unreachable {
        tasks.complete(&id, state);
    } else if !has_executor {
        cx.agents.order(agent, GatewayCommand::Kill { framework: framework.clone(), task: id, grace: None });
    }
}
