//! The byte stream: a preamble, then frames of a little-endian `u32` length and a FlatBuffer.

use flatbuffers::{FlatBufferBuilder, InvalidFlatbuffer, VerifierOptions};
use serde::{Deserialize, Serialize};

use crate::message::Hello;
use crate::{Message, batch, generated, limits};

/// The version of the protocol that this build speaks.
pub const VERSION: u32 = 1;

const LENGTH_BYTES: usize = 4;

/// Why bytes from a peer are refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum FrameError {
    #[error("it does not speak kaon's protocol")]
    NotKaon,
    #[error("it speaks protocol version {0}, and this side speaks {VERSION}; upgrade the older of the two")]
    Version(u32),
    #[error("it sent an oversized frame of {bytes} bytes; the limit is {limit}")]
    TooLarge { bytes: usize, limit: usize },
    #[error("it sent a malformed frame: {}", .0.to_string().lines().next().unwrap_or_default())]
    Malformed(#[from] InvalidFlatbuffer),
    #[error("it sent a message without its {0}")]
    Missing(&'static str),
    #[error("it sent a value that makes no sense: {0}")]
    Invalid(&'static str),
    #[error("it sent an unknown {0}, number {1}")]
    Unknown(&'static str, u8),
}

/// The first bytes of a connection, before TLS. They let one port serve every shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preamble {
    /// The shard that the dialer wants, modulo the number of shards.
    pub shard: u32,
}

impl Preamble {
    /// Its length on the wire.
    pub const BYTES: usize = 8;
    /// This in place of a shard's number reaches an agent's store of values.
    pub const VALUE_STORE: u32 = u32::MAX;
    const MAGIC: [u8; 4] = *b"KAON";

    /// Its bytes on the wire.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let ([k, a, o, n], [s0, s1, s2, s3]) = (Self::MAGIC, self.shard.to_le_bytes());
        [k, a, o, n, s0, s1, s2, s3]
    }

    /// Reads the bytes that have come so far. `None` means that more are needed.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, FrameError> {
        if !bytes.iter().zip(&Self::MAGIC).all(|(got, wanted)| got == wanted) {
            return Err(FrameError::NotKaon);
        }
        let shard = bytes.get(Self::MAGIC.len()..).and_then(<[u8]>::first_chunk);
        Ok(shard.map(|&shard| Self { shard: u32::from_le_bytes(shard) }))
    }
}

/// The version to speak with the sender of `hello`, if there is one that both know.
pub fn settle_version(hello: &Hello) -> Option<u32> {
    (hello.oldest_version..=hello.version).contains(&VERSION).then_some(VERSION)
}

