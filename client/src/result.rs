//! A task's result, and the fixed words for it.

use std::sync::Arc;

use kaon_schema::{JobId, Outcome, Report, Row, TaskState, lines_of_batch};

/// The one result of a task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskResult {
    /// Its job.
    pub job: JobId,
    /// Among a graph's results: the name of the step, whose id `job` is.
    pub step: Option<Arc<str>>,
    /// Its input, in a job that has inputs. That may be a [batch](crate::is_batch), or the description of a block.
    pub input: Option<Vec<u8>>,
    /// Whether that is a [`Row`].
    pub has_named_input: bool,
    /// Where its last attempt ran.
    pub agent: Option<Arc<str>>,
    /// Its last attempt. The output in it follows that attempt's [chunks](crate::Event::Output).
    pub report: Report,
    /// Why some of its stored output is missing, if any is.
    pub lacks: Option<String>,
}

impl TaskResult {
    /// How it ended.
    pub fn state(&self) -> TaskState {
        self.report.state()
    }

    /// Its input's fields, in a job with named inputs.
    pub fn row(&self) -> Option<Row<'_>> {
        Row::parse(self.input.as_deref().filter(|_| self.has_named_input)?).ok()
    }

    /// Its input for a person: the line, a batch's lines or a row's values with spaces between them, or a block's place, as
    /// in `bytes 0-99`.
    pub fn input_words(&self) -> Option<Vec<u8>> {
        self.input.as_deref().map(|input| Self::words_of(input, self.row()))
    }

    pub(crate) fn words_of(input: &[u8], row: Option<Row<'_>>) -> Vec<u8> {
        if let Some(place) = row.as_ref().and_then(|_| crate::spec::place_of_block(input)) {
            return format!("bytes {}-{}", place.start(), place.end()).into_bytes();
        }
        let values =
            |row: Row<'_>| Vec::from_iter(row.fields().map(|(_, value)| value)).join(" ").into_bytes();
        let lines = |input: &[u8]| Vec::from_iter(lines_of_batch(input)).join(&b' ');
        row.map(values).unwrap_or_else(|| lines(input))
    }

    /// For a task of a [warm](crate::TaskSpec::warm) job that was started cold: why it was.
    pub fn cold_start(&self) -> Option<&str> {
        let has_run = matches!(self.report.outcome, Outcome::Exited | Outcome::Signaled);
        Some(&*self.report.message).filter(|why| has_run && !why.is_empty())
    }

    /// A stable word for why it did not succeed.
    pub fn reason(&self) -> Option<&'static str> {
        (!self.report.succeeded()).then(|| Self::reason_for(self.report.outcome))
    }

    /// The [reason](Self::reason) of a task that ended so, and did not succeed.
    pub fn reason_for(outcome: Outcome) -> &'static str {
        match outcome {
            Outcome::Exited => "nonzero_exit",
            Outcome::Signaled => "signaled",
            Outcome::TimedOut => "timeout",
            Outcome::Canceled => "canceled",
            Outcome::Lost => "agent_lost",
            Outcome::Skipped => "max_failures",
            Outcome::CommandNotFound => "command_not_found",
            Outcome::NotExecutable => "not_executable",
            Outcome::BadDirectory => "bad_directory",
            Outcome::SpawnFailed => "spawn_failed",
            Outcome::Crashed => "executor_crashed",
            Outcome::OutOfMemory => "out_of_memory",
            Outcome::Evicted => "evicted",
            Outcome::BadContainer => "bad_container",
            Outcome::Blocked => "dependency_failed",
            Outcome::BadFile => "bad_file",
        }
    }

    /// A sentence on why it did not succeed.
    pub fn message(&self) -> Option<String> {
        (!self.report.succeeded()).then(|| self.report.sentence())
    }

    /// The signal that ended it, such as `SIGSEGV`.
    pub fn signal_name(&self) -> Option<String> {
        self.report.signal.map(kaon_schema::signal_name)
    }
}
