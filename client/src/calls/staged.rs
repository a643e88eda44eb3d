//! What has been submitted, on its way to the driver.

use kaon_schema::AgentId;
use kaon_values::ClientCopy;
use kaon_values::wire::{CallTarget, PoolRequest, StoreKey};

use super::sequence::ItemRun;
use super::{Blob, CallError};

/// Anything but a plain call.
pub(super) enum StagedRequest {
    /// With the blob that the call names as its context.
    Pool(PoolRequest, Option<Blob>),
    /// A large value that the program has put. The agent's store has it too, if there is one on this host.
    Put(u64, StoreKey, Option<AgentId>, ClientCopy),
    /// A plain call's value gets a handle.
    Track(u64),
    /// The answer of such a call, in case it came before the handle did.
    Answered(u64, Result<Vec<u8>, CallError>),
    Items(ItemRun),
}

#[derive(Default)]
pub(super) struct StagedWork {
    /// The indexes and the envelopes of plain calls.
    pub calls: Vec<(u64, Vec<u8>)>,
    /// The inputs that are too large for those, by their calls' indexes.
    pub large_inputs: Vec<(u64, Blob)>,
    /// Each with the index of the first call that was submitted after it.
    pub requests: Vec<(u64, StagedRequest)>,
    /// Calls and items.
    pub count: u64,
    /// Whether any of it can't wait behind the queue of the pool's own executors.
    pub is_urgent: bool,
}

impl StagedWork {
    pub fn is_empty(&self) -> bool {
        self.count == 0 && self.requests.is_empty()
    }
}

impl StagedRequest {
    /// Whether it is work for the pool's own executors, or only matters once there is some.
    pub fn may_wait(&self) -> bool {
        match self {
            Self::Pool(PoolRequest::Call(_, call), _) => call.target == CallTarget::Pool,
            Self::Items(run) => run.sequence.target == CallTarget::Pool,
            Self::Pool(PoolRequest::Put(..) | PoolRequest::Hold(_) | PoolRequest::Pin(_), _) => true,
            Self::Put(..) | Self::Track(_) => true,
            Self::Pool(..) | Self::Answered(..) => false,
        }
    }
}
