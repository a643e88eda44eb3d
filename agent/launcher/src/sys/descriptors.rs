//! Counts the descriptors that a launcher keeps open, so that work waits for room instead of failing for lack of it.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Reserved for the launcher's own descriptors, and those that it opens for a moment.
const OWN: usize = 20;
/// Locks and health checks leave these free as well, which is enough for one task.
const FOR_ONE_TASK: usize = 12;
/// Tasks also leave these free, for locks and checks.
const FOR_OTHERS: usize = 16;

static HELD: AtomicUsize = AtomicUsize::new(0);
static LOCKS: AtomicUsize = AtomicUsize::new(0);

/// A descriptor that may stay open for long.
pub(crate) struct CountedFd(OwnedFd);

impl CountedFd {
    /// Moves it out of the low numbers, which are all that a child copies. So a spawn costs the same however many
    /// tasks run.
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        const LOW: i32 = 48;
        const HIGH: i32 = 256;
        let mut fd = fd.into();
        if (LOW..HIGH).contains(&fd.as_raw_fd()) {
            fd = rustix::io::fcntl_dupfd_cloexec(&fd, HIGH).unwrap_or(fd);
        }
        HELD.fetch_add(1, Ordering::Relaxed);
        Self(fd)
    }
}

impl Drop for CountedFd {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Ordering::Relaxed);
    }
}

impl AsFd for CountedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A locked file that keeps an image or a scratch folder for a job, even while its tasks only wait.
pub(crate) struct CountedLock {
    _held: CountedFd,
}

impl CountedLock {
    pub fn new(file: File) -> Self {
        LOCKS.fetch_add(1, Ordering::Relaxed);
        Self { _held: CountedFd::new(file) }
    }
}

impl Drop for CountedLock {
    fn drop(&mut self) {
        LOCKS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What descriptors are wanted for.
#[derive(Clone, Copy)]
pub(crate) enum DescriptorUse {
    /// A task that keeps so many.
    Task(usize),
    Check,
    Lock,
}

/// The launcher's limit on open files.
#[derive(Clone, Copy)]
pub(crate) struct DescriptorBudget(pub usize);

impl DescriptorBudget {
    /// `lent` counts those that are open for children to copy.
    pub fn has_room(self, purpose: DescriptorUse, lent: usize) -> bool {
        let open = HELD.load(Ordering::Relaxed) + lent;
        match purpose {
            DescriptorUse::Task(wanted) => open + wanted + OWN + FOR_ONE_TASK + FOR_OTHERS <= self.0,
            // However low the limit is, waiting gains nothing if only the next task's pipes are open.
            DescriptorUse::Check => open + 2 + OWN + FOR_ONE_TASK <= self.0 || open <= 2,
            // Jobs that wait must leave room for their tasks to run.
            DescriptorUse::Lock => {
                LOCKS.load(Ordering::Relaxed) < self.0 / 3 && self.has_room(DescriptorUse::Check, lent)
            }
        }
    }

    /// Whether a task could have so many if it were the only one.
    pub fn could_ever_give(self, wanted: usize) -> bool {
        wanted + OWN <= self.0
    }
}
