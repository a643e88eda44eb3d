//! One lease's queue of calls, and how they get to its executors. It has no socket and no clock.
//!
//! The queue runs in the client if that is on the executors' host, and else in the agent's shard. Either way it takes a
//! dispatcher's tasks, and gives back reports and returned tasks.
//!
//! | Module | Job |
//! |---|---|
//! | `queue` | Which executor gets which call, and which call is blamed for an executor's end |
//! | `rings` | An executor that shares a pair of rings with the queue |
//! | `batches` | An executor in another language, which gets one batch at a time on its socket |
//! | `answer` | An answer in a ring |

mod answer;
mod batches;
mod queue;
mod rings;

#[cfg(test)]
mod tests;

pub use answer::{AnswerKind, RingAnswer};
pub use batches::OutOfOrder;
pub use queue::{CallQueue, QueueEffect};
