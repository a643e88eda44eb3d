//! Hands a pipe to a job's one task, so that its stdout passes through no other process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use kaon_runtime::handover::DescriptorOffer;
use kaon_schema::Handover;
use rustix::event::{PollFd, PollFlags, poll};

/// The offer stands until this is dropped.
pub(super) struct StdoutOffer {
    _stop: UnixStream,
}

impl StdoutOffer {
    pub fn start(pipe: OwnedFd) -> io::Result<(Self, Handover)> {
        let (offer, (stop, stopped)) = (DescriptorOffer::new()?, UnixStream::pair()?);
        let handover = offer.handover();
        std::thread::Builder::new().name("kaon-stdout".into()).spawn(move || {
            let mut fds = [PollFd::new(&offer, PollFlags::IN), PollFd::new(&stopped, PollFlags::IN)];
            while fds[1].revents().is_empty() {
                let _ = poll(&mut fds, None);
                while let Some(request) = offer.next_request() {
                    // It fails for a task that was killed before it started.
                    let _ = offer.answer(&request, pipe.as_fd());
                }
            }
        })?;
        Ok((Self { _stop: stop }, handover))
    }
}
