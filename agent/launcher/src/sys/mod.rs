//! What the launcher needs of the kernel, below any idea of a task.

pub(crate) mod descriptors;
pub(crate) mod features;
pub(crate) mod host_lock;
pub mod orphans;
pub(crate) mod seccomp;
pub(crate) mod syscalls;

/// The name of a launcher, and so of each of its children until that execs.
pub(crate) const PROCESS_NAME: &str = "kaon-launcher";
