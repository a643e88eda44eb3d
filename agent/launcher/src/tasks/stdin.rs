//! Gives a task its client's stdin: the descriptor itself on one host, and otherwise a pipe that a stream fills.
//!
//! The client is told how much the task has taken out of that pipe, so that it consumes no more of its own stdin.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kaon_schema::message::{LauncherToAgent, StreamCredit, StreamData};
use kaon_schema::{BadStreamData, ClaimId, StreamWindow, limits};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::{OFlags, Uid};
use rustix::pipe::PipeFlags;

use super::queues::Queued;
use crate::process::child::ChildStdin;
use crate::sys::descriptors::CountedFd;

/// The poller's token for a task's pipe is this plus the task's id.
pub(crate) const TOKENS: u64 = 1 << 61;
/// The kernel wakes a pipe's writer only when a full pipe is read. So one that holds less is polled after a pause,
/// which doubles while the task reads nothing.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// The size that a pipe gets once its task turns out to read much.
const LARGE_PIPE_BYTES: usize = 1 << 20;

/// One task's pipe.
pub(crate) struct StdinPipe {
    /// It still says what is unread when the other end is closed.
    read_end: Rc<CountedFd>,
    write_end: Option<CountedFd>,
    window: StreamWindow,
    /// The last that was sent.
    credit: StreamCredit,
    unwritten: VecDeque<u8>,
    pause: Duration,
    next_poll: Option<Instant>,
}

/// Makes the stdin of a task that has its client's. Also gives the pipe, if it takes one.
pub(crate) fn open(queued: &Queued, claim: ClaimId) -> io::Result<(Option<ChildStdin>, Option<StdinPipe>)> {
    let assignment = &queued.assignment;
    let Some(stdin) = &assignment.template.stdin else { return Ok((None, None)) };
    // Through /proc/self/fd, a container could open the host's file anew, and for writing.
    let handover = stdin.handover.as_ref().filter(|_| assignment.template.container.is_none());
    if let Some(socket) = handover.and_then(kaon_runtime::handover::request) {
        return Ok((Some(ChildStdin::Handover(CountedFd::new(socket))), None));
    }
    let (read_end, write_end) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fcntl_setfl(&write_end, OFlags::NONBLOCK)?;
    // Otherwise another account could not open /dev/stdin.
    let _ = rustix::fs::fchown(&read_end, Some(Uid::from_raw(assignment.uid())), None);
    let pipe = StdinPipe {
        read_end: Rc::new(CountedFd::new(read_end)),
        write_end: Some(CountedFd::new(write_end)),
        window: StreamWindow::default(),
        credit: StreamCredit { job: assignment.job, claim, lease: queued.lease, ..StreamCredit::default() },
        unwritten: VecDeque::new(),
        pause: SHORTEST_PAUSE,
        next_poll: None,
    };
    Ok((Some(ChildStdin::Pipe(pipe.read_end.clone())), Some(pipe)))
}

impl StdinPipe {
    fn write(&mut self) {
        while let Some(write_end) = &self.write_end
            && !self.unwritten.is_empty()
            && let Ok(count) = rustix::io::write(write_end, self.unwritten.as_slices().0)
        {
            self.unwritten.drain(..count);
        }
        if self.unwritten.is_empty() && self.window.has_ended() {
            self.write_end = None;
        }
    }

    /// Gives credit if the task has read more.
    fn tell_progress(&mut self, outbox: &mut Vec<LauncherToAgent>) {
        let written = self.window.sent() - self.unwritten.len() as u64;
        let consumed = written.saturating_sub(rustix::io::ioctl_fionread(&*self.read_end).unwrap_or(0));
        if consumed <= self.credit.consumed {
            return;
        }
        if (self.credit.consumed + 1..=consumed).contains(&limits::STREAM_FIRST_BYTES) {
            let _ = rustix::pipe::fcntl_setpipe_size(&*self.read_end, LARGE_PIPE_BYTES);
        }
        self.pause = SHORTEST_PAUSE;
        self.give_credit(consumed, outbox);
    }

    fn give_credit(&mut self, consumed: u64, outbox: &mut Vec<LauncherToAgent>) {
        self.credit.consumed = consumed;
        self.credit.limit = StreamWindow::limit_after(consumed);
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
    pub fn add(&mut self, id: u64, mut pipe: StdinPipe, outbox: &mut Vec<LauncherToAgent>) {
        if let Some(write_end) = &pipe.write_end {
            // If this fails, polling alone moves the data.
            let _ = epoll::add(
                self.poller,
                write_end,
                EventData::new_u64(TOKENS + id),
                EventFlags::OUT | EventFlags::ET,
            );
        }
        pipe.credit.stream = id;
        pipe.give_credit(0, outbox);
        self.pipes.insert(id, pipe);
    }

    /// Data for a task that has ended is dropped.
    pub fn on_data(&mut self, data: &StreamData, now: Instant) -> Result<(), BadStreamData> {
        let Some(pipe) = self.pipes.get_mut(&data.stream).filter(|it| it.credit.lease == data.lease) else {
            return Ok(());
        };
        pipe.window.on_data(data)?;
        pipe.unwritten.extend(&data.bytes);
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
            let pipe = self.pipes.get_mut(&id).expect("a pipe's poll is removed with it");
            pipe.write();
            pipe.tell_progress(outbox);
            let next = (pipe.window.consumed() < pipe.window.sent()).then_some(now + pipe.pause);
            pipe.pause = (pipe.pause * 2).min(LONGEST_PAUSE);
            self.schedule_poll(id, next);
        }
        self.polls.first().map(|&(due, _)| due)
    }

    /// Tells the client how much a task that has ended has read in all.
    pub fn remove(&mut self, id: u64, outbox: &mut Vec<LauncherToAgent>) {
        self.schedule_poll(id, None);
        if let Some(mut pipe) = self.pipes.remove(&id) {
            pipe.tell_progress(outbox);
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
