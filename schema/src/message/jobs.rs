//! The messages that submit a job, and those between an attached one and its client.

use std::sync::Arc;

use super::{AgentInfo, Detach, Reason, Resumption};
use crate::pack::table;
use crate::{Chunk, JobId, Outcome, Policy, Range, Report, Template};

table! {
    /// Starts a job. If `streamed`, its tasks follow in [`Inputs`].
    /// No more than `horizon` tasks are issued until a [`Credit`] moves it.
    Submit, SubmitArgs {
        template: Arc<Template>,
        policy: Policy,
        ranges: Vec<Range>,
        streamed: bool,
        horizon: Option<u64>,
        detach: Option<Detach>,
        /// A random number that only this job has. If it is not 0, the client answers [`Checkpoint`](super::Checkpoint)s,
        /// and may resume the job at a later master.
        run_key: u64,
        resumption: Option<Resumption>,
        /// What listings call an attached job.
        name: String,
        /// The beginning of the command as it was typed, for display. If empty, the template's is shown.
        command: String,
    }
}

table! {
    /// Answers the oldest unanswered [`Submit`].
    Accepted, AcceptedArgs {
        job: JobId,
    }
}

table! {
    /// One task's input.
    Input, InputArgs {
        bytes: Vec<u8>,
        /// In an attached job: why its task has no output file. The task fails with this message, and goes to no agent.
        refusal: String,
    }
}

table! {
    /// More tasks for a streamed job.
    Inputs, InputsArgs {
        job: JobId,
        inputs: Vec<Input>,
        last: bool,
    }
}

table! {
    /// The client has consumed this many more bytes of output and results.
    Credit, CreditArgs {
        job: JobId,
        bytes: u64,
        horizon: Option<u64>,
    }
}

table! {
    /// Ends a job early.
    Cancel, CancelArgs {
        job: JobId,
    }
}

table! {
    /// Output of a job's running task.
    JobOutput, JobOutputArgs {
        job: JobId,
        chunk: Chunk,
    }
}

table! {
    /// Final results. Every task that was issued gets exactly one.
    Results, ResultsArgs {
        job: JobId,
        agent: String,
        reports: Vec<Report>,
    }
}

table! {
    /// No agent can fit the job's tasks, so it waits. `nearest` is absent if none is up that meets its conditions.
    Unfit, UnfitArgs {
        job: JobId,
        nearest: Option<AgentInfo>,
        reason: Reason,
    }
}

table! {
    /// Something about a job that its user should hear.
    Notice, NoticeArgs {
        job: JobId,
        message: String,
    }
}

table! {
    /// A job's last message. The tasks after the first `issued` share the outcome `rest`.
    JobEnd, JobEndArgs {
        job: JobId,
        issued: u64,
        rest: Outcome,
        message: String,
    }
}
