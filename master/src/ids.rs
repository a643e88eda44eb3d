//! Ids that every shard can make alone: each counts in strides of the number of shards.

pub(crate) struct Counter {
    next: u64,
    stride: u64,
}

impl Counter {
    pub fn new(shard: u32, shards: u32) -> Self {
        Self { next: u64::from(shard) + 1, stride: shards.into() }
    }

    /// The same, but with ids above this one.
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
