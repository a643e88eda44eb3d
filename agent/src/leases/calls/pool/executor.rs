//! What a pool knows of one executor, from its start to its exit.

use std::time::{Duration, Instant};

use kaon_runtime::saved::{As, Monotonic};
use kaon_schema::{Outcome, Report};
use serde::{Deserialize, Serialize};

use crate::leases::calls::rings::{ExecutorRings, TimeoutCheck};
use crate::leases::credit::HolderCredit;

/// How long an executor has to end once its socket is closed.
pub(super) const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ExecutorState {
    /// It has not said that it is ready.
    #[default]
    Starting,
    Serving,
    /// The agent waits for its `Paused`, because the rings can't be trusted to show that it is idle.
    Pausing,
    /// It has said so, and starts no call until it is told to.
    Paused,
    /// It has closed its socket.
    Disconnected,
    /// The agent has closed its socket. No call is blamed for its exit.
    Dismissed,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct PooledExecutor {
    pub state: ExecutorState,
    pub rings: Option<ExecutorRings>,
    /// Whether it wants no further call.
    pub is_retiring: bool,
    /// When it is killed.
    #[serde(with = "As::<Option<Monotonic>>")]
    pub deadline: Option<Instant>,
    /// When its rings are next checked for a call past its timeout.
    #[serde(with = "As::<Option<Monotonic>>")]
    pub next_check: Option<Instant>,
    /// Set once it is being killed for a timeout, to the item of the call that ran too long.
    pub timed_out_item: Option<u32>,
    /// The pieces of blobs that its holder has yet to send or take.
    pub pieces: HolderCredit<1>,
    /// How its process ended. Its last answers may still be in its socket then.
    pub end: Option<Report>,
}

impl PooledExecutor {
    pub fn is_connected(&self) -> bool {
        matches!(self.state, ExecutorState::Serving | ExecutorState::Pausing | ExecutorState::Paused)
    }

    /// Whether it serves calls, or is about to.
    pub fn is_staying(&self) -> bool {
        self.is_connected() || self.state == ExecutorState::Starting
    }

    pub fn dismiss(&mut self, now: Instant) {
        self.deadline = Some(if self.is_connected() { now + GRACE } else { now });
        self.next_check = None;
        self.state = ExecutorState::Dismissed;
    }

    /// Returns whether it is time to kill it.
    pub fn review_deadlines(&mut self, timeout: Option<Duration>, now: Instant) -> bool {
        if let (Some(rings), Some(timeout)) = (&mut self.rings, timeout)
            && self.next_check.take_if(|due| *due <= now).is_some()
        {
            match rings.check_timeout(timeout, now) {
                TimeoutCheck::NextAt(due) => self.next_check = due,
                TimeoutCheck::Expired { item } => {
                    self.timed_out_item = Some(item);
                    return true;
                }
            }
        }
        let is_due = self.deadline.take_if(|due| *due <= now).is_some();
        if is_due && self.is_connected() {
            self.timed_out_item = Some(0);
        }
        is_due
    }

    /// The report for the call that is to blame for its exit.
    pub fn into_blame(self) -> Report {
        let mut report = self.end.unwrap_or_default();
        let how = match (report.exit_code, report.signal) {
            _ if report.outcome == Outcome::OutOfMemory => report.message.clone(),
            (_, Some(signal)) => format!("was killed by {}", kaon_schema::signal_name(signal)),
            (code, None) => format!("exited with code {}", code.unwrap_or_default()),
        };
        if self.state != ExecutorState::Starting {
            report.outcome = if self.timed_out_item.is_some() { Outcome::TimedOut } else { Outcome::Crashed };
            report.message = format!("its executor {how}");
            report.item = self.timed_out_item.or(self.rings.map(|rings| rings.running_item())).unwrap_or(0);
        } else if !report.outcome.is_launch_failure() {
            report.outcome = Outcome::SpawnFailed;
            report.message = format!("its executor {how} before it was ready");
        }
        report
    }
}