/// Turns messages into frames, reusing its memory.
#[derive(Default)]
pub struct Encoder(FlatBufferBuilder<'static>);

impl Encoder {
    /// Appends the frame of `message` to `out`.
    pub fn encode(&mut self, message: &Message, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&[0; LENGTH_BYTES]);
        if !batch::encode(message, out) {
            self.0.reset();
            let frame = message.build(&mut self.0);
            self.0.finish_minimal(frame);
            out.extend_from_slice(self.0.finished_data());
        }
        let length = (out.len() - start - LENGTH_BYTES) as u32;
        out[start..][..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    }
}

/// The frame of one message.
pub fn encode(message: &Message) -> Vec<u8> {
    let mut frame = Vec::new();
    Encoder::default().encode(message, &mut frame);
    frame
}

/// Verifies and reads a frame that an [`Inbox`] gave.
pub fn decode(frame: &[u8]) -> Result<Message, FrameError> {
    let body = frame.get(LENGTH_BYTES..).unwrap_or_default();
    batch::decode(body).map_or_else(|| verify_and_read(body), Ok)
}

/// Offsets may point to one place many times, so a small frame could otherwise unpack to gigabytes. Honest frames share
/// only vtables.
pub(crate) fn max_apparent_size(body: &[u8]) -> usize {
    1024 + 8 * body.len()
}

pub(crate) fn verify_and_read(body: &[u8]) -> Result<Message, FrameError> {
    let options =
        VerifierOptions { max_apparent_size: max_apparent_size(body), ..VerifierOptions::default() };
    Message::read(generated::root_as_frame_with_opts(&options, body)?)
}

/// Cuts a stream of bytes into frames.
#[derive(Default, Serialize, Deserialize)]
pub struct Inbox {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    consumed: usize,
}

impl Inbox {
    /// Adds bytes from the peer.
    pub fn extend(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.consumed));
        if self.bytes.is_empty() {
            self.bytes.shrink_to(limits::BATCH_BYTES);
        }
        self.bytes.extend_from_slice(bytes);
    }

    /// What has not been taken, for a peer that speaks something other than frames.
    pub fn waiting(&self) -> &[u8] {
        &self.bytes[self.consumed..]
    }

    /// Takes that many of [those](Self::waiting).
    pub fn consume(&mut self, count: usize) {
        self.consumed = self.bytes.len().min(self.consumed + count);
    }

    /// The next whole frame, with its length. One of over `limit` bytes is refused before it has arrived.
    pub fn next_frame(&mut self, limit: usize) -> Result<Option<&[u8]>, FrameError> {
        let waiting = &self.bytes[self.consumed..];
        let Some(&length) = waiting.first_chunk() else { return Ok(None) };
        let bytes = u32::from_le_bytes(length) as usize;
        if bytes > limit {
            return Err(FrameError::TooLarge { bytes, limit });
        }
        let frame = waiting.get(..LENGTH_BYTES + bytes);
        self.consumed += frame.map_or(0, <[u8]>::len);
        Ok(frame)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::message::{Assign, Reports, Returned};
    use crate::{ClaimId, Filler, LeaseId, Outcome, Report, Template, Word};

    fn bytes() -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(any::<u8>(), 0..40)
    }

    fn message() -> impl Strategy<Value = Message> {
        let report = (any::<u64>(), any::<Option<u8>>(), ".{0,9}", bytes()).prop_map(
            |(index, exit_code, message, stdout)| Report {
                index,
                outcome: Outcome::TimedOut,
                exit_code,
                message,
                stdout,
                ..Report::default()
            },
        );
        prop_oneof![
            prop::collection::vec(report, 0..5).prop_map(|reports| Reports {
                lease: LeaseId(7),
                claim: ClaimId(1),
                reports,
                durable: true
            }
            .into()),
            any::<Vec<u64>>()
                .prop_map(|indexes| Returned { lease: LeaseId(8), claim: ClaimId(2), indexes }.into()),
            (bytes(), any::<Option<u64>>()).prop_map(|(text, timeout_us)| {
                let mut word = Word::literal(text);
                word.push_hole(Filler::Input);
                let template = Arc::new(Template { argv: vec![word], timeout_us, ..Template::default() });
                Assign { template, ..Assign::default() }.into()
            }),
        ]
    }

    fn encoded(messages: &[Message]) -> Vec<u8> {
        let (mut encoder, mut stream) = (Encoder::default(), Vec::new());
        messages.iter().for_each(|message| encoder.encode(message, &mut stream));
        stream
    }

    proptest! {
        #[test]
        fn messages_survive_any_cutting_of_the_stream(sent in prop::collection::vec(message(), 0..6), cut in 1..99usize) {
            let (mut inbox, mut received) = (Inbox::default(), Vec::new());
            for piece in encoded(&sent).chunks(cut) {
                inbox.extend(piece);
                while let Some(frame) = inbox.next_frame(limits::FRAME_BYTES).unwrap() {
                    received.push(decode(frame).unwrap());
                }
            }
            prop_assert_eq!(received, sent);
        }

        #[test]
        fn a_damaged_frame_is_refused_or_reads_as_some_message(sent in message(), damage: Vec<(usize, u8)>) {
            let mut frame = encoded(&[sent]);
            for (at, byte) in damage.into_iter().take(3) {
                let at = at % frame.len();
                frame[at] = byte;
            }
            if let Ok(message) = decode(&frame) {
                prop_assert_eq!(decode(&encoded(std::slice::from_ref(&message))).unwrap(), message);
            }
        }
    }

    #[test]
    fn the_largest_template_fits_in_a_frame() {
        let mut holed = Word::literal("x");
        holed.push_hole(Filler::Input);
        for (word, size) in [(Word::literal("x"), 10), (Word::default(), 9), (holed, 19)] {
            let mut argv = vec![word; limits::TEMPLATE_BYTES / size - 3];
            argv[0] = Word::literal("x");
            let template = Arc::new(Template { argv, ..Template::default() });
            template.check().unwrap();
            let frame = encoded(&[Assign { template, ..Assign::default() }.into()]);
            assert!(frame.len() + 48 * limits::RANGES < limits::FRAME_BYTES, "{}", frame.len());
            decode(&frame).unwrap();
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_length_alone() {
        let mut inbox = Inbox::default();
        inbox.extend(&101u32.to_le_bytes());
        assert!(matches!(inbox.next_frame(101), Ok(None)));
        assert!(matches!(inbox.next_frame(100), Err(FrameError::TooLarge { bytes: 101, limit: 100 })));
    }
}
