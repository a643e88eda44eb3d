//! The messages that let an attached job outlast its master. Its client takes the place that the store has for a detached job.

use crate::pack::table;
use crate::{JobId, LeaseId};

table! {
    /// Where an attached job stood when its master was lost. The ranges of its [`Submit`](super::Submit) are those after
    /// the first `issued` tasks.
    Resumption, ResumptionArgs {
        /// 0 if the job was not accepted.
        job: JobId,
        /// That of the last [`Checkpoint`], or else of the master that was sent the job.
        epoch: u32,
        issued: u64,
        failures: u64,
        /// How much of its stdin the task has read.
        stdin_bytes: u64,
    }
}

table! {
    /// What a client must know of a task that has no result yet, to resume its job.
    TaskRecord, TaskRecordArgs {
        index: u64,
        /// The one that is out, or that comes next.
        attempt: u32,
        retries_used: u32,
        crashes: u32,
        /// Where the attempt was sent, for a task that runs at most once or was adopted.
        lease: LeaseId,
        /// This and the input come only from a client. It is whether that has seen the attempt at work.
        has_started: bool,
        input: Vec<u8>,
    }
}

table! {
    /// From the master: the client is to record these tasks, and to answer the `last` with an empty one, which says that it
    /// has all that came before. From a client that resumes its job: every issued task that has no result.
    Checkpoint, CheckpointArgs {
        job: JobId,
        tasks: Vec<TaskRecord>,
        epoch: u32,
        last: bool,
    }
}

impl Checkpoint {
    /// As many messages as the tasks need.
    pub fn pages(job: JobId, epoch: u32, tasks: impl IntoIterator<Item = TaskRecord>) -> Vec<Self> {
        let (mut pages, mut page, mut bytes) = (Vec::new(), Vec::new(), 0);
        for task in tasks {
            if bytes >= crate::limits::BATCH_BYTES {
                pages.push(Self { job, tasks: std::mem::take(&mut page), epoch, last: false });
                bytes = 0;
            }
            bytes += task.input.len() + crate::limits::RESULT_BYTES as usize;
            page.push(task);
        }
        pages.push(Self { job, tasks: page, epoch, last: true });
        pages
    }
}

table! {
    /// An attached job's client has this many more of the frames that the agent keeps of a lease.
    Delivered, DeliveredArgs {
        run_key: u64,
        lease: LeaseId,
        frames: u64,
        /// Whether nothing more is to be kept of the lease, or with no lease, of the job. Tasks from an earlier session
        /// are then killed.
        is_last: bool,
    }
}
