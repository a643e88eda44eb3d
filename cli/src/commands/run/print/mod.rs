//! Prints the output of tasks. A single task's is printed live. Otherwise each task's is printed whole, when it ends
//! or in the order of the inputs.
//!
//! The [`Printer`] decides what to print and when, the [`spool`] holds it until then, and the [`writer`] thread writes
//! it.

mod live;
pub mod progress;
mod spool;
pub mod writer;

use std::iter::{Flatten, Peekable};

use kaon_client::{Chunk, Range, Stream, TaskResult, json};
use rustc_hash::FxHashMap;

use self::live::{LiveStdout, RepeatAction};
use self::spool::{Spool, SpooledOutput};
use self::writer::{OutputWriter, WriteItem};
use super::remotes::Remotes;
use crate::failure::Failure;
use crate::output::tag::Tagger;

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PrintStyle {
    /// As the output arrives.
    Live,
    /// Each task's output in one piece.
    Whole,
    /// Whole lines, as they arrive.
    Lines,
    /// A line of JSON for each task.
    Json,
}

/// What one attempt has written so far.
#[derive(Default)]
struct AttemptOutput {
    attempt: u32,
    streams: [SpooledOutput; 2],
}

/// What is printed along with a task's output.
pub struct Annotations {
    pub tagger: Option<Tagger>,
    /// A line that follows its stderr.
    pub remark: Option<String>,
}

pub struct Printer {
    style: PrintStyle,
    pub writer: OutputWriter,
    spool: Spool,
    running: FxHashMap<u64, AttemptOutput>,
    /// The indexes that are still to be printed, where order is kept.
    order: Option<Peekable<Flatten<std::vec::IntoIter<Range>>>>,
    /// Tasks that wait for their turn, as they will be printed.
    finished: FxHashMap<u64, ([SpooledOutput; 2], Annotations)>,
    /// Whole lines of running tasks, which wait for their task's turn.
    lines: FxHashMap<u64, Vec<WriteItem>>,
    pub printed: u64,
    /// The attempt whose output was last printed live.
    live_attempt: Option<u32>,
    /// For a live task without `--retries`: what it has printed, and the stdout that is held back because it may be a
    /// repeat.
    repeats: Option<(LiveStdout, SpooledOutput)>,
}

impl Printer {
    pub fn new(
        style: PrintStyle,
        has_retries: bool,
        order: Option<Vec<Range>>,
        runs: Remotes,
    ) -> std::io::Result<Self> {
        let spool = Spool::default();
        // A live task waits for its reader, as it would in a pipeline.
        let writer =
            OutputWriter::start(spool.clone(), if style == PrintStyle::Live { 4 } else { 16_384 }, runs)?;
        let order = order.map(|order| order.into_iter().flatten().peekable());
        let repeats = (style == PrintStyle::Live && !has_retries).then(Default::default);
        Ok(Self {
            style,
            writer,
            spool,
            running: FxHashMap::default(),
            order,
            finished: FxHashMap::default(),
            lines: FxHashMap::default(),
            printed: 0,
            live_attempt: None,
            repeats,
        })
    }

