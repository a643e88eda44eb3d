//! The io_uring back end: one completion ring for all of a shard's sockets. One `io_uring_enter` makes a turn's sends,
//! sleeps until the shard's deadline, and receives. Its cost doesn't depend on the number of connections.
//!
//! | Case | What happens |
//! |---|---|
//! | Bytes come | Each socket has one multishot receive, which puts them in a provided buffer |
//! | That receive ends: no buffer is free, the completion queue is full, or the stream is over | The shard reads the socket itself, and starts another receive. So a few busy peers that take all buffers starve nobody |
//! | A socket takes a whole send | There is no completion, so the call goes on to sleep |
//! | It takes less | The send fails at once, with the count. No send outlasts the call, so the kernel never keeps a shard's bytes |
//! | The completion queue overflows | The kernel keeps the rest in order, and the exchange collects all of it |
//!
//! The kernel tears a ring down some time after its process has gone. So no listener is in a ring, where it would keep
//! its port from a restarted daemon. Nor are sockets registered files: those close last of all, so peers would hear of
//! a daemon's death 25 ms later, and registering saves no time that can be measured.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use io_uring::squeue::{Entry, Flags};
use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode};
use rustix::net::{AddressFamily, Shutdown};

use super::provided_buffers::{self, ProvidedBuffers};
use super::{Backend, ENOUGH_EVENTS, Event, FilledBuffer, Outgoing};
use crate::shard::network::ConnId;

const SUBMISSIONS: u32 = 128;
/// The kernel also sizes by this the hash table in which it finds a request to cancel.
const COMPLETIONS: u32 = 2048;

/// The low bits of a request's user data. The rest is its connection.
mod request {
    pub const BITS: u32 = 3;
    pub const RECEIVE: u64 = 0;
    pub const SEND: u64 = 1;
    pub const WRITABLE: u64 = 2;
    pub const HANG_UP: u64 = 3;
    pub const CANCEL: u64 = 4;
}

fn user_data(conn: ConnId, request: u64) -> u64 {
    conn.0 << request::BITS | request
}

pub(super) struct Uring {
    ring: IoUring,
    buffers: ProvidedBuffers,
    wait_flags: EnterFlags,
    /// How many multishot receives have yet to end.
    receives: usize,
}

impl Uring {
    /// It makes each of io_uring's three system calls, since a seccomp filter may forbid any one.
    pub fn new() -> io::Result<Self> {
        Self::with_queues(SUBMISSIONS, COMPLETIONS)
    }

    pub fn with_queues(submissions: u32, completions: u32) -> io::Result<Self> {
        // Deferred task work came with Linux 6.1, after all else that is used here.
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(completions)
            .build(submissions)?;
        // SAFETY: both are dropped together, and the ring defers its work until it is entered.
        let buffers = unsafe { ProvidedBuffers::register(&ring) }?;
        ring.submit()?;
        // Otherwise the host's statistics count a sleeping shard as waiting for a disk.
        let wait_flags =
            if ring.params().is_feature_no_iowait() { EnterFlags::NO_IOWAIT } else { EnterFlags::empty() };
        Ok(Self { ring, buffers, wait_flags, receives: 0 })
    }

    /// Queues a request that points to no memory.
    fn push(&mut self, entry: &Entry) {
        // SAFETY: there is nothing to keep alive.
        unsafe { self.push_borrowing(entry) }
    }

    /// # Safety
    ///
    /// What the request points to must last until the kernel is done with it.
    unsafe fn push_borrowing(&mut self, entry: &Entry) {
        // SAFETY: the caller keeps the memory.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            self.enter(Some(Duration::ZERO));
        }
    }

    fn poll(&mut self, conn: ConnId, socket: BorrowedFd<'_>, events: libc::c_short, request: u64) {
        let poll = opcode::PollAdd::new(Fd(socket.as_raw_fd()), events as u32);
        self.push(&poll.build().user_data(user_data(conn, request)));
    }

    fn cancel_receive(&mut self, conn: ConnId) {
        let cancel = opcode::AsyncCancel::new(user_data(conn, request::RECEIVE)).build();
        self.push(&cancel.flags(Flags::SKIP_SUCCESS).user_data(user_data(conn, request::CANCEL)));
    }

    /// Submits every queued request, does deferred work, and waits for a completion.
    fn enter(&mut self, timeout: Option<Duration>) {
        let wanted = usize::from(timeout != Some(Duration::ZERO));
        let timeout = timeout.map(Timespec::from);
        let args = timeout.as_ref().map_or(SubmitArgs::new(), |timeout| SubmitArgs::new().timespec(timeout));
        loop {
            if let Err(error) =
                self.ring.submitter().submit_with_args_and_flags(wanted, &args, self.wait_flags)
            {
                match error.raw_os_error() {
                    Some(libc::ETIME | libc::EINTR | libc::EBUSY) => {}
                    // The kernel had no memory for a request, which is still queued.
                    Some(libc::EAGAIN | libc::ENOMEM) => std::thread::yield_now(),
                    _ => panic!("a shard's ring has stopped working: {error}"),
                }
            }
            if self.ring.submission().is_empty() {
                return;
            }
        }
    }

    /// Takes every completion. The overflow may hold a short send, which must not pass for a whole one.
    fn collect(&mut self, events: &mut Vec<Event>) {
        loop {
            let Some(completion) = self.ring.completion().next() else {
                if !self.ring.submission().cq_overflow() {
                    return;
                }
                self.enter(Some(Duration::ZERO));
                continue;
            };
            let (data, flags) = (completion.user_data(), completion.flags());
            let conn = ConnId(data >> request::BITS);
            let result = usize::try_from(completion.result()).map_err(|_| -completion.result());
            match data & ((1 << request::BITS) - 1) {
                request::RECEIVE => self.on_receive(conn, result, flags, events),
                request::SEND if result == Err(libc::EAGAIN) => events.push(Event::ShortSend(conn, Ok(0))),
                request::SEND => {
                    events.push(Event::ShortSend(conn, result.map_err(io::Error::from_raw_os_error)))
                }
                request::WRITABLE => events.push(Event::Writable(conn)),
                request::HANG_UP => self.cancel_receive(conn),
                _ => {}
            }
        }
    }

    fn on_receive(&mut self, conn: ConnId, result: Result<usize, i32>, flags: u32, events: &mut Vec<Event>) {
        if let Some(id) = cqueue::buffer_select(flags) {
            events.push(Event::Received(conn, self.buffers.take(id, result.unwrap_or(0))));
        }
        if cqueue::more(flags) {
            return;
        }
        self.receives -= 1;
        match result {
            Ok(_) | Err(libc::ENOBUFS | libc::ECANCELED | libc::EAGAIN | libc::EINTR) => {
                events.push(Event::Readable(conn));
            }
            Err(errno) => events.push(Event::ReceiveFailed(conn, io::Error::from_raw_os_error(errno))),
        }
    }
}

