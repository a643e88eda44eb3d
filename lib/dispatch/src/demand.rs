//! Decides when to tell the allocator how many slots a job could use. The allocator must learn of every need, and must
//! not get a message for each task.

use kaon_schema::AgentId;

use crate::AllocatorRequest;

/// What the allocator was last told.
#[derive(Default)]
pub(crate) struct DemandTracker {
    slots: u32,
    avoid: Vec<AgentId>,
    /// The most that it has ever been told. The claim's leases can't add up to more.
    pub peak: u32,
}

impl DemandTracker {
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
