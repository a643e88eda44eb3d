//! An answer in a ring. It is much smaller than a `Report`, which only the calls that need one get.

use kaon_schema::{Outcome, Report};
use serde::{Deserialize, Serialize};

/// The most of a refusal's reason that is kept.
const REASON_BYTES: usize = 1024;

/// How a call ended, as its executor says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AnswerKind {
    /// It returned.
    Value,
    /// It gave an error.
    Error,
    /// This agent lacks something that it needs.
    Refusal,
}

impl AnswerKind {
    pub(crate) fn from_byte(byte: u8) -> Self {
        [Self::Value, Self::Refusal].into_iter().find(|kind| *kind as u8 == byte).unwrap_or(Self::Error)
    }
}

/// An answer, with the call that it is for.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct RingAnswer {
    pub index: u64,
    pub attempt: u32,
    pub kind: AnswerKind,
    pub run_ns: u64,
    /// An envelope. In a refusal, the reason and its `u16` length follow.
    pub bytes: Vec<u8>,
}

impl RingAnswer {
    /// Makes an envelope into the bytes of a refusal.
    pub fn append_reason(envelope: &mut Vec<u8>, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(REASON_BYTES)];
        envelope.extend_from_slice(reason.as_bytes());
        envelope.extend_from_slice(&(reason.len() as u16).to_le_bytes());
    }

    /// What an executor on a socket would have sent.
    pub fn into_report(self) -> Report {
        let Self { index, attempt, kind, run_ns, bytes: mut value } = self;
        let report = Report { index, attempt, run_us: run_ns / 1000, ..Report::default() };
        if kind != AnswerKind::Refusal {
            return Report { exit_code: Some((kind == AnswerKind::Error).into()), value, ..report };
        }
        let length = value.last_chunk().map_or(0, |length| u16::from_le_bytes(*length));
        value.truncate(value.len().saturating_sub(2));
        let reason = value.split_off(value.len().saturating_sub(length.into()));
        Report {
            outcome: Outcome::SpawnFailed,
            message: String::from_utf8_lossy(&reason).into(),
            value,
            ..report
        }
    }
}
