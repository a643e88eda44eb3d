//! Gives a task its client's stdin: the descriptor itself on one host, and otherwise a pipe that a stream fills.
//!
//! A task's block comes by such a stream too. A client on this host is also given the pipe, and may write the block itself.
//! The pipe still stays open until the stream ends, so a task never takes a part of its block for the whole.
//!
//! The client is told how much the task has taken out of that pipe, so that it consumes no more of its own stdin.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use kaon_schema::message::{LauncherToAgent, StreamCredit, StreamData};
use kaon_schema::{BadStreamData, ClaimId, Handover, StreamWindow, limits};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::{OFlags, Uid};
use rustix::pipe::PipeFlags;

use super::queues::Queued;
use crate::process::child::ChildDescriptor;
use crate::sys::descriptors::CountedFd;
use crate::task_files::{close_stream, is_credit_due};

/// The poller's token for a task's pipe is this plus the task's id.
pub(crate) const TOKENS: u64 = 1 << 61;
/// The kernel wakes a pipe's writer only when a full pipe is read. So one that holds less is polled after a pause,
/// which doubles while the task reads nothing.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// The size that a pipe gets once its task turns out to read much.
const LARGE_PIPE_BYTES: usize = 1 << 20;
/// Many tasks have a block at once, and all the pipes of an account other than root may hold only 64 MiB.
const BLOCK_PIPE_BYTES: usize = 256 << 10;

/// One task's pipe.
pub(crate) struct StdinPipe {
    /// It still says what is unread when the other end is closed.
    read_end: Rc<CountedFd>,
    write_end: Option<CountedFd>,
    window: StreamWindow,
    /// The last that was sent.
    credit: StreamCredit,
    unwritten: VecDeque<Vec<u8>>,
    unwritten_bytes: u64,
    /// How much of the first of those is in the pipe already.
    first_written: usize,
    pause: Duration,
    next_poll: Option<Instant>,
}

/// Makes the stdin of a task that has its client's. Also gives the pipe, if it takes one.
pub(crate) fn open(
    queued: &Queued,
    claim: ClaimId,
) -> io::Result<(Option<ChildDescriptor>, Option<StdinPipe>)> {
    let assignment = &queued.assignment;
    let template = &assignment.template;
    if template.stdin.is_none() && !template.has_blocks {
        return Ok((None, None));
    }
    // Through /proc/self/fd, a container could open the host's file anew, and for writing.
    let handover =
        template.stdin.as_ref().and_then(|it| it.handover.as_ref()).filter(|_| template.container.is_none());
    if let Some(socket) = handover.and_then(|handover| queued.request_descriptor(handover)) {
        return Ok((Some(ChildDescriptor::Handover(CountedFd::new(socket))), None));
    }
    let (read_end, write_end) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fcntl_setfl(&write_end, OFlags::NONBLOCK)?;
    // Otherwise another account could not open /dev/stdin.
    let _ = rustix::fs::fchown(&read_end, Some(Uid::from_raw(assignment.uid())), None);
    let credit = if template.has_blocks {
        // If it stays smaller, the block takes more turns.
        let _ = rustix::pipe::fcntl_setpipe_size(&read_end, BLOCK_PIPE_BYTES);
        queued.credit_for_data(claim)
    } else {
        StreamCredit { job: assignment.job, claim, lease: queued.lease, ..StreamCredit::default() }
    };
    let pipe = StdinPipe {
        read_end: Rc::new(CountedFd::new(read_end)),
        write_end: Some(CountedFd::new(write_end)),
        window: StreamWindow::default(),
        credit,
        unwritten: VecDeque::new(),
        unwritten_bytes: 0,
        first_written: 0,
        pause: SHORTEST_PAUSE,
        next_poll: None,
    };
    Ok((Some(ChildDescriptor::Pipe(pipe.read_end.clone())), Some(pipe)))
}

impl StdinPipe {
    fn write(&mut self) {
        while let Some(write_end) = &self.write_end
            && let Some(piece) = self.unwritten.front()
            && let Ok(count) = rustix::io::write(write_end, &piece[self.first_written..])
        {
            self.unwritten_bytes -= count as u64;
            self.first_written += count;
            if self.first_written == piece.len() {
                self.unwritten.pop_front();
                self.first_written = 0;
            }
        }
        if self.unwritten.is_empty() && self.window.has_ended() {
            self.write_end = None;
        }
    }

    /// Gives credit if the task has read more.
    fn tell_progress(&mut self, streams: usize, outbox: &mut Vec<LauncherToAgent>) {
        let written = self.window.sent() - self.unwritten_bytes;
        // Nobody needs to know how much of a block its task has read.
        if self.credit.is_task_data {
            if is_credit_due(&self.window, written) {
                self.give_credit(written, streams, outbox);
            }
            return;
        }
        let consumed = written.saturating_sub(rustix::io::ioctl_fionread(&*self.read_end).unwrap_or(0));
        if consumed <= self.credit.consumed {
            return;
        }
        if (self.credit.consumed + 1..=consumed).contains(&limits::STREAM_FIRST_BYTES) {
            let _ = rustix::pipe::fcntl_setpipe_size(&*self.read_end, LARGE_PIPE_BYTES);
        }
        self.pause = SHORTEST_PAUSE;
        self.give_credit(consumed, streams, outbox);
    }

