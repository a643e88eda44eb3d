//! What a shard sends, waits and receives with: a completion ring where io_uring can be set up, and epoll elsewhere.
//! Nothing outside this module knows which it has.

pub(crate) mod choice;
mod epoll;
mod provided_buffers;
#[cfg(test)]
mod tests;
mod uring;

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use self::choice::BackendError;
pub(super) use self::provided_buffers::FilledBuffer;
use super::mailbox::MAX_BATCHES;
use super::network::ConnId;

/// An exchange looks no further once it has this many events. A turn may adopt a mailbox full of connections, each with
/// a handshake of several messages, so with fewer a storm of them would pile up.
const ENOUGH_EVENTS: usize = 4 * MAX_BATCHES;

/// What [`Backend::exchange`] found. A connection's events are in order, and may come after its removal.
#[derive(Debug)]
pub(super) enum Event {
    /// These bytes have been read.
    Received(ConnId, FilledBuffer),
    /// The caller should read the socket once, and then call [`Backend::after_read`].
    Readable(ConnId),
    ReceiveFailed(ConnId, io::Error),
    /// The socket took only this many bytes of a send, or failed. A whole send has no event.
    ShortSend(ConnId, io::Result<usize>),
    Writable(ConnId),
}

/// Bytes for one socket.
pub(super) struct Outgoing<'a> {
    pub conn: ConnId,
    pub socket: BorrowedFd<'a>,
    pub bytes: &'a [u8],
}

pub(super) trait Backend {
    /// Starts to receive from a stream socket, which must stay open until it is removed.
    fn add(&mut self, conn: ConnId, socket: BorrowedFd<'_>) -> io::Result<()>;

    /// Lets go of a socket that is about to be closed.
    fn remove(&mut self, conn: ConnId, socket: BorrowedFd<'_>);

    /// Goes on receiving after an [`Event::Readable`].
    fn after_read(&mut self, conn: ConnId, socket: BorrowedFd<'_>);

    /// Asks for an [`Event::Writable`]. Once that has come, call it again with `false`.
    fn watch_writable(&mut self, conn: ConnId, socket: BorrowedFd<'_>, is_wanted: bool) -> io::Result<()>;

    /// Sends what each socket takes now, waits for an event or the timeout, and adds what has happened to `events`. It
    /// may return early. Each socket may be in `sends` once.
    fn exchange(
        &mut self,
        sends: &mut dyn Iterator<Item = Outgoing<'_>>,
        timeout: Option<Duration>,
        events: &mut Vec<Event>,
    );

    /// Stops receiving from every socket, and leaves them open. What was received until then is added to `events`.
    fn stop_receiving(&mut self, _events: &mut Vec<Event>) {}

    /// Whether it may take bytes from some socket without being asked again.
    fn is_receiving(&self) -> bool {
        false
    }

    /// The bytes of an [`Event::Received`] from the last exchange.
    fn bytes(&self, buffer: &FilledBuffer) -> &[u8];
}

/// The back end of a paused shard, which does no I/O.
pub(super) struct NoBackend;

impl Backend for NoBackend {
    fn add(&mut self, _: ConnId, _: BorrowedFd<'_>) -> io::Result<()> {
        Ok(())
    }

    fn remove(&mut self, _: ConnId, _: BorrowedFd<'_>) {}

    fn after_read(&mut self, _: ConnId, _: BorrowedFd<'_>) {}

    fn watch_writable(&mut self, _: ConnId, _: BorrowedFd<'_>, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn exchange(
        &mut self,
        _: &mut dyn Iterator<Item = Outgoing<'_>>,
        _: Option<Duration>,
        _: &mut Vec<Event>,
    ) {
        unreachable!("a paused shard doesn't wait")
    }

    fn bytes(&self, _: &FilledBuffer) -> &[u8] {
        unreachable!("a paused shard receives nothing")
    }
}

/// Makes a back end, which only the calling thread may use.
pub(super) fn open() -> Result<Box<dyn Backend>, BackendError> {
    choice::choose::<Box<dyn Backend>>(
        || Ok(Box::new(uring::Uring::new()?)),
        || Ok(Box::new(epoll::Epoll::new()?)),
    )
}
