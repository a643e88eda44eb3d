//! A connection that an ordinary thread drives. Shards adopt one to drive it themselves.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use kaon_schema::message::Masters;
use kaon_schema::{Encoder, Message, limits};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use serde::{Deserialize, Serialize};

use super::leader_discovery::LeaderWatch;
use super::wire::{DESCRIPTORS_AT_ONCE, LinkError, Wire};
use crate::saved::{As, Descriptor};

const READ_BYTES: usize = 128 << 10;
/// The most descriptors that wait on one connection, to be sent or to be taken.
pub(crate) const MAX_DESCRIPTORS: usize = 4096;

/// A socket that carries messages. Only [`Link::wait`], [`Link::drain`] and the methods that receive block.
#[derive(Serialize, Deserialize)]
pub struct Link {
    #[serde(with = "As::<Descriptor>")]
    pub(crate) socket: OwnedFd,
    pub(crate) wire: Wire,
    pub(crate) peer: String,
    /// Whether it carries HTTP, and no messages. Only a shard reads such a link.
    #[cfg(feature = "shards")]
    pub(crate) is_http: bool,
    /// What its peer's welcome said, if that is one of several masters.
    #[serde(skip)]
    pub(crate) masters: Option<Box<Masters>>,
    /// Whether that one leads. It then says when its standbys change.
    #[serde(skip)]
    pub(crate) is_to_leader: bool,
    pub(crate) epoch: u32,
    #[serde(skip)]
    pub(crate) watch: Option<LeaderWatch>,
    #[serde(skip)]
    encoder: Encoder,
    #[serde(skip)]
    buffer: Vec<u8>,
    /// The descriptors that have come and have not been taken, if the link accepts any.
    #[serde(with = "As::<Option<VecDeque<Descriptor>>>")]
    descriptors: Option<VecDeque<OwnedFd>>,
}

impl Link {
    pub(crate) fn new(socket: OwnedFd, wire: Wire, peer: String) -> Self {
        Self {
            socket,
            wire,
            peer,
            #[cfg(feature = "shards")]
            is_http: false,
            masters: None,
            is_to_leader: false,
            epoch: 0,
            watch: None,
            encoder: Encoder::default(),
            buffer: Vec::new(),
            descriptors: None,
        }
    }

    /// A link without TLS, over a socket that never leaves this host. `peer` names the other end in logs.
    pub fn local(socket: impl Into<OwnedFd>, peer: &str) -> Self {
        Self::new(socket.into(), Wire::default(), peer.to_owned())
    }

    /// Two links joined to each other. Each is named for the end that it leads to.
    pub fn pair(first: &str, second: &str) -> io::Result<(Self, Self)> {
        let (one, other) = UnixStream::pair()?;
        Ok((Self::local(one, first), Self::local(other, second)))
    }

    /// Queues a message for the next flush.
    pub fn send(&mut self, message: impl Into<Message>) {
        self.encoder.encode(&message.into(), &mut self.wire.outbox);
    }

