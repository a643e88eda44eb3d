//! What the gateway's orders and the executors' calls act on during one turn of the shard.

use kaon_agent::extension::BulkLeases;
use kaon_mesos::MesosId;
use kaon_mesos::tunnel::FrameworkKey;

use crate::processes::{FrameworkProcesses, StatusChange};
use crate::tasks::AgentTasks;

pub(crate) struct ExtensionTurn<'a> {
    pub tasks: &'a mut AgentTasks,
    pub processes: &'a mut FrameworkProcesses,
    pub bulk_leases: &'a mut BulkLeases,
    /// In seconds since 1970.
    pub time: f64,
}

impl ExtensionTurn<'_> {
    /// Makes a status update for a task, and sends it to its framework.
    pub fn report(&mut self, framework: &FrameworkKey, task: &MesosId, change: &StatusChange) {
        self.tasks.report(framework, task, change, self.time, self.bulk_leases);
    }
}
