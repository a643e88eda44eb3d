//! The epoll back end. It is level-triggered, so a socket that has more to read is simply reported again.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::{Backend, ENOUGH_EVENTS, Event, FilledBuffer, Outgoing};
use crate::shard::network::ConnId;

/// Longer timeouts need a newer kernel.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

pub(super) struct Epoll {
    poller: OwnedFd,
    ready: Vec<epoll::Event>,
}

impl Epoll {
    pub fn new() -> io::Result<Self> {
        Ok(Self { poller: epoll::create(CreateFlags::CLOEXEC)?, ready: Vec::with_capacity(ENOUGH_EVENTS) })
    }
}

impl Backend for Epoll {
    fn add(&mut self, conn: ConnId, socket: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.poller, socket, EventData::new_u64(conn.0), EventFlags::IN)?)
    }

    fn remove(&mut self, _: ConnId, socket: BorrowedFd<'_>) {
        // It fails only for a socket that couldn't be added.
        let _ = epoll::delete(&self.poller, socket);
    }

    fn after_read(&mut self, _: ConnId, _: BorrowedFd<'_>) {}

    fn watch_writable(&mut self, conn: ConnId, socket: BorrowedFd<'_>, is_wanted: bool) -> io::Result<()> {
        let flags = if is_wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        Ok(epoll::modify(&self.poller, socket, EventData::new_u64(conn.0), flags)?)
    }

    fn exchange(
        &mut self,
        sends: &mut dyn Iterator<Item = Outgoing<'_>>,
        mut timeout: Option<Duration>,
        events: &mut Vec<Event>,
    ) {
        for Outgoing { conn, socket, bytes } in sends {
            let sent = match rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) if count == bytes.len() => continue,
                Err(Errno::AGAIN) => Ok(0),
                other => other.map_err(io::Error::from),
            };
            events.push(Event::ShortSend(conn, sent));
            timeout = Some(Duration::ZERO);
        }
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout.min(LONGEST_WAIT)).ok());
        match epoll::wait(&self.poller, rustix::buffer::spare_capacity(&mut self.ready), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => panic!("a shard's epoll descriptor has stopped working: {errno}"),
        }
        for epoll::Event { data, flags, .. } in self.ready.drain(..) {
            let conn = ConnId(data.u64());
            if flags != EventFlags::OUT {
                events.push(Event::Readable(conn));
            }
            if flags.contains(EventFlags::OUT) {
                events.push(Event::Writable(conn));
            }
        }
    }

    fn bytes(&self, _: &FilledBuffer) -> &[u8] {
        unreachable!("epoll leaves reading to its caller")
    }
}
