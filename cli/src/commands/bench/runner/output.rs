//! Keeps the end of a command's output, to show if the command fails. It costs a silent command nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::pipe::PipeFlags;

const KEPT_BYTES: usize = 16 << 10;
const READ_BYTES: usize = 64 << 10;
/// A command that writes less never waits for the reader.
const PIPE_BYTES: usize = 1 << 20;

/// One pipe, for the stderr of every run and the stdout of those that are not measured.
pub struct OutputTail {
    pub write_end: OwnedFd,
    tail: Arc<TailReader>,
}

struct TailReader {
    read_end: OwnedFd,
    bytes: Mutex<Vec<u8>>,
}

impl OutputTail {
    pub fn new() -> io::Result<Self> {
        let (read_end, write_end) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&read_end, OFlags::NONBLOCK)?;
        let _ = rustix::pipe::fcntl_setpipe_size(&read_end, PIPE_BYTES);
        let tail = Arc::new(TailReader { read_end, bytes: Mutex::default() });
        let followed = tail.clone();
        std::thread::Builder::new().name("kaon-bench-output".into()).spawn(move || followed.follow())?;
        Ok(Self { write_end, tail })
    }

    /// The end of what was written since the last call.
    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut self.tail.drain())
    }
}

impl TailReader {
    fn follow(&self) {
        // A thread of this class doesn't preempt the command when a write wakes it.
        #[allow(unsafe_code)]
        // SAFETY: the parameters are integers, and outlive the call.
        unsafe {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed())
        };
        let mut ready = [PollFd::new(&self.read_end, PollFlags::IN)];
        while !ready[0].revents().contains(PollFlags::HUP) {
            let _ = poll(&mut ready, None);
            drop(self.drain());
        }
    }

    /// Reads one pipeful at most, since a process that was left behind may write for ever.
    fn drain(&self) -> MutexGuard<'_, Vec<u8>> {
        let mut bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..PIPE_BYTES / READ_BYTES {
            bytes.reserve(READ_BYTES);
            let Ok(1..) = rustix::io::read(&self.read_end, rustix::buffer::spare_capacity(&mut bytes)) else {
                break;
            };
            let excess = bytes.len().saturating_sub(KEPT_BYTES);
            bytes.drain(..excess);
        }
        bytes
    }
}
