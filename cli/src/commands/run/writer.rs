//! Writes to stdout and stderr on a thread of its own, so that a slow reader doesn't keep running tasks from ending.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;

use kaon_client::{Remote, Stream};

use super::progress::{self, Standing};
use super::remotes::Remotes;
use super::spool::{Held, Spool};
use crate::failure::Failure;
use crate::output::sink::Sink;
use crate::output::tag::Tagger;

/// With this much unwritten, no more tasks should start.
const BEHIND_BYTES: u64 = 8 << 20;
/// What an item counts for, beside its output.
const ITEM_BYTES: u64 = 1 << 10;

pub enum Item {
    Output(Stream, Held),
    /// The stdout and the stderr of one task.
    Tagged(Tagger, [Held; 2]),
    /// A line of kaon's own.
    Words(String),
    Progress(Standing),
}

impl Item {
    fn bytes(&self) -> u64 {
        ITEM_BYTES
            + match self {
                Self::Output(_, held) => held.bytes,
                Self::Tagged(_, [stdout, stderr]) => stdout.bytes + stderr.bytes,
                Self::Words(_) | Self::Progress(_) => 0,
            }
    }
}

/// What other threads may know of the writing.
#[derive(Default)]
pub struct State {
    unwritten_bytes: AtomicU64,
    pub has_written_stdout: AtomicBool,
    pub has_failed: AtomicBool,
}

pub struct Writer {
    batch: Vec<Item>,
    batches: SyncSender<Vec<Item>>,
    pub state: Arc<State>,
    thread: JoinHandle<Result<(), Failure>>,
}

impl Writer {
    /// Beyond `most_batches` unwritten ones, a flush waits. `runs` are woken when the writer catches up, or fails.
    pub fn start(spool: Spool, most_batches: usize, runs: Remotes) -> io::Result<Self> {
        let ((batches, arrivals), state) = (mpsc::sync_channel(most_batches), Arc::new(State::default()));
        let shared = state.clone();
        let thread = std::thread::Builder::new().name("kaon-writer".into()).spawn(move || {
            write(&arrivals, &spool, &shared, &runs).inspect_err(|_| {
                shared.has_failed.store(true, Ordering::Release);
                runs.each(Remote::wake);
            })
        })?;
        Ok(Self { batch: Vec::new(), batches, state, thread })
    }

    pub fn push(&mut self, item: Item) {
        if !matches!(&item, Item::Output(_, held) if held.bytes == 0) {
            self.state.unwritten_bytes.fetch_add(item.bytes(), Ordering::AcqRel);
            self.batch.push(item);
        }
    }

    pub fn say(&mut self, words: impl Into<String>) {
        self.push(Item::Words(words.into()));
    }

    pub fn flush(&mut self) {
        if !self.batch.is_empty() {
            // If the thread has failed, `finish` says why.
            let _ = self.batches.send(std::mem::take(&mut self.batch));
        }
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
    arrivals: &Receiver<Vec<Item>>,
    spool: &Spool,
    state: &State,
    runs: &Remotes,
) -> Result<(), Failure> {
    let mut sink = Sink::new();
    for batch in arrivals {
        for item in batch {
            let bytes = item.bytes();
            match item {
                Item::Output(stream, held) => spool.drain(held, |piece| sink.write(stream, piece))?,
                Item::Tagged(mut tagger, [stdout, stderr]) => {
                    for (stream, held) in [(Stream::Stdout, stdout), (Stream::Stderr, stderr)] {
                        spool.drain(held, |piece| tagger.write(stream, piece, &mut sink))?;
                        tagger.end_lines(&mut sink)?;
                    }
                }
                Item::Words(words) => sink.remark(&words)?,
                Item::Progress(standing) => sink.flush().map(|()| progress::draw(&standing, &mut sink))?,
            }
            let before = state.unwritten_bytes.fetch_sub(bytes, Ordering::AcqRel);
            if (before - bytes..before).contains(&(BEHIND_BYTES - 1)) {
                runs.each(Remote::wake);
            }
        }
        sink.flush()?;
        state.has_written_stdout.store(sink.has_written_stdout, Ordering::Relaxed);
    }
    Ok(())
}
