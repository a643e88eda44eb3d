//! What the gateway's orders and the executors' calls act on during one turn of the shard.

use kaon_agent::extension::BulkLeases;
use kaon_mesos::tunnel::FrameworkKey;
use kaon_mesos::{MesosId, MesosTaskState};

use crate::processes::FrameworkProcesses;
use crate::status_change::StatusChange;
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

    /// The same for the result of a command's health check, which may come for ever while its framework is away.
    pub fn report_health(&mut self, framework: &FrameworkKey, task: &MesosId, change: &StatusChange) {
        self.tasks.set_health(framework, task, change.healthy == Some(true));
        if self.tasks.get(framework, task).is_some_and(|task| self.tasks.has_room_for(task)) {
            self.report(framework, task, change);
        }
    }

    /// Says that a running command has been sent SIGTERM, if its framework knows that state.
    pub fn report_killing(&mut self, framework: &FrameworkKey, id: &MesosId) {
        let Some(task) = self.tasks.get(framework, id) else { return };
        if task.state == MesosTaskState::Running && task.framework.info.fields.is_able("TASK_KILLING_STATE") {
            self.report(framework, id, &StatusChange::plain(MesosTaskState::Killing));
        }
    }
}
