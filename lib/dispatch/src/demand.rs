//! Decides when to tell the allocator how many slots a job could use. The allocator must learn of every need, and must
//! not get a message for each task.

use std::time::{Duration, Instant};

use kaon_schema::AgentId;

use crate::AllocatorRequest;

/// A pool's queue can fill and empty many times in this time, which is far less than an executor takes to start.
const SETTLE_TIME: Duration = Duration::from_millis(10);

/// What the allocator was last told.
#[derive(Default)]
pub(crate) struct DemandTracker {
    slots: u32,
    avoid: Vec<AgentId>,
    /// The most that it has ever been told. The claim's leases can't add up to more.
    pub peak: u32,
    settled_at: Option<Instant>,
}

impl DemandTracker {
    /// For a pool of executors: until when no change is worth telling, because the allocator has just been asked for more.
    pub fn settles_at(&self, held: u64, now: Instant) -> Option<Instant> {
        self.settled_at.filter(|&at| now < at && u64::from(self.slots) > held)
    }

    pub fn on_told(&mut self, now: Instant) {
        self.settled_at = Some(now + SETTLE_TIME);
    }

    /// A request, if the allocator's view is wrong enough to matter, or must be `exact`.
    pub fn update(
        &mut self,
        wanted: u32,
        held: u64,
        avoid: &[AgentId],
        exact: bool,
    ) -> Option<AllocatorRequest> {
        let (told, wants_more) = (self.slots, u64::from(wanted) > held);
        // While the allocator owes slots anyway, only a doubling or a halving matters.
        let matters = if u64::from(told) > held {
            !wants_more || wanted / 2 >= told || wanted <= told / 2
        } else {
            wants_more
        };
        if avoid == self.avoid && (wanted == told || !(matters || exact)) {
            return None;
        }
        self.slots = wanted;
        self.avoid = avoid.to_vec();
        self.peak = self.peak.max(wanted);
        Some(AllocatorRequest::Demand { slots: wanted, avoid: avoid.to_vec() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_tasks_draining_cost_the_allocator_a_few_requests() {
        let mut demand = DemandTracker::default();
        let requests = (0..=1_000_000).rev().filter_map(|wanted| demand.update(wanted, 12, &[], false));
        assert!(requests.count() <= 20);
    }
}
