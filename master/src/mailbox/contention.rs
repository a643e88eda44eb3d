//! Which claims want more slots than they have. The allocator tells the shards, so that holders give up idle slots.

use kaon_schema::ClaimId;

/// The waiting claims of both tiers. In each array, the firm tier comes first and the revocable tier second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Contention {
    /// Bulk claims always want more, and are left out.
    pub jobs: [WaitingClaims; 2],
    /// Whether a bulk claim exists while any other claim waits, even a service's or one that its quota holds back.
    pub beside_bulk: [bool; 2],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum WaitingClaims {
    #[default]
    None,
    One(ClaimId),
    Many,
}

impl Contention {
    /// Whether another job waits in this claim's tier.
    pub fn includes_other_than(self, claim: ClaimId, is_revocable: bool) -> bool {
        let [firm, revocable] = self.jobs;
        match if is_revocable { revocable } else { firm } {
            WaitingClaims::None => false,
            WaitingClaims::One(waiting) => waiting != claim,
            WaitingClaims::Many => true,
        }
    }
}
