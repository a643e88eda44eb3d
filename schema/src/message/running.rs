//! The requests about running tasks, which the master relays to their agent.

use super::Task;
use crate::pack::table;
use crate::{JobId, LeaseId, Report, limits};

table! {
    /// The size of a terminal, in characters.
    #[derive(Copy)]
    TerminalSize, TerminalSizeArgs {
        rows: u32,
        columns: u32,
    }
}

table! {
    /// What an [`Exec`] starts.
    ExecStart, ExecStartArgs {
        /// Its words, each ended by a NUL.
        command: Vec<u8>,
        /// The value of `TERM`, if it gets a terminal.
        term: String,
    }
}

table! {
    /// Starts a command beside a running task or instance, writes its input, or reads its output. Each is safe to repeat.
    Exec, ExecArgs {
        /// A detached job or a service.
        job: JobId,
        index: u64,
        agent: String,
        /// The task's lease. With 0 the agent finds it, and its answer has it.
        lease: LeaseId,
        /// A random number that names the command in every request.
        key: u64,
        start: Option<ExecStart>,
        /// With `start`, the command gets a terminal. Later, that is resized.
        terminal: Option<TerminalSize>,
        input: Vec<u8>,
        /// Where in its stdin `input` starts.
        input_offset: u64,
        ends_input: bool,
        /// Asks for the piece of output of this number, counted from 0. The answer waits a moment for one.
        piece: Option<u64>,
        /// Kills the command if it still runs, and forgets it.
        closes: bool,
        /// The master sets it, and the agent repeats it.
        ticket: u64,
        /// The agent sets it for its launcher.
        task: Option<Task>,
    }
}

table! {
    /// Answers [`Exec`]. A piece is empty if the command has written nothing, and its number is then asked for again.
    ExecState, ExecStateArgs {
        ticket: u64,
        lease: LeaseId,
        /// Why the request can't be served, if it can't.
        error: String,
        /// How much of its stdin has been taken.
        input_bytes: u64,
        /// Whether it takes no more.
        is_input_closed: bool,
        stdout: Vec<u8>,
        stderr: Vec<u8>,
        /// How it ended. This comes after all of its output.
        end: Option<Report>,
    }
}

table! {
    /// Asks an agent what its tasks use now: those of one job or service, or all.
    AskTaskUsage, AskTaskUsageArgs {
        agent: String,
        job: JobId,
        /// The master sets it, and the agent repeats it.
        ticket: u64,
    }
}

table! {
    /// What a running task has used so far.
    #[derive(Copy)]
    TaskUsage, TaskUsageArgs {
        job: JobId,
        index: u64,
        attempt: u32,
        run_us: u64,
        cpu_us: u64,
        /// The resident memory of its processes now, added up.
        rss_bytes: u64,
    }
}

table! {
    /// Answers [`AskTaskUsage`]. It leaves out tasks that have only just started.
    TaskUsages, TaskUsagesArgs {
        tasks: Vec<TaskUsage>,
        ticket: u64,
    }
}

impl ExecStart {
    /// The program and its arguments.
    pub fn words(&self) -> impl Iterator<Item = &[u8]> {
        self.command.strip_suffix(&[0]).unwrap_or(&self.command).split(|&byte| byte == 0)
    }
}

impl Exec {
    /// Refuses one that is past a limit.
    pub fn check(&self) -> Result<(), &'static str> {
        if self.input.len() > limits::EXEC_PIECE_BYTES {
            return Err("a piece of input may have at most 256 KiB");
        }
        match &self.start {
            Some(start) if start.command.len() + start.term.len() > limits::EXEC_PIECE_BYTES => {
                Err("the command is over 256 KiB; pass large data on stdin")
            }
            Some(start) if !start.command.ends_with(&[0]) || start.term.contains('\0') => {
                Err("the command is empty or malformed")
            }
            _ => Ok(()),
        }
    }

    /// The answer that refuses it.
    pub fn refusal(&self, why: impl ToString) -> ExecState {
        ExecState { ticket: self.ticket, lease: self.lease, error: why.to_string(), ..ExecState::default() }
    }

    /// The refusal for a task that isn't running, or a command that its agent no longer knows.
    pub fn not_running(&self) -> ExecState {
        self.refusal(match self.start {
            Some(_) => "it is not running at the moment; try again once it has started",
            None => {
                "the command was killed, because its task has ended or its client was silent for too long"
            }
        })
    }
}
