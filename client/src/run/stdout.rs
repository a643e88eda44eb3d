//! Hands a pipe to a job's one task, so that its stdout passes through no other process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use kaon_runtime::handover::{DescriptorOffer, DescriptorRequest};
use kaon_schema::{Chunk, Handover};

use super::watchlist::Watchlist;

/// The offer stands until this is dropped.
pub(super) struct StdoutOffer {
    offer: DescriptorOffer,
    pipe: OwnedFd,
    /// It is answered once the run's reader has heard of its attempt.
    request: Option<DescriptorRequest>,
}

impl StdoutOffer {
    pub fn new(pipe: OwnedFd, watchlist: &Watchlist) -> io::Result<(Self, Handover)> {
        let offer = DescriptorOffer::new()?;
        watchlist.add_reader(&offer)?;
        let handover = offer.handover();
        Ok((Self { offer, pipe, request: None }, handover))
    }

    /// An empty chunk of the attempt that is about to get the pipe, if there is a new one.
    pub fn next_attempt(&mut self) -> Option<Chunk> {
        let request = self.offer.next_request()?;
        let [index, attempt] = request.numbers;
        self.answer();
        self.request = Some(request);
        Some(Chunk { index, attempt: attempt as u32, ..Chunk::default() })
    }

    pub fn answer(&mut self) {
        if let Some(request) = self.request.take() {
            // It fails for a task that was killed before it started.
            let _ = self.offer.answer(&request, self.pipe.as_fd());
        }
    }
}