    /// Queues bytes as they are: a frame that is encoded already, or what follows a message that announces it.
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.wire.outbox.extend_from_slice(bytes);
    }

    /// As [`Self::send`]. The descriptors reach a peer on a Unix socket no later than the message does.
    pub fn send_with_descriptors(&mut self, message: impl Into<Message>, descriptors: Vec<OwnedFd>) {
        self.send(message);
        self.wire.descriptors.extend(descriptors);
    }

    /// Gives `take` up to `most` bytes that are no frames, and returns how many. It waits until there are some.
    pub fn receive_bytes(
        &mut self,
        most: usize,
        deadline: Option<Instant>,
        take: impl FnOnce(&[u8]),
    ) -> Result<usize, LinkError> {
        if self.wire.inbox.waiting().is_empty() {
            self.fill()?;
        }
        while self.wire.inbox.waiting().is_empty() {
            self.wait(None, deadline)?;
        }
        let count = most.min(self.wire.inbox.waiting().len());
        take(&self.wire.inbox.waiting()[..count]);
        self.wire.inbox.consume(count);
        Ok(count)
    }

    /// As [`Self::pop`], for the first message of a peer that is not known yet, which must be small.
    pub fn pop_greeting(&mut self) -> Result<Option<Message>, LinkError> {
        Ok(self.wire.inbox.next_frame(limits::GREETING_BYTES)?.map(kaon_schema::decode).transpose()?)
    }

    /// Whether it has TLS, as every connection to another host does.
    pub fn has_tls(&self) -> bool {
        self.wire.has_tls()
    }

    /// Writes what the socket takes now. Returns whether the rest waits for the socket to be writable.
    pub fn flush(&mut self) -> bool {
        // A failed write is left for the next read to report, after any refusal that the peer sent.
        matches!(self.wire.write_to(&self.socket), Ok(false))
    }

    /// Waits until the socket has taken all that was sent, or has failed, or the deadline has come.
    pub fn drain(&mut self, deadline: Option<Instant>) {
        while self.flush() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::OUT)], timeout_for(deadline).as_ref());
        }
    }

    /// Sleeps until the socket has room, or `also` is readable, or the deadline has come.
    pub fn wait_for_room(&self, also: BorrowedFd<'_>, deadline: Instant) {
        let mut fds = [PollFd::new(&self.socket, PollFlags::OUT), PollFd::new(&also, PollFlags::IN)];
        let _ = poll(&mut fds, timeout_for(Some(deadline)).as_ref());
    }

    /// Whether it has TLS whose handshake is not over.
    pub fn is_handshaking(&self) -> bool {
        self.wire.is_handshaking()
    }

    /// Call before it is [saved](crate::saved). It fails during a handshake, and the link is then of no more use.
    pub fn make_savable(&mut self) -> Result<(), LinkError> {
        self.wire.make_savable()
    }

    /// Bytes that were sent and that the socket has not taken yet.
    pub fn backlog(&self) -> usize {
        self.wire.backlog()
    }

    /// The other end's name or address.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// Take and keep this before a shard adopts a link to one of several masters, since the shard would drop it.
    pub fn take_watch(&mut self) -> Option<LeaderWatch> {
        self.watch.take()
    }

    /// Whether its peer is on another host, which has answered nothing for `limit`. A peer that is only stalled isn't.
    pub fn is_peer_gone(&self, limit: Duration) -> bool {
        super::liveness::next_check(&self.socket, limit).is_none()
    }

    /// Ends the connection. Dropping it would not, if a process that this one has forked holds the socket too.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }

    /// Keeps the descriptors that come from now on. Returns whether any can, which takes a Unix socket.
    pub fn accept_descriptors(&mut self) -> bool {
        if !self.wire.has_tls() {
            self.descriptors.get_or_insert_default();
        }
        self.descriptors.is_some()
    }

    /// The next descriptor. Each comes no later than the message that it belongs to.
    pub fn take_descriptor(&mut self) -> Option<OwnedFd> {
        self.descriptors.as_mut()?.pop_front()
    }

    /// What its peer's welcome said, if that is one of several masters.
    pub fn masters(&self) -> Option<&Masters> {
        self.masters.as_deref()
    }

    /// That of its peer, if that is a master which can resume attached jobs.
    pub fn epoch(&self) -> Option<u32> {
        Some(self.epoch).filter(|&epoch| epoch > 0)
    }

    /// Reads what has arrived.
    pub fn fill(&mut self) -> Result<(), LinkError> {
        let received = match &mut self.descriptors {
            Some(descriptors) => receive_with_descriptors(&self.socket, &mut self.buffer, descriptors),
            None => {
                self.buffer.clear();
                self.buffer.reserve(READ_BYTES);
                let room = rustix::buffer::spare_capacity(&mut self.buffer);
                rustix::net::recv(&self.socket, room, RecvFlags::DONTWAIT).map(|(count, _)| count)
            }
        };
        match received {
            Ok(0) | Err(Errno::CONNRESET) => Err(LinkError::Closed),
            Ok(count) => self.wire.receive(&self.buffer[..count]).inspect_err(|_| {
                // Sends the TLS alert, so that the peer can log the cause.
                self.flush();
            }),
            Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Err(errno) => Err(io::Error::from(errno).into()),
        }
    }

    /// The next message that has been read already. A refusal comes as an error.
    pub fn pop(&mut self) -> Result<Option<Message>, LinkError> {
        loop {
            match self.wire.inbox.next_frame(limits::FRAME_BYTES)?.map(kaon_schema::decode).transpose()? {
                Some(Message::Refused(refused)) => return Err(refused.into()),
                Some(Message::Masters(masters)) if self.is_to_leader => {
                    if let Some(watch) = &self.watch {
                        watch.learn(&masters);
                    }
                }
                other => return Ok(other),
            }
        }
    }

    /// Flushes, sleeps until the socket or `also` is ready, and reads. Returns whether `also` is readable.
    pub fn wait(
        &mut self,
        also: Option<BorrowedFd<'_>>,
        deadline: Option<Instant>,
    ) -> Result<bool, LinkError> {
        let wanted = if self.flush() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let socket = self.socket.as_fd();
        let mut fds = [
            PollFd::from_borrowed_fd(socket, wanted),
            PollFd::from_borrowed_fd(also.unwrap_or(socket), PollFlags::IN),
        ];
        let timeout = timeout_for(deadline);
        match poll(&mut fds[..1 + usize::from(also.is_some())], timeout.as_ref()) {
            Ok(0) => return Err(LinkError::Silent),
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(io::Error::from(errno).into()),
        }
        let (readable, also_ready) = (fds[0].revents() - PollFlags::OUT, fds[1].revents());
        if !readable.is_empty() {
            self.fill()?;
        }
        Ok(!also_ready.is_empty())
    }

    /// Flushes, and waits for the next message.
    pub fn receive(&mut self, deadline: Option<Instant>) -> Result<Message, LinkError> {
        loop {
            if let Some(message) = self.pop()? {
                return Ok(message);
            }
            // A read that blocks on a Unix socket is also woken whenever the peer reads, at that peer's cost.
            self.wait(None, deadline)?;
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn receive_with_descriptors(
    socket: &OwnedFd,
    buffer: &mut Vec<u8>,
    descriptors: &mut VecDeque<OwnedFd>,
) -> Result<usize, Errno> {
    buffer.resize(READ_BYTES, 0);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_AT_ONCE))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(more) = message {
            descriptors.extend(more);
        }
    }
    // The kernel drops the descriptors that this process has no room for.
    if received.flags.contains(ReturnFlags::CTRUNC) || descriptors.len() > MAX_DESCRIPTORS {
        return Err(Errno::MFILE);
    }
    Ok(received.bytes)
}

fn timeout_for(deadline: Option<Instant>) -> Option<Timespec> {
    Timespec::try_from(deadline?.saturating_duration_since(Instant::now())).ok()
}
