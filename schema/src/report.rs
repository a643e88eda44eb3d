//! What comes back from a task: its output, and how it ended.

use crate::limits;
use crate::pack::{choice, table};

choice! {
    /// How an attempt ended.
    Outcome {
        /// The process exited by itself, with any code.
        Exited,
        /// A signal that kaon didn't send ended the process.
        Signaled,
        /// It ran past its timeout.
        TimedOut,
        /// Its job was canceled.
        Canceled,
        /// Its agents were lost, too many times.
        Lost,
        /// Too many other tasks had failed.
        Skipped,
        /// The program doesn't exist.
        CommandNotFound,
        /// The program exists, but the kernel won't run it.
        NotExecutable,
        /// The working directory can't be entered.
        BadDirectory,
        /// The agent couldn't make the process.
        SpawnFailed,
        /// A call's executor ended while it ran.
        Crashed,
        /// It went over its memory limit.
        OutOfMemory,
        /// It was revocable, and had to give way. It runs again, so this is never a result.
        Evicted,
        /// Its image or one of its volumes can't be had, or its agent runs no containers.
        BadContainer,
        /// What it depends on did not succeed.
        Blocked,
        /// Its block or its files didn't reach it, or a file that it had to return didn't come back.
        BadFile,
    }
}

impl Outcome {
    /// Whether an agent tried to start the program, and couldn't.
    pub fn is_launch_failure(self) -> bool {
        matches!(
            self,
            Self::CommandNotFound
                | Self::NotExecutable
                | Self::BadDirectory
                | Self::SpawnFailed
                | Self::BadContainer
        )
    }
}

choice! {
    /// A task's state.
    #[derive(PartialOrd, Ord)]
    #[allow(missing_docs)]
    TaskState { Waiting, Running, Succeeded, Failed, TimedOut, Lost, Canceled, Skipped, }
}

impl TaskState {
    /// The state of a task that did not succeed.
    pub fn after(outcome: Outcome) -> Self {
        match outcome {
            Outcome::TimedOut => Self::TimedOut,
            Outcome::Canceled => Self::Canceled,
            Outcome::Lost => Self::Lost,
            Outcome::Skipped | Outcome::Blocked => Self::Skipped,
            _ => Self::Failed,
        }
    }

    /// Whether the task has its result.
    pub fn is_final(self) -> bool {
        self >= Self::Succeeded
    }

    /// Its name in JSON.
    pub fn word(self) -> &'static str {
        ["waiting", "running", "succeeded", "failed", "timed_out", "lost", "canceled", "skipped"]
            [self as usize]
    }
}

table! {
    /// The end of one attempt.
    Report, ReportArgs {
        index: u64,
        /// Counted from 1, and 0 for a task that never reached an agent.
        attempt: u32,
        outcome: Outcome,
        exit_code: Option<u8>,
        signal: Option<u8>,
        /// What went wrong, where the other fields can't say.
        message: String,
        queued_us: u64,
        /// The agent's `CLOCK_MONOTONIC` when the spawn began.
        spawned_ns: u64,
        run_us: u64,
        cpu_us: u64,
        max_rss_bytes: u64,
        /// What the task wrote after its last [`Chunk`].
        stdout: Vec<u8>,
        /// As `stdout`.
        stderr: Vec<u8>,
        /// What a call returned, in an [`Envelope`](crate::Envelope).
        value: Vec<u8>,
        /// How much of stdout went before, in chunks.
        stdout_offset: u64,
        /// As `stdout_offset`.
        stderr_offset: u64,
        /// From the job's start. With the next five, it is read through [`Self::stages_us`].
        submitted_us: u64,
        /// Each from the stage before.
        leased_us: u64,
        sent_us: u64,
        received_us: u64,
        spawned_us: u64,
        /// An agent gives how long it held the report, and the holder adds the way back.
        reported_us: u64,
        /// With [`Outcome::Lost`]: the agent ended the task on purpose, so the loss doesn't count against the task.
        is_blameless: bool,
        /// Of a call that has several items: the one that was running when its executor ended.
        item: u32,
    }
}

