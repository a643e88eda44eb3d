//! The two messages of a stream of bytes. [`StreamWindow`](crate::StreamWindow) has their rules.

use super::ImageBlob;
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
        /// Whether the stream has the data of the task of `index`, and not the client's stdin.
        is_task_data: bool,
        index: u64,
        /// This and the next two pass only from a launcher to its agent, for a detached job. It is the template's
        /// `task_data`.
        blob: Option<ImageBlob>,
        /// If not 0, the stream has the files that the task of `index` in this job has returned.
        returned_by: JobId,
        /// Whether no more is wanted.
        is_closed: bool,
        /// For a stream that was open under an earlier master: how many bytes its agent has. The sender goes on from there.
        resumes_at: Option<u64>,
        /// With that: whether the agent has the stream's last data.
        has_ended: bool,
    }
}

impl StreamCredit {
    /// Whether it opens a stream of a task's data. A later credit may cross the stream's end.
    pub fn opens_stream(&self) -> bool {
        self.consumed == 0 || self.resumes_at.is_some()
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
        /// With `last`: why the stream has ended early.
        error: String,
    }
}
