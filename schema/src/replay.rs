//! One side of a session that outlasts its connection. Each side keeps the frames that it has sent until the other has
//! counted them. On a new connection, each says how many it has had, and the other sends the rest again.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::message::Received;

/// How long a session waits for a new connection.
pub const RESUME_TIME: Duration = Duration::from_secs(3);
/// The peer is told after this many frames.
const ACKNOWLEDGE_FRAMES: u64 = 32;

/// The peer has counted frames that were never sent, or has gone back on its count.
#[derive(Debug, thiserror::Error)]
#[error("it acknowledged frames that it was not sent")]
pub struct BadCount;

/// The frames that one side has sent, and the count of those that it has had.
#[derive(Default, Serialize, Deserialize)]
pub struct ReplayBuffer {
    unacknowledged: VecDeque<Vec<u8>>,
    bytes: usize,
    acknowledged: u64,
    received: u64,
    /// From the end of a connection until the peer's count has come on the next.
    is_suspended: bool,
}

impl ReplayBuffer {
    /// Keeps a frame. Returns it if it may be written now.
    pub fn on_send(&mut self, frame: Vec<u8>) -> Option<&[u8]> {
        self.bytes += frame.len();
        self.unacknowledged.push_back(frame);
        self.unacknowledged.back().filter(|_| !self.is_suspended).map(Vec::as_slice)
    }

    /// Counts a frame from the peer. Returns the count if it is time to send that.
    pub fn on_frame(&mut self) -> Option<Received> {
        self.received += 1;
        self.received.is_multiple_of(ACKNOWLEDGE_FRAMES).then(|| self.count())
    }

    /// What a new connection starts with.
    pub fn count(&self) -> Received {
        Received { frames: self.received, is_last: false }
    }

    /// The connection has ended.
    pub fn suspend(&mut self) {
        self.is_suspended = true;
    }

    /// Takes the peer's count. Returns the frames to write again, if it is the first on a new connection.
    pub fn on_count(&mut self, count: &Received) -> Result<impl Iterator<Item = &[u8]>, BadCount> {
        let newly = count.frames.checked_sub(self.acknowledged).ok_or(BadCount)?;
        if newly > self.unacknowledged.len() as u64 {
            return Err(BadCount);
        }
        self.bytes -= self.unacknowledged.drain(..newly as usize).map(|frame| frame.len()).sum::<usize>();
        self.acknowledged = count.frames;
        let again = if std::mem::take(&mut self.is_suspended) { usize::MAX } else { 0 };
        Ok(self.unacknowledged.iter().take(again).map(Vec::as_slice))
    }

    /// The bytes that it keeps.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_frame_arrives_once_and_in_order_however_often_the_connection_breaks(steps in prop::collection::vec(0..10u8, 0..400)) {
            let (mut sender, mut receiver) = (ReplayBuffer::default(), ReplayBuffer::default());
            let (mut on_wire, mut counts, mut arrived) = (VecDeque::new(), VecDeque::new(), Vec::new());
            let mut sent = 0u32;
            for step in steps.into_iter().chain([8; 500]).chain([5; 500]) {
                match step {
                    0..5 => {
                        on_wire.extend(sender.on_send(sent.to_le_bytes().into()).map(<[u8]>::to_vec));
                        sent += 1;
                    }
                    5..8 => {
                        if let Some(frame) = on_wire.pop_front() {
                            arrived.push(u32::from_le_bytes(frame.try_into().unwrap()));
                            counts.extend(receiver.on_frame());
                        }
                    }
                    8 => {
                        if let Some(count) = counts.pop_front() {
                            on_wire.extend(sender.on_count(&count).unwrap().map(<[u8]>::to_vec));
                        }
                    }
                    _ => {
                        sender.suspend();
                        (on_wire, counts) = (VecDeque::new(), VecDeque::from([receiver.count()]));
                    }
                }
            }
            prop_assert!(arrived.into_iter().eq(0..sent));
            let too_many = Received { frames: u64::from(sent) + 1, is_last: false };
            prop_assert!(sender.on_count(&too_many).is_err());
        }
    }
}
