//! What a task's next status update says, and what a process's end means for its tasks.

use kaon_mesos::{MesosTaskState, StatusReason};
use kaon_schema::{Outcome, Report};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StatusChange {
    pub state: MesosTaskState,
    pub reason: Option<StatusReason>,
    pub message: String,
    /// As `wait` gives it, or -1.
    pub status: i32,
    #[serde(default)]
    pub healthy: Option<bool>,
}

impl StatusChange {
    pub fn new(state: MesosTaskState, reason: StatusReason, message: impl ToString) -> Self {
        Self { state, reason: Some(reason), message: message.to_string(), status: -1, healthy: None }
    }

    /// For a live state, which needs no reason.
    pub fn plain(state: MesosTaskState) -> Self {
        Self { state, reason: None, message: String::new(), status: -1, healthy: None }
    }
}

pub(crate) fn killed_early() -> StatusChange {
    StatusChange::new(
        MesosTaskState::Killed,
        StatusReason::TaskKilledDuringLaunch,
        "it was killed before it began",
    )
}

pub(crate) fn ending_of(report: &Report) -> StatusChange {
    let (state, reason, message) = match (report.outcome, report.exit_code) {
        (Outcome::Exited, Some(code)) => (
            if code == 0 { MesosTaskState::Finished } else { MesosTaskState::Failed },
            None,
            format!("Command exited with status {code}"),
        ),
        (Outcome::Canceled, _) => (MesosTaskState::Killed, None, "Command was killed".into()),
        (Outcome::OutOfMemory, _) => {
            let message = "Memory limit exceeded: it used more than its mem resource".into();
            (MesosTaskState::Failed, Some(StatusReason::ContainerLimitationMemory), message)
        }
        (outcome, _) => (
            MesosTaskState::Failed,
            outcome.is_launch_failure().then_some(StatusReason::ContainerLaunchFailed),
            report.sentence(),
        ),
    };
    let status =
        report.signal.map(i32::from).or(report.exit_code.map(|code| i32::from(code) << 8)).unwrap_or(-1);
    StatusChange { state, reason, message, status, healthy: None }
}