    /// Prints the lines that this output completes, if it is their task's turn.
    pub fn on_lines(&mut self, chunk: &Chunk, tagger: Option<Tagger>) -> Result<(), Failure> {
        let mut streams = self.take_output(chunk.index, chunk.attempt);
        let held = &mut streams[chunk.stream as usize];
        let (lines, rest) =
            chunk.bytes.split_at(chunk.bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1));
        if !lines.is_empty() {
            self.spool.append(held, lines)?;
            let item = match tagger {
                Some(tagger) => {
                    let mut both = <[SpooledOutput; 2]>::default();
                    both[chunk.stream as usize] = std::mem::take(held);
                    WriteItem::Tagged(tagger, both)
                }
                None => WriteItem::Output(chunk.stream, std::mem::take(held)),
            };
            self.lines.entry(chunk.index).or_default().push(item);
            if self.order.as_mut().is_none_or(|order| order.peek() == Some(&chunk.index)) {
                self.print_lines(chunk.index);
            }
        }
        self.spool.append(held, rest)?;
        self.running.insert(chunk.index, AttemptOutput { attempt: chunk.attempt, streams });
        Ok(())
    }

    fn print_lines(&mut self, index: u64) {
        for item in self.lines.remove(&index).unwrap_or_default() {
            self.writer.push(item);
        }
    }

    pub fn on_output(&mut self, chunk: Chunk) -> Result<(), Failure> {
        if self.style == PrintStyle::Live {
            return self.print_live(chunk.attempt, chunk.stream, chunk.bytes);
        }
        let mut streams = self.take_output(chunk.index, chunk.attempt);
        let held = &mut streams[chunk.stream as usize];
        if self.style != PrintStyle::Json || held.bytes <= kaon_schema::limits::CAPTURED_BYTES as u64 {
            self.spool.append(held, &chunk.bytes)?;
        }
        self.running.insert(chunk.index, AttemptOutput { attempt: chunk.attempt, streams });
        Ok(())
    }

    pub fn on_result(&mut self, mut result: TaskResult, annotations: Annotations) -> Result<(), Failure> {
        let index = result.report.index;
        if self.repeats.is_some() && result.report.succeeded() {
            self.print_live(
                result.report.attempt,
                Stream::Stdout,
                std::mem::take(&mut result.report.stdout),
            )?;
            if self.repeats.as_ref().is_some_and(|(stdout, _)| stdout.is_behind()) {
                self.print_differing_output();
            }
        }
        let mut streams = self.take_output(index, result.report.attempt);
        let tails = if self.style == PrintStyle::Json {
            let [stdout, stderr] = std::mem::take(&mut streams);
            self.prepend(stdout, &mut result.report.stdout)?;
            self.prepend(stderr, &mut result.report.stderr)?;
            [json::line(&result), Vec::new()]
        } else {
            [result.report.stdout, result.report.stderr]
        };
        for (held, tail) in streams.iter_mut().zip(&tails) {
            self.spool.append(held, tail)?;
        }
        if self.order.is_none() {
            self.print(streams, annotations);
        } else {
            self.finished.insert(index, (streams, annotations));
            self.print_in_order(false);
        }
        Ok(())
    }

    fn print_live(&mut self, attempt: u32, stream: Stream, mut bytes: Vec<u8>) -> Result<(), Failure> {
        if self.live_attempt.replace(attempt).is_some_and(|earlier| earlier != attempt) {
            self.writer.say(format!("the task runs again; what follows is from attempt {attempt}"));
            // The attempt may write to this process's stdout itself.
            self.writer.drain();
            if let Some((stdout, held)) = &mut self.repeats {
                stdout.on_new_attempt();
                self.spool.discard(std::mem::take(held));
            }
        }
        if let Some((stdout, held)) = self.repeats.as_mut().filter(|_| stream == Stream::Stdout) {
            match stdout.on_piece(&bytes) {
                RepeatAction::Hold => return self.spool.append(held, &bytes),
                RepeatAction::PrintFrom(offset) => {
                    self.spool.discard(std::mem::take(held));
                    bytes.drain(..offset);
                }
                RepeatAction::Differs => self.print_differing_output(),
            }
        }
        self.writer.push(WriteItem::Output(stream, self.spool.hold(bytes)?));
        Ok(())
    }

    fn print_differing_output(&mut self) {
        if let Some((_, held)) = &mut self.repeats {
            self.writer
                .say("this attempt's stdout differs from what was printed, so it follows that in full");
            self.writer.push(WriteItem::Output(Stream::Stdout, std::mem::take(held)));
        }
    }

    /// Prints the output that still waits for earlier tasks, which will now never end.
    pub fn print_the_rest(&mut self) {
        self.print_in_order(true);
    }

    fn print_in_order(&mut self, skips_gaps: bool) {
        while let Some(order) = self.order.as_mut().filter(|_| !self.finished.is_empty())
            && let Some(next) = order.next_if(|next| skips_gaps || self.finished.contains_key(next))
        {
            self.print_lines(next);
            if let Some((streams, annotations)) = self.finished.remove(&next) {
                self.print(streams, annotations);
            }
        }
        if let Some(&next) = self.order.as_mut().and_then(Peekable::peek) {
            self.print_lines(next);
        }
    }

    /// What an attempt has written. What earlier attempts wrote is dropped.
    fn take_output(&mut self, index: u64, attempt: u32) -> [SpooledOutput; 2] {
        let capture = self.running.remove(&index).unwrap_or_default();
        if capture.attempt == attempt {
            return capture.streams;
        }
        for held in capture.streams {
            self.spool.discard(held);
        }
        Default::default()
    }

    fn prepend(&mut self, held: SpooledOutput, tail: &mut Vec<u8>) -> Result<(), Failure> {
        let mut whole = Vec::with_capacity(held.bytes as usize + tail.len());
        self.spool.drain(held, |piece| {
            whole.extend_from_slice(piece);
            Ok(())
        })?;
        whole.append(tail);
        *tail = whole;
        Ok(())
    }

    fn print(&mut self, streams: [SpooledOutput; 2], Annotations { tagger, remark }: Annotations) {
        self.printed += 1;
        match tagger {
            Some(tagger) => self.writer.push(WriteItem::Tagged(tagger, streams)),
            None => {
                for (stream, held) in STREAMS.into_iter().zip(streams) {
                    self.writer.push(WriteItem::Output(stream, held));
                }
            }
        }
        if let Some(remark) = remark {
            self.writer.say(remark);
        }
    }
}
