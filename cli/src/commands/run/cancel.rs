//! Cancels a run on Ctrl-C, or when the reader of stdout goes away. It has a thread of its own.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use kaon_client::Remote;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::print::writer::WriterState;
use super::remotes::Remotes;
use crate::failure::status;

/// How long a canceled job has to end, on top of its `--kill-grace`. After that, or a second Ctrl-C, the process
/// exits.
const CANCEL_GRACE: Duration = Duration::from_secs(3);
/// How long a job has to end by itself after the reader has gone. Often it has nothing more to print.
const READER_GRACE: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

pub struct Canceler {
    writer: Arc<WriterState>,
    kill_grace: Duration,
    /// The exit status for why the job was canceled, or 0.
    canceled: AtomicU8,
}

impl Canceler {
    pub fn new(writer: Arc<WriterState>, kill_grace: Duration) -> Arc<Self> {
        Arc::new(Self { writer, kill_grace, canceled: AtomicU8::new(0) })
    }

    /// Starts the thread. Before this, Ctrl-C simply ends the process.
    pub fn start(self: Arc<Self>, runs: Remotes) -> io::Result<()> {
        let (interrupts, on_signal) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(signal_hook::consts::SIGINT, on_signal)?;
        std::thread::Builder::new()
            .name("kaon-watch".into())
            .spawn(move || self.run(interrupts, &runs))
            .map(drop)
    }

    /// The exit status for why the job was canceled, if it was.
    pub fn canceled(&self) -> Option<u8> {
        Some(self.canceled.load(Ordering::Acquire)).filter(|&status| status != 0)
    }

    fn run(&self, mut interrupts: UnixStream, runs: &Remotes) {
        let status = self.wait_for_cause(&interrupts);
        self.canceled.store(status, Ordering::Release);
        runs.each(Remote::cancel);
        let _ = interrupts.set_read_timeout(Some(self.kill_grace + CANCEL_GRACE));
        // Each Ctrl-C writes a byte. The one that caused the cancel is still unread.
        let bytes_to_await = if status == status::INTERRUPTED { 2 } else { 1 };
        let _ = interrupts.read_exact(&mut [0; 2][..bytes_to_await]);
        // The writer may be blocked, so don't wait for it. Closing the connection cancels the job too.
        signal_hook::low_level::exit(status.into());
    }

    fn wait_for_cause(&self, interrupts: &UnixStream) -> u8 {
        let (stdout, mut reader_left) = (io::stdout(), false);
        loop {
            let mut fds = [PollFd::new(interrupts, PollFlags::IN), PollFd::new(&stdout, PollFlags::empty())];
            // A job that prints nothing needs no reader.
            let had_printed = self.writer.has_written_stdout.load(Ordering::Relaxed);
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
