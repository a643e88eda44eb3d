//! Prints tasks' output: live for one task, and otherwise whole, as each ends or in input order.

use std::iter::{Flatten, Peekable};

use kaon_client::{Chunk, Range, Stream, TaskResult, json};
use rustc_hash::FxHashMap;

use super::live::{LiveStdout, Verdict};
use super::remotes::Remotes;
use super::spool::{Held, Spool};
use super::writer::{Item, Writer};
use crate::failure::Failure;
use crate::output::tag::Tagger;

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Live,
    Whole,
    Json,
}

/// What one attempt has written so far.
#[derive(Default)]
struct Capture {
    attempt: u32,
    streams: [Held; 2],
}

/// What goes with a task's output.
pub struct Margins {
    pub tagger: Option<Tagger>,
    /// A line that follows its stderr.
    pub remark: Option<String>,
}

pub struct Printer {
    style: Style,
    pub writer: Writer,
    spool: Spool,
    running: FxHashMap<u64, Capture>,
    /// The indexes that are still to be printed, where order is kept.
    order: Option<Peekable<Flatten<std::vec::IntoIter<Range>>>>,
    /// Tasks that wait for their turn, as they will be printed.
    finished: FxHashMap<u64, ([Held; 2], Margins)>,
    pub printed: u64,
    /// The attempt whose output was last printed live.
    live_attempt: Option<u32>,
    /// Present for a live task with no retries, with the stdout that may be a repeat.
    repeats: Option<(LiveStdout, Held)>,
}

impl Printer {
    pub fn new(
        style: Style,
        has_retries: bool,
        order: Option<Vec<Range>>,
        runs: Remotes,
    ) -> std::io::Result<Self> {
        let (spool, running, finished): (Spool, _, _) = Default::default();
        // A live task waits for its reader, as it would in a pipeline.
        let writer = Writer::start(spool.clone(), if style == Style::Live { 4 } else { 16_384 }, runs)?;
        let order = order.map(|order| order.into_iter().flatten().peekable());
        let repeats = (style == Style::Live && !has_retries).then(Default::default);
        Ok(Self { style, writer, spool, running, order, finished, printed: 0, live_attempt: None, repeats })
    }

    pub fn on_output(&mut self, chunk: &Chunk) -> Result<(), Failure> {
        if self.style == Style::Live {
            return self.print_live(chunk.attempt, chunk.stream, &chunk.bytes);
        }
        let mut streams = self.take_output(chunk.index, chunk.attempt);
        let held = &mut streams[chunk.stream as usize];
        if self.style != Style::Json || held.bytes <= kaon_schema::limits::CAPTURED_BYTES as u64 {
            self.spool.append(held, &chunk.bytes)?;
        }
        self.running.insert(chunk.index, Capture { attempt: chunk.attempt, streams });
        Ok(())
    }

    pub fn on_result(&mut self, mut result: TaskResult, margins: Margins) -> Result<(), Failure> {
        let index = result.report.index;
        if self.repeats.is_some() && result.report.succeeded() {
            self.print_live(
                result.report.attempt,
                Stream::Stdout,
                &std::mem::take(&mut result.report.stdout),
            )?;
            if self.repeats.as_ref().is_some_and(|(stdout, _)| stdout.is_behind()) {
                self.print_other_output();
            }
        }
        let mut streams = self.take_output(index, result.report.attempt);
        let tails = if self.style == Style::Json {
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
            self.print(streams, margins);
        } else {
            self.finished.insert(index, (streams, margins));
            self.print_in_order(false);
        }
        Ok(())
    }

    fn print_live(&mut self, attempt: u32, stream: Stream, mut bytes: &[u8]) -> Result<(), Failure> {
        if self.live_attempt.replace(attempt).is_some_and(|earlier| earlier != attempt) {
            self.writer.say(format!("the task runs again; what follows is from attempt {attempt}"));
            if let Some((stdout, held)) = &mut self.repeats {
                stdout.on_new_attempt();
                self.spool.discard(std::mem::take(held));
            }
        }
        if let Some((stdout, held)) = self.repeats.as_mut().filter(|_| stream == Stream::Stdout) {
            match stdout.on_piece(bytes) {
                Verdict::Hold => return self.spool.append(held, bytes),
                Verdict::PrintFrom(offset) => {
                    self.spool.discard(std::mem::take(held));
                    bytes = &bytes[offset..];
                }
                Verdict::Differs => self.print_other_output(),
            }
        }
        let mut held = Held::default();
        self.spool.append(&mut held, bytes)?;
        self.writer.push(Item::Output(stream, held));
        Ok(())
    }

    fn print_other_output(&mut self) {
        if let Some((_, held)) = &mut self.repeats {
            self.writer
                .say("this attempt's stdout differs from what was printed, so it follows that in full");
            self.writer.push(Item::Output(Stream::Stdout, std::mem::take(held)));
        }
    }

    /// Prints what still waits behind tasks that will have no turn.
    pub fn print_the_rest(&mut self) {
        self.print_in_order(true);
    }

    fn print_in_order(&mut self, skips_gaps: bool) {
        while let Some(order) = self.order.as_mut().filter(|_| !self.finished.is_empty())
            && let Some(next) = order.next_if(|next| skips_gaps || self.finished.contains_key(next))
        {
            self.finished
                .remove(&next)
                .into_iter()
                .for_each(|(streams, margins)| self.print(streams, margins));
        }
    }

    /// What an attempt has written. What earlier attempts wrote is dropped.
    fn take_output(&mut self, index: u64, attempt: u32) -> [Held; 2] {
        let capture = self.running.remove(&index).unwrap_or_default();
        if capture.attempt == attempt {
            return capture.streams;
        }
        capture.streams.into_iter().for_each(|held| self.spool.discard(held));
        Default::default()
    }

    fn prepend(&mut self, held: Held, tail: &mut Vec<u8>) -> Result<(), Failure> {
        let mut whole = Vec::with_capacity(held.bytes as usize + tail.len());
        self.spool.drain(held, |piece| {
            whole.extend_from_slice(piece);
            Ok(())
        })?;
        whole.append(tail);
        *tail = whole;
        Ok(())
    }

    fn print(&mut self, streams: [Held; 2], Margins { tagger, remark }: Margins) {
        self.printed += 1;
        match tagger {
            Some(tagger) => self.writer.push(Item::Tagged(tagger, streams)),
            None => STREAMS
                .into_iter()
                .zip(streams)
                .for_each(|(stream, held)| self.writer.push(Item::Output(stream, held))),
        }
        remark.into_iter().for_each(|remark| self.writer.say(remark));
    }
}
