//! Shared memory between processes on one host: the rings that carry calls and answers, and mappings of values.

mod mapping;
mod memory;
mod rings;
pub mod wake_socket;

pub use self::mapping::FileMapping;
pub use self::memory::SharedMemory;
pub use self::rings::{AnswerFrame, CorruptRing, RunningCall, Words};

/// The end that writes calls and reads answers. It keeps a `T` for each call that has no answer yet.
pub type CallerEnd<T> = rings::CallerEnd<SharedMemory, T>;
/// The executor's end.
pub type CalleeEnd = rings::CalleeEnd<SharedMemory>;
/// The agent's view.
pub type RingMonitor = rings::RingMonitor<SharedMemory>;

/// `CLOCK_MONOTONIC`, which is the same for all processes on a host.
#[inline]
pub fn monotonic_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
