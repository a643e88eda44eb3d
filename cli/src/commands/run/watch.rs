//! Watches, from a thread of its own, for what ends a run from outside: Ctrl-C, or the reader of stdout leaving.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use kaon_client::Remote;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::remotes::Remotes;
use super::writer;
use crate::failure::status;

/// How long a canceled job has to wind down, beyond its own `--kill-grace`. After that, or a second Ctrl-C, the process just ends.
const WIND_DOWN: Duration = Duration::from_secs(3);
/// How long a job has to end by itself once its reader has left. It has often printed all that it will.
const READER_GRACE: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

pub struct Watch {
    writing: Arc<writer::State>,
    kill_grace: Duration,
    /// The exit status for why the job was canceled, or 0.
    canceled: AtomicU8,
}

impl Watch {
    pub fn new(writing: Arc<writer::State>, kill_grace: Duration) -> Arc<Self> {
        Arc::new(Self { writing, kill_grace, canceled: AtomicU8::new(0) })
    }

    /// Until then, Ctrl-C just ends the process.
    pub fn start(self: Arc<Self>, runs: Remotes) -> io::Result<()> {
        let (interrupts, on_signal) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(signal_hook::consts::SIGINT, on_signal)?;
        std::thread::Builder::new()
            .name("kaon-watch".into())
            .spawn(move || self.watch(interrupts, &runs))
            .map(drop)
    }

    /// The exit status for why the job was canceled, if it was.
    pub fn canceled(&self) -> Option<u8> {
        Some(self.canceled.load(Ordering::Acquire)).filter(|&status| status != 0)
    }

    fn watch(&self, mut interrupts: UnixStream, runs: &Remotes) {
        let status = self.wait_for_cause(&interrupts);
        self.canceled.store(status, Ordering::Release);
        runs.each(Remote::cancel);
        let _ = interrupts.set_read_timeout(Some(self.kill_grace + WIND_DOWN));
        let _ = interrupts.read_exact(&mut [0; 2][..1 + usize::from(status == status::INTERRUPTED)]);
        // The writer may be stuck. Closing the connection cancels the job just as well.
        signal_hook::low_level::exit(status.into());
    }

    fn wait_for_cause(&self, interrupts: &UnixStream) -> u8 {
        let (stdout, mut reader_left) = (io::stdout(), false);
        loop {
            let mut fds = [PollFd::new(interrupts, PollFlags::IN), PollFd::new(&stdout, PollFlags::empty())];
            // A job that prints nothing needs no reader.
            let had_printed = self.writing.has_written_stdout.load(Ordering::Relaxed);
            let ready =
                if reader_left { poll(&mut fds[..1], Some(&READER_GRACE)) } else { poll(&mut fds, None) };
            if !fds[0].revents().is_empty() {
                return status::INTERRUPTED;
            }
            if ready == Ok(0) && had_printed {
                return status::READER_LEFT;
            }
            reader_left |= !fds[1].revents().is_empty();
        }
    }
}
