//! What the gateway's orders and the executors' calls act on during one turn of the shard.

use kaon_agent::extension::BulkLeases;
use kaon_mesos::Id;
use kaon_mesos::notes::Key;

use crate::processes::{FrameworkProcesses, StatusChange};
use crate::tasks::AgentTasks;

pub(crate) struct TurnState<'a> {
    pub tasks: &'a mut AgentTasks,
    pub processes: &'a mut FrameworkProcesses,
    pub bulk_leases: &'a mut BulkLeases,
    /// In seconds since 1970.
    pub time: f64,
}

impl TurnState<'_> {
    /// Makes a status update for a task, and sends it to its framework.
    pub fn report(&mut self, framework: &Key, task: &Id, change: &StatusChange) {
        self.tasks.report(framework, task, change, self.time, self.bulk_leases);
    }
}
