//! One connection's bytes, without its socket: TLS where there is any, and frames.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use kaon_schema::message::Refused;
use kaon_schema::{FrameError, Inbox};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::{Deserialize, Serialize};

use super::tls_session::TlsSession;
use crate::saved::{As, Descriptor};

/// Why a connection ended.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The peer closed it.
    #[error("it closed the connection")]
    Closed,
    /// The peer timed out.
    #[error("it did not answer in time")]
    Silent,
    /// The peer ended it, and said why.
    #[error("it refused: {0}")]
    Refused(Refused),
    /// One side has too many connections.
    #[error(
        "it has as many connections as its limit on open files allows; try again, or raise its `ulimit -n`"
    )]
    Busy,
    /// The peer sent this message, which doesn't belong on the link.
    #[error("it sent an unexpected {0} message")]
    Unexpected(&'static str),
    /// This side ended it, and told the peer this.
    #[error("{0}")]
    Dropped(String),
    /// This side ended it, because the token or the secret that the peer showed doesn't allow what it did.
    #[error("{0}")]
    Unauthorized(&'static str),
    /// The peer is a master that doesn't lead.
    #[error("it stands by, and no leader answers")]
    StandsBy,
    /// The peer no longer leads: there is a leader of this later epoch.
    #[error(
        "a later leader, of epoch {0}, has replaced it; if the cluster was restored from a backup, restart this process"
    )]
    Deposed(u32),
    /// The peer's certificate is not the pinned one.
    #[error("its certificate is not the one in the access file")]
    UnknownCertificate,
    /// Any other failure of TLS.
    #[error("TLS failed: {0}")]
    Tls(rustls::Error),
    /// The peer sent a malformed frame.
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// The socket failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Refused> for LinkError {
    fn from(refused: Refused) -> Self {
        if refused.is_busy { Self::Busy } else { Self::Refused(refused) }
    }
}

impl From<rustls::Error> for LinkError {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::InvalidCertificate(_) => Self::UnknownCertificate,
            rustls::Error::AlertReceived(rustls::AlertDescription::UnknownCA) => {
                Self::Dropped("its access file holds another cluster's certificate".into())
            }
            other => Self::Tls(other),
        }
    }
}

/// Buffers keep this much between bursts.
const KEPT_BYTES: usize = 256 << 10;
/// The most descriptors that go with one byte. Linux takes 253.
pub(crate) const DESCRIPTORS_AT_ONCE: usize = 64;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Wire {
    tls: Option<TlsSession>,
    pub inbox: Inbox,
    /// Frames that were queued since the last write began.
    #[serde(with = "serde_bytes")]
    pub outbox: Vec<u8>,
    /// Bytes as the socket takes them, of which `written` have gone.
    #[serde(with = "serde_bytes")]
    sealed: Vec<u8>,
    written: usize,
    /// Descriptors that must reach the peer no later than the frames that are queued.
    #[serde(with = "As::<VecDeque<Descriptor>>")]
    pub descriptors: VecDeque<OwnedFd>,
}

impl Wire {
    pub fn with_tls(tls: TlsSession) -> Self {
        Self { tls: Some(tls), ..Self::default() }
    }

    /// Takes bytes that were read from the socket.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<(), LinkError> {
        match &mut self.tls {
            Some(tls) => tls.receive(bytes, &mut self.inbox)?,
            None => self.inbox.extend(bytes),
        }
        Ok(())
    }

    /// Whether it has TLS whose handshake is not over.
    pub fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(TlsSession::is_handshaking)
    }

    /// Call before it is saved. After an error it sends nothing more, and must be closed.
    pub fn make_savable(&mut self) -> Result<(), LinkError> {
        let converted = self.tls.take().map(|tls| tls.into_savable(&mut self.sealed)).transpose();
        self.tls = converted.inspect_err(|_| *self = Self::default())?;
        Ok(())
    }

    /// Writes what the socket takes now. Returns whether all has gone.
    pub fn write_to(&mut self, socket: impl AsFd) -> io::Result<bool> {
        if !self.write_descriptors(&socket)? {
            return Ok(false);
        }
        loop {
            self.seal_if_sent()?;
            if self.unsent().is_empty() {
                return Ok(true);
            }
            match rustix::net::send(&socket, self.unsent(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => return Ok(false),
                sent => self.on_sent(sent?),
            }
        }
    }

    /// Sends the descriptors with the next bytes. Returns whether all have gone, as they must before any other write.
    fn write_descriptors(&mut self, socket: impl AsFd) -> io::Result<bool> {
        while !self.descriptors.is_empty() {
            self.seal_if_sent()?;
            let group = Vec::from_iter(self.descriptors.iter().take(DESCRIPTORS_AT_ONCE).map(AsFd::as_fd));
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_AT_ONCE))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&group));
            // Each group takes one byte, and a frame has more bytes than descriptors.
            let byte = [IoSlice::new(&self.sealed[self.written..=self.written])];
            match rustix::net::sendmsg(
                &socket,
                &byte,
                &mut control,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Err(Errno::AGAIN) => return Ok(false),
                sent => _ = sent?,
            }
            let sent = group.len();
            self.descriptors.drain(..sent);
            self.on_sent(1);
        }
        Ok(true)
    }

    /// The bytes that the socket gets next.
    pub fn unsent(&self) -> &[u8] {
        &self.sealed[self.written..]
    }

    /// Notes that the socket has taken this many of them.
    pub fn on_sent(&mut self, count: usize) {
        self.written += count;
        if self.written == self.sealed.len() {
            self.written = 0;
            self.sealed.clear();
            self.sealed.shrink_to(KEPT_BYTES);
        }
    }

    /// Whether more waits behind [`Self::unsent`].
    #[cfg(feature = "shards")]
    pub fn has_unsealed(&self) -> bool {
        !self.outbox.is_empty() || self.tls_wants_write()
    }

    /// Turns the outbox into bytes for the socket, unless earlier ones still wait.
    pub fn seal_if_sent(&mut self) -> io::Result<()> {
        if !self.sealed.is_empty() {
            return Ok(());
        }
        let Some(tls) = &mut self.tls else {
            std::mem::swap(&mut self.sealed, &mut self.outbox);
            return Ok(());
        };
        tls.seal(&self.outbox, &mut self.sealed)?;
        self.outbox.clear();
        self.outbox.shrink_to(KEPT_BYTES);
        Ok(())
    }

    /// The write buffers. They are empty once all has gone.
    #[cfg(feature = "shards")]
    pub fn buffers(&mut self) -> [&mut Vec<u8>; 2] {
        [&mut self.outbox, &mut self.sealed]
    }

    /// Whether TLS itself has something to send, such as its handshake.
    #[cfg(feature = "shards")]
    pub fn tls_wants_write(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Whether it has TLS, as every connection to another host does.
    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Bytes that wait for the socket.
    pub fn backlog(&self) -> usize {
        self.outbox.len() + self.sealed.len() - self.written
    }
}
