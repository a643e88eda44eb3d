//! Ids that every shard can make without asking another. Each shard counts in strides of the number of shards.

use kaon_schema::{ClaimId, JobId};

/// A shard's supply of job ids and claim ids.
pub(crate) struct IdSource {
    pub jobs: IdCounter,
    pub claims: IdCounter,
}

impl IdSource {
    pub fn new_job_id(&mut self) -> JobId {
        JobId(self.jobs.take())
    }

    pub fn new_claim_id(&mut self) -> ClaimId {
        ClaimId(self.claims.take())
    }
}

pub(crate) struct IdCounter {
    next: u64,
    stride: u64,
}

impl IdCounter {
    pub fn new(shard: u32, shards: u32) -> Self {
        Self { next: u64::from(shard) + 1, stride: shards.into() }
    }

    /// Skips all ids up to this one.
    pub fn above(self, id: u64) -> Self {
        let strides = (id + 1).saturating_sub(self.next).div_ceil(self.stride);
        Self { next: self.next + strides * self.stride, ..self }
    }

    pub fn take(&mut self) -> u64 {
        self.next += self.stride;
        self.next - self.stride
    }
}

/// The shard that made an id.
pub(crate) fn owner(id: u64, shards: u32) -> u32 {
    ((id - 1) % u64::from(shards)) as u32
}

/// The number that stands for a name in the store's keys. Stored rows depend on it, so it must never change.
pub(crate) fn hash_name(name: &str) -> u64 {
    u64::from_str_radix(&kaon_runtime::tls::fingerprint(name)[..16], 16).expect("a fingerprint is hex")
}
