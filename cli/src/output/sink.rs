//! This process's stdout and stderr, buffered together so that what is written to them keeps its order.

use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;

use indicatif::ProgressBar;
use kaon_client::Stream;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::failure::{Failure, status};

const BUFFER_BYTES: usize = 64 << 10;

pub struct Sink {
    buffer: Vec<u8>,
    /// The stream that the buffer is for.
    stream: Stream,
    stdout_is_terminal: bool,
    pub has_written_stdout: bool,
    /// Whether the last line is open, where stderr goes.
    is_mid_line: bool,
    /// A bar that is on the terminal. Dropping it takes it off.
    pub bar: Option<ProgressBar>,
}

impl Sink {
    pub fn new() -> Self {
        let (buffer, stream, has_written_stdout, is_mid_line, bar) = Default::default();
        Self {
            buffer,
            stream,
            stdout_is_terminal: io::stdout().is_terminal(),
            has_written_stdout,
            is_mid_line,
            bar,
        }
    }

    /// Does a command's work, and then writes what is left, however that ended.
    pub fn with<T>(work: impl FnOnce(&mut Self) -> Result<T, Failure>) -> Result<T, Failure> {
        let mut sink = Self::new();
        let outcome = work(&mut sink);
        sink.flush().and(outcome)
    }

    pub fn write(&mut self, stream: Stream, bytes: &[u8]) -> Result<(), Failure> {
        let Some(&last) = bytes.last() else { return Ok(()) };
        if stream != self.stream || self.buffer.len() >= BUFFER_BYTES {
            self.flush()?;
        }
        self.has_written_stdout |= stream == Stream::Stdout;
        if stream == Stream::Stderr || self.stdout_is_terminal {
            (self.bar, self.is_mid_line) = (None, last != b'\n');
        }
        self.stream = stream;
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    /// Not on a line that is open, nor while another program may be showing what was written to a pipe.
    pub fn has_room_for_bar(&self) -> bool {
        let is_pipe =
            || rustix::fs::fstat(io::stdout()).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_fifo());
        !(self.is_mid_line || (self.has_written_stdout && is_pipe()))
    }

    /// Writes a line of kaon's own to stderr. Its loss fails no command, or a script would make its change again.
    pub fn say(&mut self, text: &str) -> Result<(), Failure> {
        self.flush()?;
        let _ = self.remark(text).and_then(|()| self.flush());
        Ok(())
    }

    /// The same among the output of tasks, where a reader that has left ends the run.
    pub fn remark(&mut self, text: &str) -> Result<(), Failure> {
        let start = if self.is_mid_line { "\n" } else { "" };
        self.write(Stream::Stderr, format!("{start}kaon: {text}\n").as_bytes())
    }

    pub fn flush(&mut self) -> Result<(), Failure> {
        let fd =
            if self.stream == Stream::Stdout { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
        let written = write_all(fd, &self.buffer);
        self.buffer.clear();
        written.map_err(|errno| match errno {
            Errno::PIPE => Failure::new(status::READER_LEFT, ""),
            _ => Failure::new(
                status::TASK_FAILED,
                format!("can't write the output: {}", io::Error::from(errno)),
            ),
        })
    }
}

/// [Says](Sink::say) a line where nothing else is being written.
pub fn warn(text: &str) {
    let _ = Sink::with(|sink| sink.say(text));
}

fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(count) => bytes = &bytes[count..],
            // Another process that shares the descriptor has made it non-blocking.
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// Keeps a user's text from steering the terminal.
pub fn plain(text: &str) -> String {
    let shown =
        |char: char| if char.is_control() { char.escape_default().collect() } else { String::from(char) };
    text.chars().map(shown).collect()
}
