//! Writes to stdout and stderr on a thread of its own, so that a slow reader doesn't keep running tasks from ending.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::thread::{JoinHandle, Thread};
use std::time::Duration;

use kaon_client::{Remote, Stream};

use super::progress::{self, RunProgress};
use super::spool::{Spool, SpooledOutput};
use crate::commands::run::remotes::Remotes;
use crate::failure::Failure;
use crate::output::sink::Sink;
use crate::output::tag::Tagger;

/// Once this much output is unwritten, no more tasks start.
const BEHIND_BYTES: u64 = 8 << 20;
/// What an item adds to the unwritten bytes, besides its output.
const ITEM_BYTES: u64 = 1 << 10;

pub enum WriteItem {
    Output(Stream, SpooledOutput),
    /// The stdout and the stderr of one task.
    Tagged(Tagger, [SpooledOutput; 2]),
    /// A message from kaon itself.
    Message(String),
    Progress(RunProgress),
    /// It is told when all before it has been written.
    Marker(mpsc::Sender<()>),
}

impl WriteItem {
    fn bytes(&self) -> u64 {
        ITEM_BYTES
            + match self {
                Self::Output(_, held) => held.bytes,
                Self::Tagged(_, [stdout, stderr]) => stdout.bytes + stderr.bytes,
                Self::Message(_) | Self::Progress(_) | Self::Marker(_) => 0,
            }
    }
}

/// The writer's state, as other threads see it.
#[derive(Default)]
pub struct WriterState {
    unwritten_bytes: AtomicU64,
    pub has_written_stdout: AtomicBool,
    pub has_failed: AtomicBool,
}

pub struct OutputWriter {
    batch: Vec<WriteItem>,
    batches: SyncSender<Vec<WriteItem>>,
    pub state: Arc<WriterState>,
    thread: JoinHandle<Result<(), Failure>>,
}

impl OutputWriter {
    /// Starts the thread. A flush blocks while `max_batches` batches are unwritten. `runs` are woken when the writer
    /// catches up, or fails.
    pub fn start(spool: Spool, max_batches: usize, runs: Remotes) -> io::Result<Self> {
        let ((batches, arrivals), state) =
            (mpsc::sync_channel(max_batches), Arc::new(WriterState::default()));
        let (shared, sender) = (state.clone(), std::thread::current());
        let thread = std::thread::Builder::new().name("kaon-writer".into()).spawn(move || {
            let written = write(&arrivals, &sender, &spool, &shared, &runs);
            if written.is_err() {
                shared.has_failed.store(true, Ordering::Release);
                runs.each(Remote::wake);
            }
            written
        })?;
        Ok(Self { batch: Vec::new(), batches, state, thread })
    }

    pub fn push(&mut self, item: WriteItem) {
        if !matches!(&item, WriteItem::Output(_, held) if held.bytes == 0) {
            self.state.unwritten_bytes.fetch_add(item.bytes(), Ordering::AcqRel);
            self.batch.push(item);
        }
    }

    pub fn say(&mut self, message: impl Into<String>) {
        self.push(WriteItem::Message(message.into()));
    }

    pub fn flush(&mut self) {
        if !self.batch.is_empty() {
            // If the thread has failed, `finish` says why.
            let _ = self.batches.send(std::mem::take(&mut self.batch));
        }
    }

    /// Flushes if there is room. If not, it waits up to this long for room, and returns false.
    pub fn flush_within(&mut self, time: Duration) -> bool {
        if !self.batch.is_empty()
            && let Err(TrySendError::Full(batch)) = self.batches.try_send(std::mem::take(&mut self.batch))
        {
            self.batch = batch;
            std::thread::park_timeout(time);
        }
        self.batch.is_empty()
    }

    /// Flushes, and waits until all is written, or can't be.
    pub fn drain(&mut self) {
        let (done, has_ended) = mpsc::channel();
        self.push(WriteItem::Marker(done));
        self.flush();
        let _ = has_ended.recv();
    }

    pub fn is_behind(&self) -> bool {
        self.state.unwritten_bytes.load(Ordering::Acquire) >= BEHIND_BYTES
    }

    /// Waits until all is written.
    pub fn finish(mut self) -> Result<(), Failure> {
        self.flush();
        drop(self.batches);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn write(
    arrivals: &Receiver<Vec<WriteItem>>,
    sender: &Thread,
    spool: &Spool,
    state: &WriterState,
    runs: &Remotes,
) -> Result<(), Failure> {
    let mut sink = Sink::new();
    for batch in arrivals {
        sender.unpark();
        for item in batch {
            let bytes = item.bytes();
            match item {
                WriteItem::Output(stream, held) => spool.drain(held, |piece| sink.write(stream, piece))?,
                WriteItem::Tagged(mut tagger, [stdout, stderr]) => {
                    for (stream, held) in [(Stream::Stdout, stdout), (Stream::Stderr, stderr)] {
                        spool.drain(held, |piece| tagger.write(stream, piece, &mut sink))?;
                        tagger.end_lines(&mut sink)?;
                    }
                }
                WriteItem::Message(message) => sink.remark(&message)?,
                WriteItem::Marker(done) => sink.flush().map(|()| _ = done.send(()))?,
                WriteItem::Progress(progress) => {
                    sink.flush().map(|()| progress::draw(&progress, &mut sink))?
                }
            }
            let before = state.unwritten_bytes.fetch_sub(bytes, Ordering::AcqRel);
            let has_caught_up = before >= BEHIND_BYTES && before - bytes < BEHIND_BYTES;
            if has_caught_up {
                runs.each(Remote::wake);
            }
        }
        sink.flush()?;
        state.has_written_stdout.store(sink.has_written_stdout, Ordering::Relaxed);
    }
    Ok(())
}
