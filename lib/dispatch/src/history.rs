//! What a task has used up of its retries and of its crash budget. A detached job stores it.

use kaon_schema::message::TaskRecord;
use kaon_schema::{LeaseId, Outcome, Policy, Report};

/// How often a task runs again after its agent was lost.
pub(crate) const CRASH_BUDGET: u32 = 3;

/// A task's attempts so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct History {
    /// The one that is out now, or that comes next.
    pub attempt: u32,
    pub retries_used: u32,
    pub crashes: u32,
}

impl History {
    /// That of a task which has never run.
    pub const FRESH: Self = Self { attempt: 1, retries_used: 0, crashes: 0 };

    /// That which a client has recorded.
    pub fn of(record: &TaskRecord) -> Self {
        Self { attempt: record.attempt.max(1), retries_used: record.retries_used, crashes: record.crashes }
    }

    /// For a client to record. `lease` is 0 unless it matters where the attempt is.
    pub fn to_record(self, index: u64, lease: LeaseId) -> TaskRecord {
        let Self { attempt, retries_used, crashes } = self;
        TaskRecord { index, attempt, retries_used, crashes, lease, ..TaskRecord::default() }
    }

    /// What it is once the attempt has gone with its agent, or the task's result if that was its last.
    pub fn after_loss(self, index: u64, policy: &Policy) -> Result<Self, Box<Report>> {
        let crashes = self.crashes.saturating_add(1);
        let message = if policy.at_most_once {
            "its agent was lost, and it may run at most once".into()
        } else if crashes > CRASH_BUDGET {
            format!("its agent was lost {crashes} times; it may be what kills them")
        } else {
            return Ok(Self { attempt: self.attempt.saturating_add(1), crashes, ..self });
        };
        Err(Box::new(Report {
            index,
            attempt: self.attempt,
            outcome: Outcome::Lost,
            message,
            ..Report::default()
        }))
    }
}
