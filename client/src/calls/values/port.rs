//! Where a handle's requests go: to this process's own driver, or to the client of the pool that this call is in.

use std::sync::Arc;
use std::time::Duration;

use kaon_schema::message::Endpoint;
use kaon_values::wire::{PoolRequest, StoreKey};

use super::arguments::LargeArguments;
use super::{NestedPort, OwnPort};
use crate::CallError;
use crate::stores::{Stores, ValueBytes};

/// A value that has ended.
pub(crate) enum FoundValue {
    Inline(Vec<u8>),
    /// With the agents that have it, each with the way to its store.
    Stored(StoreKey, Vec<(u64, Endpoint)>),
}

#[derive(Clone)]
pub(crate) enum PoolPort {
    Own(Arc<OwnPort>),
    Nested(Arc<NestedPort>),
}

impl PoolPort {
    /// Picks the first of `count` new indexes, and sends the request that `make` gives for it.
    #[inline]
    pub fn add(&self, count: u32, make: impl FnOnce(u64) -> PoolRequest) -> Result<u64, CallError> {
        match self {
            Self::Own(port) => port.add(count, make),
            Self::Nested(port) => port.add(count, make),
        }
    }

    /// Sends a request that adds nothing. It never waits for the pool, and does nothing once that is over.
    pub fn tell(&self, request: PoolRequest) {
        match self {
            Self::Own(port) => port.tell(request),
            Self::Nested(port) => port.tell(request),
        }
    }

    /// Adds a value that is too large to go inline. Returns its index, and this process's own copy.
    pub fn put_large(&self, parts: &[&[u8]]) -> Result<(u64, Arc<ValueBytes>), CallError> {
        match self {
            Self::Own(port) => port.put_large(parts),
            Self::Nested(port) => port.put_large(parts),
        }
    }

    /// Waits for a value, and has it computed again if it was lost. Gives none if the time is up first.
    pub fn find(&self, index: u64, time: Duration) -> Option<Result<FoundValue, CallError>> {
        match self {
            Self::Own(port) => port.find(index, time),
            Self::Nested(port) => port.find(index, time),
        }
    }

    pub fn cancel(&self, index: u64, force: bool) -> bool {
        match self {
            Self::Own(port) => !port.cancel(&[index], force).is_empty(),
            Self::Nested(port) => port.cancel(index, force),
        }
    }

    pub fn stores(&self) -> &Stores {
        match self {
            Self::Own(port) => &port.stores,
            Self::Nested(port) => &port.stores,
        }
    }

    pub fn arguments(&self) -> &LargeArguments {
        match self {
            Self::Own(port) => &port.arguments,
            Self::Nested(port) => &port.arguments,
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Own(one), Self::Own(other)) => Arc::ptr_eq(one, other),
            (Self::Nested(one), Self::Nested(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }
}
