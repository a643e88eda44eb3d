//! The stream that takes a client's stdin to its job's one task, and whether that task could get it all again.

use kaon_schema::message::{StreamCredit, StreamData};
use kaon_schema::{BadStreamData, LeaseId, Stdin, StreamWindow};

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