impl Backend for Uring {
    fn add(&mut self, conn: ConnId, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.after_read(conn, socket);
        // On some kernels, a multishot receive misses the end of a Unix stream that comes together with its last bytes.
        if rustix::net::sockopt::socket_domain(socket)? == AddressFamily::UNIX {
            self.poll(conn, socket, libc::POLLRDHUP, request::HANG_UP);
        }
        Ok(())
    }

    fn remove(&mut self, conn: ConnId, socket: BorrowedFd<'_>) {
        // Requests keep a socket open. This tells the peer at once, and ends the polls.
        let _ = rustix::net::shutdown(socket, Shutdown::Both);
        self.cancel_receive(conn);
        // A request that stayed queued would find another socket under this number.
        self.enter(Some(Duration::ZERO));
    }

    fn after_read(&mut self, conn: ConnId, socket: BorrowedFd<'_>) {
        self.receives += 1;
        let receive = opcode::RecvMulti::new(Fd(socket.as_raw_fd()), provided_buffers::GROUP);
        self.push(&receive.build().user_data(user_data(conn, request::RECEIVE)));
    }

    fn watch_writable(&mut self, conn: ConnId, socket: BorrowedFd<'_>, is_wanted: bool) -> io::Result<()> {
        if is_wanted {
            self.poll(conn, socket, libc::POLLOUT, request::WRITABLE);
        }
        Ok(())
    }

    fn exchange(
        &mut self,
        sends: &mut dyn Iterator<Item = Outgoing<'_>>,
        timeout: Option<Duration>,
        events: &mut Vec<Event>,
    ) {
        self.buffers.give_back();
        for Outgoing { conn, socket, bytes } in sends {
            let len = i32::try_from(bytes.len()).expect("a connection's backlog is bounded") as u32;
            let send = opcode::Send::new(Fd(socket.as_raw_fd()), bytes.as_ptr(), len);
            // `MSG_WAITALL` makes a short send a failure, which has a completion.
            let send = send.flags(libc::MSG_DONTWAIT | libc::MSG_WAITALL | libc::MSG_NOSIGNAL).build();
            let send = send.flags(Flags::SKIP_SUCCESS).user_data(user_data(conn, request::SEND));
            // SAFETY: it is submitted before this function returns, and `MSG_DONTWAIT` ends it during that submission.
            unsafe { self.push_borrowing(&send) };
        }
        if timeout != Some(Duration::ZERO) || !self.ring.submission().is_empty() {
            self.enter(timeout);
        }
        self.collect(events);
        // Since Linux 6.13, one call does the receives of only 20 sockets, and flags that more wait. The flag can
        // outlast its work, so a call that brings nothing is the last.
        while self.ring.submission().taskrun() && events.len() < ENOUGH_EVENTS {
            let before = events.len();
            self.enter(Some(Duration::ZERO));
            self.collect(events);
            if events.len() == before {
                break;
            }
        }
    }

    fn stop_receiving(&mut self, events: &mut Vec<Event>) {
        self.buffers.give_back();
        while self.is_receiving() {
            let cancel = opcode::AsyncCancel2::new(CancelBuilder::any()).build();
            self.push(&cancel.user_data(user_data(ConnId(0), request::CANCEL)));
            self.enter(None);
            self.collect(events);
        }
    }

    fn is_receiving(&self) -> bool {
        self.receives > 0
    }

    fn bytes(&self, buffer: &FilledBuffer) -> &[u8] {
        self.buffers.bytes(buffer)
    }
}
