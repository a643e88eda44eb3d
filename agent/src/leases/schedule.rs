//! Which leases need a step, so that a turn costs nothing for those that have neither a message nor a deadline in it.

use std::collections::BTreeSet;
use std::time::Instant;

use kaon_runtime::saved::{As, Monotonic, Same};
use kaon_schema::LeaseId;
use serde::{Deserialize, Serialize};

use super::lease::AgentLease;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct StepSchedule {
    changed: Vec<LeaseId>,
    #[serde(with = "As::<BTreeSet<(Monotonic, Same)>>")]
    deadlines: BTreeSet<(Instant, LeaseId)>,
}

impl StepSchedule {
    /// Has the lease stepped at the end of this turn.
    pub fn on_changed(&mut self, lease: &mut AgentLease) {
        if lease.takes_steps() && !lease.is_step_due {
            lease.is_step_due = true;
            self.changed.push(lease.order.lease);
        }
    }

    pub fn set_deadline(&mut self, lease: &mut AgentLease, deadline: Option<Instant>) {
        if deadline == lease.deadline {
            return;
        }
        if let Some(old) = std::mem::replace(&mut lease.deadline, deadline) {
            self.deadlines.remove(&(old, lease.order.lease));
        }
        if let Some(new) = deadline {
            self.deadlines.insert((new, lease.order.lease));
        }
    }

    /// The leases to step now. One may be listed twice, or be gone.
    pub fn take_due(&mut self, now: Instant) -> Vec<LeaseId> {
        let mut due = std::mem::take(&mut self.changed);
        due.extend(self.deadlines.iter().take_while(|(deadline, _)| *deadline <= now).map(|&(_, id)| id));
        due
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }
}
