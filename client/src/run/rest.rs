//! The tasks of a job that gave up, which never went to an agent. They all end alike.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use kaon_runtime::Mailbox;
use kaon_schema::message::JobEnd;
use kaon_schema::{Outcome, Range, Report};

use super::input_sender::{InputSender, ReadInput};
use crate::TaskResult;

/// How long a source that may be endless is still read, to account for its inputs.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

/// The results of the tasks that were never issued, in order. There may be very many.
pub struct Rest {
    end: JobEnd,
    ranges: VecDeque<Range>,
    inputs: Option<(InputSender, Mailbox<ReadInput>)>,
    deadline: Instant,
}

impl Rest {
    pub(crate) fn new(
        end: JobEnd,
        ranges: Vec<Range>,
        inputs: Option<(InputSender, Mailbox<ReadInput>)>,
    ) -> Self {
        let mut issued = end.issued;
        let unissued = ranges.into_iter().map(|Range { first, step, count }| {
            let skipped = issued.min(count);
            issued -= skipped;
            Range { first: first + step * skipped, step, count: count - skipped }
        });
        Self { ranges: unissued.collect(), end, inputs, deadline: Instant::now() + READ_TIMEOUT }
    }

    /// How they all end.
    pub fn outcome(&self) -> Outcome {
        self.end.rest
    }

    /// Who canceled the job, in a sentence, if that was not its own client.
    pub fn canceled_by_another(&self) -> Option<&str> {
        Some(&*self.end.message).filter(|message| self.end.rest == Outcome::Canceled && !message.is_empty())
    }

    /// Drops the results that are left, and says how many they were.
    pub fn discard(&mut self) -> u64 {
        self.ranges.drain(..).map(|range| range.count).sum::<u64>() + self.by_ref().fold(0, |sum, _| sum + 1)
    }

    /// Whether some inputs were never read, and so have no result.
    pub fn left_input_unread(&self) -> bool {
        self.inputs.as_ref().is_some_and(|(input_sender, _)| !input_sender.has_ended)
    }

    /// Why the inputs ended early, if they did.
    pub fn take_input_error(&mut self) -> Option<io::Error> {
        self.inputs.as_mut()?.0.error.take()
    }

    fn next_task(&mut self) -> Option<(u64, Option<Vec<u8>>)> {
        let Some((input_sender, mailbox)) = &mut self.inputs else {
            while self.ranges.front()?.count == 0 {
                self.ranges.pop_front();
            }
            return Some((self.ranges.front_mut()?.next()?, None));
        };
        if let Some((index, input)) = input_sender.held.pop_first() {
            return Some((index, Some(input)));
        }
        let time = match self.end.rest {
            Outcome::Canceled => return None,
            _ if input_sender.is_finite => Duration::MAX,
            _ => self.deadline.checked_duration_since(Instant::now())?,
        };
        input_sender.take_unsent(mailbox, time).map(|(index, input)| (index, Some(input)))
    }
}

impl Iterator for Rest {
    type Item = TaskResult;

    fn next(&mut self) -> Option<TaskResult> {
        let (index, input) = self.next_task()?;
        let report =
            Report { index, outcome: self.end.rest, message: self.end.message.clone(), ..Report::default() };
        let has_named_input = self.inputs.as_ref().is_some_and(|(input_sender, _)| input_sender.are_named);
        Some(TaskResult {
            job: self.end.job,
            step: None,
            input,
            has_named_input,
            agent: None,
            report,
            lacks: None,
        })
    }
}
