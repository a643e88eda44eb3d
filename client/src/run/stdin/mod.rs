//! Gives a job's one task this process's stdin, of which it takes only what it reads.
//!
//! A task on this host gets the descriptor itself. Any other gets a stream of bytes that are only peeked at, and are
//! consumed once the task has read them.

mod source;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use kaon_runtime::handover::DescriptorOffer;
use kaon_schema::message::{StreamCredit, StreamData};
use kaon_schema::{Stdin, StreamWindow, limits};
use rustix::fs::SeekFrom;

use self::source::{PeekableStdin, Peeked};
use super::scheduler::RunScheduler;
use super::watchlist::Watchlist;

pub(crate) struct StdinSender {
    source: PeekableStdin,
    offer: Option<DescriptorOffer>,
    /// Whether an earlier attempt may have moved the source.
    was_opened: bool,
    /// What a later attempt was handed in place of the source.
    reopened: Option<OwnedFd>,
    /// The credit that opened the latest stream, and its window.
    stream: Option<(StreamCredit, StreamWindow)>,
    /// From the loss of a master until the next credit, which says what the agent has.
    pub is_suspended: bool,
    watchlist: Watchlist,
}

impl StdinSender {
    /// What a task has read of a pipe that it was handed is gone, so that is done only if it `runs_once`.
    pub fn new(descriptor: OwnedFd, runs_once: bool, watchlist: Watchlist) -> io::Result<Self> {
        let source = PeekableStdin::new(descriptor)?;
        let offer = (source.is_seekable() || runs_once).then(DescriptorOffer::new).and_then(Result::ok);
        if let Some(offer) = &offer {
            watchlist.add_reader(offer)?;
        }
        Ok(Self {
            source,
            offer,
            was_opened: false,
            reopened: None,
            stream: None,
            is_suspended: false,
            watchlist,
        })
    }

    /// What the job's template says of it.
    pub fn describe(&self) -> Stdin {
        let replay_bytes = match &self.offer {
            _ if self.source.is_seekable() => Some(u64::MAX),
            Some(_) => None,
            None => Some(limits::STDIN_REPLAY_BYTES),
        };
        Stdin { replay_bytes, handover: self.offer.as_ref().map(DescriptorOffer::handover) }
    }

    pub fn on_credit(&mut self, credit: &StreamCredit) -> io::Result<()> {
        if self.stream.is_none() && !self.source.is_seekable() {
            self.watchlist.add_reader(&self.source)?;
        }
        self.stream.take_if(|(first, _)| (first.lease, first.stream) != (credit.lease, credit.stream));
        let (_, window) = self.stream.get_or_insert_with(|| (credit.clone(), StreamWindow::default()));
        window.on_credit(credit);
        self.is_suspended = false;
        self.was_opened = true;
        self.reopened = None;
        self.source.consume_up_to(window.consumed())
    }

    /// Answers a request for the descriptor, and sends what the stream has room for.
    pub(super) fn send(&mut self, scheduler: &mut RunScheduler<'_>) -> io::Result<()> {
        while let Some(offer) = &self.offer
            && let Some(request) = offer.next_request()
        {
            if std::mem::replace(&mut self.was_opened, true) {
                self.reopened = Some(self.source.reopen()?);
            }
            // It fails for a task that was killed before it started.
            let _ = offer.answer(&request, self.reopened.as_ref().map_or(self.source.as_fd(), AsFd::as_fd));
        }
        let Some((StreamCredit { job, lease, stream, .. }, window)) = &mut self.stream else { return Ok(()) };
        while !self.is_suspended && !window.has_ended() && window.room() > 0 {
            let (offset, most) = (window.sent(), limits::PIECE_BYTES.min(window.room() as usize));
            let (bytes, last) = match self.source.peek(offset, most)? {
                Peeked::Bytes(bytes) => (bytes, false),
                Peeked::End => (Vec::new(), true),
                Peeked::NothingYet => break,
            };
            let data = StreamData {
                job: *job,
                lease: *lease,
                stream: *stream,
                offset,
                bytes,
                last,
                error: String::new(),
            };
            window.on_data(&data).map_err(io::Error::other)?;
            scheduler.send(data);
        }
        Ok(())
    }
}

/// Leaves a file where the last attempt did.
impl Drop for StdinSender {
    fn drop(&mut self) {
        if let Some(Ok(position)) = self.reopened.as_ref().map(rustix::fs::tell) {
            let _ = rustix::fs::seek(&self.source, SeekFrom::Start(position));
        }
    }
}