    fn give_credit(&mut self, consumed: u64, streams: usize, outbox: &mut Vec<LauncherToAgent>) {
        self.credit.consumed = consumed;
        self.credit.limit = if self.credit.is_task_data {
            StreamWindow::limit_among(streams, consumed)
        } else {
            StreamWindow::limit_after(consumed)
        };
        self.window.on_credit(&self.credit);
        outbox.push(self.credit.clone().into());
    }
}

/// The pipes of a launcher's running tasks, by the tasks' ids.
pub(crate) struct StdinPipes<'a> {
    poller: BorrowedFd<'a>,
    pipes: FxHashMap<u64, StdinPipe>,
    polls: BTreeSet<(Instant, u64)>,
}

impl<'a> StdinPipes<'a> {
    pub fn new(poller: BorrowedFd<'a>) -> Self {
        Self { poller, pipes: FxHashMap::default(), polls: BTreeSet::new() }
    }

    /// Opens the stream of a task that has started.
    pub fn add(
        &mut self,
        id: u64,
        mut pipe: StdinPipe,
        handover: Option<&Handover>,
        outbox: &mut Vec<LauncherToAgent>,
    ) {
        if let Some(write_end) = &pipe.write_end {
            // It is there before the stream's first credit. If this fails, the client streams the block.
            if let Some(handover) = handover {
                let _ = kaon_runtime::handover::give(
                    handover,
                    [pipe.credit.lease.0, id],
                    [pipe.read_end.as_fd(), write_end.as_fd()],
                );
            }
            // If this fails, polling alone moves the data.
            let _ = epoll::add(
                self.poller,
                write_end,
                EventData::new_u64(TOKENS + id),
                EventFlags::OUT | EventFlags::ET,
            );
        }
        pipe.credit.stream = id;
        pipe.give_credit(0, self.pipes.len() + 1, outbox);
        self.pipes.insert(id, pipe);
    }

    /// Whether a stream is that of a running task.
    pub fn has_stream(&self, data: &StreamData) -> bool {
        self.pipes.get(&data.stream).is_some_and(|pipe| pipe.credit.lease == data.lease)
    }

    /// Data for a task that has ended is dropped.
    pub fn on_data(&mut self, data: StreamData, now: Instant) -> Result<(), BadStreamData> {
        let Some(pipe) = self.pipes.get_mut(&data.stream).filter(|it| it.credit.lease == data.lease) else {
            return Ok(());
        };
        pipe.window.on_data(&data)?;
        pipe.unwritten_bytes += data.bytes.len() as u64;
        if !data.bytes.is_empty() {
            pipe.unwritten.push_back(data.bytes);
        }
        pipe.pause = SHORTEST_PAUSE;
        self.schedule_poll(data.stream, Some(now));
        Ok(())
    }

    pub fn on_writable(&mut self, token: u64, now: Instant) {
        self.schedule_poll(token - TOKENS, Some(now));
    }

    /// Fills the pipes that are due, and says when the next one is.
    pub fn step(&mut self, outbox: &mut Vec<LauncherToAgent>, now: Instant) -> Option<Instant> {
        while let Some(&(_, id)) = self.polls.first().filter(|(due, _)| *due <= now) {
            let streams = self.pipes.len();
            let pipe = self.pipes.get_mut(&id).expect("a pipe's poll is removed with it");
            pipe.write();
            pipe.tell_progress(streams, outbox);
            let is_unread = if pipe.credit.is_task_data {
                pipe.unwritten_bytes > 0
            } else {
                pipe.window.consumed() < pipe.window.sent()
            };
            let next = is_unread.then_some(now + pipe.pause);
            pipe.pause = (pipe.pause * 2).min(LONGEST_PAUSE);
            self.schedule_poll(id, next);
        }
        self.polls.first().map(|&(due, _)| due)
    }

    /// Tells the client how much a task that has ended has read in all.
    pub fn remove(&mut self, id: u64, outbox: &mut Vec<LauncherToAgent>) {
        self.schedule_poll(id, None);
        match self.pipes.remove(&id) {
            Some(pipe) if pipe.credit.is_task_data => close_stream(pipe.credit, &pipe.window, outbox),
            Some(mut pipe) => pipe.tell_progress(1, outbox),
            None => {}
        }
    }

    fn schedule_poll(&mut self, id: u64, when: Option<Instant>) {
        let Some(pipe) = self.pipes.get_mut(&id) else { return };
        if let Some(earlier) = std::mem::replace(&mut pipe.next_poll, when) {
            self.polls.remove(&(earlier, id));
        }
        if let Some(due) = when {
            self.polls.insert((due, id));
        }
    }
}
