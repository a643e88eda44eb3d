//! Why a call has no value.

use std::sync::Arc;

use kaon_schema::limits;
use serde::{Deserialize, Serialize};

/// Why a call has no value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// Its executor answered with this error.
    #[error("{}", String::from_utf8_lossy(.0))]
    Failed(#[serde(with = "serde_bytes")] Vec<u8>),
    /// It ran past its timeout, and its executor was killed.
    #[error("the call ran past its timeout")]
    TimedOut,
    /// Its executor crashed or couldn't start, or its agents were lost.
    #[error("the call failed: {0}")]
    Broke(Box<str>),
    /// Its input has this many bytes, which is too many.
    #[error("{}", too_large("a call's input", *.0))]
    TooLarge(usize),
    /// It was canceled, or a call that it depends on was.
    #[error("the call was canceled")]
    Canceled,
    /// The pool ended first, for this reason.
    #[error("{0}")]
    Closed(Arc<str>),
    /// A value that was on an agent can't be had, for this reason.
    #[error("a value can't be read: {0}")]
    ValueLost(Box<str>),
    /// Its actor has ended, for this reason. If the actor's first call failed, this also has that call's error.
    #[error("the actor is lost: {0}")]
    ActorLost(Box<str>, Option<Box<CallError>>),
}

/// The message for bytes beyond [`limits::PAYLOAD_BYTES`].
pub fn too_large(what: &str, bytes: usize) -> String {
    let limit = limits::PAYLOAD_BYTES;
    format!(
        "{what} has {bytes} bytes, and the limit is {limit} ({} GiB); split it, or pass it in a file",
        limit >> 30
    )
}
