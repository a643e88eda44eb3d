//! The two messages of a stream of bytes. [`StreamWindow`](crate::StreamWindow) has their rules.

use crate::pack::table;
use crate::{ClaimId, JobId, LeaseId};

table! {
    /// From a stream's receiver. The first one opens the stream.
    StreamCredit, StreamCreditArgs {
        job: JobId,
        claim: ClaimId,
        lease: LeaseId,
        /// Its number within the lease.
        stream: u64,
        /// How many bytes have been read at the far end.
        consumed: u64,
        /// The offset up to which the sender may go.
        limit: u64,
    }
}

table! {
    /// The next bytes of a stream.
    StreamData, StreamDataArgs {
        job: JobId,
        lease: LeaseId,
        stream: u64,
        offset: u64,
        bytes: Vec<u8>,
        last: bool,
    }
}
