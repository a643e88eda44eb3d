//! This process's stdout and stderr. They share one buffer, so what is written to them keeps its order.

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
    /// Whether the last line lacks its newline, on the terminal or file that stderr goes to.
    is_mid_line: bool,
    /// The progress bar that is on the terminal. Dropping it erases it.
    pub bar: Option<ProgressBar>,
}

impl Sink {
    pub fn new() -> Self {
        Self {
            buffer: Vec::new(),
            stream: Stream::Stdout,
            stdout_is_terminal: io::stdout().is_terminal(),
            has_written_stdout: false,
            is_mid_line: false,
            bar: None,
        }
    }

    /// Runs `work` with a new sink, and flushes it even if `work` fails.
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
            self.bar = None;
            self.is_mid_line = last != b'\n';
        }
        self.stream = stream;
        if bytes.len() >= BUFFER_BYTES {
            return self.flush().and_then(|()| self.write_now(bytes));
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    /// A progress bar must not overwrite an unfinished line, or the screen of a pager that reads stdout.
    pub fn has_room_for_bar(&self) -> bool {
        let is_pipe =
            || rustix::fs::fstat(io::stdout()).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_fifo());
        !(self.is_mid_line || (self.has_written_stdout && is_pipe()))
    }

    /// Writes `kaon: TEXT` to stderr. If that fails, the command still succeeds, or a script might repeat a change
    /// that was made.
    pub fn say(&mut self, text: &str) -> Result<(), Failure> {
        self.flush()?;
        let _ = self.remark(text).and_then(|()| self.flush());
        Ok(())
    }

    /// Like [`say`](Self::say), but buffered, and a failure is an error. It is for messages among the output of tasks.
    pub fn remark(&mut self, text: &str) -> Result<(), Failure> {
        let start = if self.is_mid_line { "\n" } else { "" };
        self.write(Stream::Stderr, format!("{start}kaon: {text}\n").as_bytes())
    }

    pub fn flush(&mut self) -> Result<(), Failure> {
        let written = self.write_now(&self.buffer);
        self.buffer.clear();
        written
    }

    fn write_now(&self, bytes: &[u8]) -> Result<(), Failure> {
        let fd =
            if self.stream == Stream::Stdout { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
        write_all(fd, bytes).map_err(|errno| match errno {
            Errno::PIPE => Failure::new(status::READER_LEFT, ""),
            _ => Failure::new(
                status::TASK_FAILED,
                format!("can't write the output: {}", io::Error::from(errno)),
            ),
        })
    }
}

/// Writes `kaon: TEXT` to stderr, for code that has no sink.
pub fn warn(text: &str) {
    let _ = Sink::with(|sink| sink.say(text));
}

/// Prints the whole output of a command, and gives the exit status of success.
pub fn print(text: &str) -> Result<u8, Failure> {
    Sink::with(|sink| sink.write(Stream::Stdout, text.as_bytes()))?;
    Ok(status::SUCCESS)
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

/// Escapes control characters, so that text from a user or a task can't send commands to the terminal.
pub fn escape_control(text: &str) -> String {
    let shown =
        |char: char| if char.is_control() { char.escape_default().collect() } else { String::from(char) };
    text.chars().map(shown).collect()
}
