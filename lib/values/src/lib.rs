//! What a pool's client knows of its values, and of the calls that make and use them. It has no I/O and no clock.
//!
//! The client owns every value of its pool. It counts the references, knows which agents have a copy, and keeps the call
//! that made it, so that a lost value can be computed again. The master hears nothing of values.
//!
//! | Module | Job |
//! |---|---|
//! | `table` | When a call is ready, what its end means for others, and when a value is freed or computed again |
//! | `entries` | What the table keeps for each value and each call |
//! | `pages` | A compact map from indexes to those |
//! | `actor` | The order of one actor's calls |
//! | `wire` | What a client and its executors say about values, inside envelopes |
//! | `error` | Why a call has no value |

mod actor;
mod entries;
mod error;
mod pages;
mod table;
pub mod wire;

#[cfg(test)]
mod tests;

pub use actor::ActorQueue;
pub use entries::{Attachment, ClientCopy};
pub use error::{CallError, too_large};
pub use table::{StartedCall, ValueEffect, ValueTable};
