//! Reads the end of a task's output, at a cost that doesn't grow with the output.

use kaon_schema::message::ReadOutput;
use kaon_schema::{Stream, limits};

use super::results::{UNKNOWN, why_missing};
use super::{Jobs, TaskStatus};
use crate::connection::ask;
use crate::{Error, TaskResult};

/// The last bytes of one stream. They are no more than was asked for, nor than [`limits::TAIL_BYTES`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tail {
    /// They begin with a whole character.
    pub bytes: Vec<u8>,
    /// How many bytes come before them.
    pub offset: u64,
    /// Why bytes next to them are lost, if any are.
    pub lacks: Option<String>,
}

impl Tail {
    /// Of a task that is running, as far as it has got.
    pub fn of_running(
        jobs: &mut Jobs,
        task: &TaskStatus,
        stream: Stream,
        most_bytes: usize,
    ) -> Result<Self, Error> {
        let TaskStatus { job, index, attempts: attempt, .. } = *task;
        let request = ReadOutput { job, index, attempt, stream, ..ReadOutput::default() };
        Ok(Self::of_chunks(jobs, request, most_bytes)?.cut(most_bytes))
    }

    /// Of a task that has ended. It asks the master only if the result's report holds too little.
    pub fn of_result(
        jobs: &mut Jobs,
        result: &TaskResult,
        stream: Stream,
        most_bytes: usize,
    ) -> Result<Self, Error> {
        let (job, report) = (result.job, &result.report);
        let (bytes, offset) = match stream {
            Stream::Stdout => (&report.stdout, report.stdout_offset),
            Stream::Stderr => (&report.stderr, report.stderr_offset),
        };
        let mut tail = Self { bytes: bytes.clone(), offset, lacks: result.lacks.clone() };
        if offset > 0 && bytes.len() < most_bytes {
            let (index, attempt) = (report.index, report.attempt);
            let request = ReadOutput { job, index, attempt, stream, ..ReadOutput::default() };
            let earlier = Self::of_chunks(jobs, request, most_bytes - bytes.len())?;
            let is_adjacent = earlier.offset + earlier.bytes.len() as u64 == offset;
            let gap = (!is_adjacent).then(|| why_missing(offset).into());
            tail.lacks = tail.lacks.or(earlier.lacks).or(gap);
            if is_adjacent || bytes.is_empty() || offset == UNKNOWN {
                tail.bytes.splice(..0, earlier.bytes);
                tail.offset = earlier.offset;
            }
        }
        Ok(tail.cut(most_bytes))
    }

    fn of_chunks(jobs: &mut Jobs, request: ReadOutput, most_bytes: usize) -> Result<Self, Error> {
        let page = ask!(jobs, ReadOutput { tail_bytes: Some(most_bytes as u64), ..request }, OutputPage)?;
        Ok(Self {
            offset: page.next.saturating_sub(page.bytes.len() as u64),
            bytes: page.bytes,
            lacks: Some(page.lacks).filter(|why| !why.is_empty()),
        })
    }

    fn cut(mut self, most_bytes: usize) -> Self {
        let mut excess = self.bytes.len().saturating_sub(most_bytes.min(limits::TAIL_BYTES));
        if excess > 0 || self.offset > 0 {
            excess += self.bytes[excess..].iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
        }
        self.bytes.drain(..excess);
        self.offset = self.offset.saturating_add(excess as u64);
        self
    }
}