/// The stages that a task goes through, in order.
pub const STAGES: [&str; 7] = ["submitted", "leased", "sent", "received", "spawned", "exited", "reported"];

/// The stages that have a time since the one before, and the sum of those.
pub const SPANS: [&str; 7] = ["leased", "sent", "received", "spawned", "exited", "reported", "total"];

/// The times of the [`SPANS`], from a report's [steps](Report::steps_us).
pub fn spans_us([_, leased, sent, received, spawned, exited, reported]: [u64; 7]) -> [u64; 7] {
    let total = [leased, sent, received, spawned, exited, reported].into_iter().fold(0, u64::saturating_add);
    [leased, sent, received, spawned, exited, reported, total]
}

impl Report {
    /// Whether the task exited with 0.
    pub fn succeeded(&self) -> bool {
        self.outcome == Outcome::Exited && self.exit_code == Some(0)
    }

    /// The state in which it leaves its task, if it is final.
    pub fn state(&self) -> TaskState {
        if self.succeeded() { TaskState::Succeeded } else { TaskState::after(self.outcome) }
    }

    /// A sentence on how it ended.
    pub fn sentence(&self) -> String {
        match self.outcome {
            Outcome::Exited => format!("exited with code {}", self.exit_code.unwrap_or_default()),
            Outcome::Signaled => format!("killed by {}", self.signal.map(signal_name).unwrap_or_default()),
            Outcome::TimedOut => "ran past its timeout".into(),
            Outcome::Canceled if self.message.is_empty() => "the job was canceled".into(),
            _ => self.message.clone(),
        }
    }

    /// How long it took to reach each of the [`STAGES`]: the first from its job's start, and the rest from the one
    /// before. There are none unless its last attempt was traced and came back from an agent.
    pub fn steps_us(&self) -> Option<[u64; STAGES.len()]> {
        let Self { submitted_us, leased_us, sent_us, received_us, spawned_us, run_us, reported_us, .. } =
            *self;
        (received_us > 0).then_some([
            submitted_us,
            leased_us,
            sent_us,
            received_us,
            spawned_us,
            run_us,
            reported_us,
        ])
    }

    /// When it reached each, from its job's start.
    pub fn stages_us(&self) -> Option<[u64; STAGES.len()]> {
        let mut sum = 0u64;
        let mut add = |step| {
            sum = sum.saturating_add(step);
            sum
        };
        self.steps_us().map(|steps| steps.map(&mut add))
    }

    /// The output that it carries.
    pub fn output_bytes(&self) -> u64 {
        (self.stdout.len() + self.stderr.len()) as u64
    }

    /// What it counts for in its job's window. Never less than its encoded size.
    pub fn window_bytes(&self) -> u64 {
        limits::RESULT_BYTES + (self.message.len() + self.value.len()) as u64 + self.output_bytes()
    }
}

choice! {
    /// One of a task's two outputs.
    Stream {
        /// Descriptor 1.
        Stdout,
        /// Descriptor 2.
        Stderr,
    }
}

table! {
    /// Output of an attempt that is still running.
    Chunk, ChunkArgs {
        index: u64,
        attempt: u32,
        stream: Stream,
        bytes: Vec<u8>,
        /// Where in its stream it starts.
        offset: u64,
        /// Whether the bytes are not of `stream`, but of a tar of the files that the task returns.
        is_of_files: bool,
    }
}

impl Chunk {
    /// What it counts for in its lease's and its job's windows.
    pub fn window_bytes(&self) -> u64 {
        limits::RESULT_BYTES + self.bytes.len() as u64
    }
}

/// A signal's name, such as `SIGSEGV`.
pub fn signal_name(signal: u8) -> String {
    signal_hook::low_level::signal_name(signal.into()).map_or_else(|| format!("SIG{signal}"), str::to_owned)
}
