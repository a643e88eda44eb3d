//! Flow control for a stream of bytes. The sender, the receiver and whoever relays between them each keep a window.

use serde::{Deserialize, Serialize};

use crate::limits;
use crate::message::{StreamCredit, StreamData};

/// How far a stream has got, and how far it may go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamWindow {
    sent: u64,
    consumed: u64,
    limit: u64,
    has_ended: bool,
}

/// Data that breaks a stream's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a stream's data must be in order, within its credit, and not after its last")]
pub struct BadStreamData;

impl StreamWindow {
    /// The limit that a receiver grants. It starts small, because most tasks never read their stdin.
    pub fn limit_after(consumed: u64) -> u64 {
        let ahead = consumed.saturating_mul(4).clamp(limits::STREAM_FIRST_BYTES, limits::STREAM_WINDOW_BYTES);
        consumed.saturating_add(ahead)
    }

    /// The limit for a task's block or files, which are sure to be read. That many streams share one budget.
    pub fn limit_among(streams: usize, consumed: u64) -> u64 {
        let share = limits::TASK_STREAMS_BYTES / streams.max(1) as u64;
        consumed.saturating_add(share.clamp(limits::STREAM_FIRST_BYTES, limits::STREAM_WINDOW_BYTES))
    }

    /// Takes a credit, as far as it can be true: a window never shrinks, and never exceeds its bound.
    pub fn on_credit(&mut self, credit: &StreamCredit) {
        if let Some(sent) = credit.resumes_at {
            let consumed = sent.saturating_sub(limits::STREAM_WINDOW_BYTES);
            *self = Self { sent, consumed, limit: sent, has_ended: credit.has_ended };
        }
        self.consumed = credit.consumed.clamp(self.consumed, self.sent);
        self.limit =
            credit.limit.clamp(self.limit, self.consumed.saturating_add(limits::STREAM_WINDOW_BYTES));
    }

    /// Counts the next data.
    pub fn on_data(&mut self, data: &StreamData) -> Result<(), BadStreamData> {
        if self.has_ended || data.offset != self.sent || data.bytes.len() as u64 > self.room() {
            return Err(BadStreamData);
        }
        self.sent += data.bytes.len() as u64;
        self.has_ended = data.last;
        Ok(())
    }

    /// The offset of the next data.
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// How much has been read at the far end.
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// How much more may be sent now.
    pub fn room(&self) -> u64 {
        self.limit - self.sent
    }

    /// Whether the last data has been sent.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn data(offset: u64, length: usize, last: bool) -> StreamData {
        StreamData { offset, bytes: vec![0; length], last, ..StreamData::default() }
    }

    #[test]
    fn data_is_refused_out_of_order_beyond_the_credit_and_after_the_last() {
        let mut window = StreamWindow::default();
        window.on_credit(&StreamCredit { limit: 10, ..StreamCredit::default() });
        assert_eq!(window.on_data(&data(1, 1, false)), Err(BadStreamData));
        assert_eq!(window.on_data(&data(0, 11, false)), Err(BadStreamData));
        assert_eq!(window.on_data(&data(0, 9, true)), Ok(()));
        assert_eq!(window.on_data(&data(9, 1, false)), Err(BadStreamData));
    }

    proptest! {
        #[test]
        fn no_credit_lets_more_than_a_window_be_on_its_way(steps: Vec<(u64, u64, u16)>) {
            let mut window = StreamWindow::default();
            for (consumed, limit, length) in steps {
                window.on_credit(&StreamCredit { consumed, limit, ..StreamCredit::default() });
                let length = u64::from(length).min(window.room());
                prop_assert!(window.on_data(&data(window.sent(), length as usize, false)).is_ok());
                prop_assert!(window.sent() + window.room() - window.consumed() <= limits::STREAM_WINDOW_BYTES);
            }
        }
    }
}
