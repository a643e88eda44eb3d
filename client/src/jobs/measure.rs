//! Asks agents what their running tasks use.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use kaon_schema::JobId;
use kaon_schema::message::{AskTaskUsage, Denial};

use super::{Jobs, TaskStatus};
use crate::Error;
use crate::connection::ask;

impl Jobs {
    /// Fills in the `usage` of these tasks, with one request to each of their agents. A task has none while it is queued,
    /// in its first quarter of a second, or if its agent doesn't answer within a second.
    pub fn measure(&mut self, tasks: &mut [TaskStatus]) -> Result<(), Error> {
        let mut by_agent = BTreeMap::<Arc<str>, Vec<&mut TaskStatus>>::new();
        for task in tasks {
            if let Some(agent) = task.agent.clone() {
                by_agent.entry(agent).or_default().push(task);
            }
        }
        for (agent, tasks) in by_agent {
            let job = if tasks.iter().all(|task| task.job == tasks[0].job) { tasks[0].job } else { JobId(0) };
            let usages =
                match ask!(self, AskTaskUsage { agent: agent.to_string(), job, ticket: 0 }, TaskUsages) {
                    Err(Error::Denied { kind: Denial::NotFound, .. }) => continue,
                    answer => answer?.tasks,
                };
            let usages = HashMap::<_, _>::from_iter(usages.into_iter().map(|it| ((it.job, it.index), it)));
            for task in tasks {
                task.usage = usages.get(&(task.job, task.index)).copied();
            }
        }
        Ok(())
    }
}
