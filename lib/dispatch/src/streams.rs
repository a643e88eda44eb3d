//! The streams from a client to its job's tasks: the stdin of its only task, or each task's own data.

use std::collections::BTreeMap;

use kaon_schema::message::{StreamCredit, StreamData};
use kaon_schema::{BadStreamData, LeaseId, Stdin, StreamWindow};

/// Also knows whether the task could get all its stdin again.
#[derive(Default)]
pub(crate) struct StdinRelay {
    /// That of the task's latest start.
    stream: Option<(LeaseId, u64)>,
    window: StreamWindow,
    replay_bytes: u64,
    /// Whether the client no longer has all that the task has read.
    pub is_spent: bool,
}

impl StdinRelay {
    pub fn new(stdin: &Stdin) -> Self {
        Self {
            replay_bytes: stdin.replay_bytes.unwrap_or(0),
            is_spent: stdin.replay_bytes.is_none(),
            ..Self::default()
        }
    }

    /// Takes what the task has read under earlier masters.
    pub fn on_resumed(&mut self, consumed: u64) {
        self.is_spent |= consumed > self.replay_bytes;
    }

    /// The client lets go of bytes only for a credit that has passed here, so no attempt can start in between.
    pub fn on_credit(&mut self, credit: &StreamCredit) {
        let stream = Some((credit.lease, credit.stream));
        if self.stream != stream {
            self.stream = stream;
            self.window = StreamWindow::default();
        }
        self.window.on_credit(credit);
        self.is_spent |= self.window.consumed() > self.replay_bytes;
    }

    /// Returns whether the data is for the latest start.
    pub fn on_data(&mut self, data: &StreamData) -> Result<bool, BadStreamData> {
        if self.stream != Some((data.lease, data.stream)) {
            return Ok(false);
        }
        self.window.on_data(data).map(|()| true)
    }
}

/// The open streams of blocks or files, each with its task's index.
#[derive(Default)]
pub(crate) struct TaskDataRelay(BTreeMap<(LeaseId, u64), (u64, StreamWindow)>);

impl TaskDataRelay {
    pub fn on_credit(&mut self, credit: &StreamCredit) {
        let key = (credit.lease, credit.stream);
        if credit.opens_stream() {
            self.0.entry(key).or_insert((credit.index, StreamWindow::default()));
        }
        if let Some((_, window)) = self.0.get_mut(&key) {
            window.on_credit(credit);
        }
    }

    /// Returns whether the data is for an open stream.
    pub fn on_data(&mut self, data: &StreamData) -> Result<bool, BadStreamData> {
        let Some((_, window)) = self.0.get_mut(&(data.lease, data.stream)) else { return Ok(false) };
        window.on_data(data)?;
        if data.last {
            self.0.remove(&(data.lease, data.stream));
        }
        Ok(true)
    }

    /// Forgets the streams of tasks that have ended, once those are most of them.
    pub fn prune(&mut self, tasks_out: u64, is_out: impl Fn(LeaseId, u64) -> bool) {
        if self.0.len() as u64 > 2 * tasks_out {
            self.0.retain(|&(lease, _), &mut (index, _)| is_out(lease, index));
        }
    }
}
