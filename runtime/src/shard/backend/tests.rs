//! Both back ends on real sockets, and the ring at each of its limits.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, sockopt};

use super::epoll::Epoll;
use super::provided_buffers::{BUFFER_BYTES, BUFFERS};
use super::uring::Uring;
use super::*;

const PATIENCE: Duration = Duration::from_secs(20);

/// Drives a back end as a shard does, and keeps all that it reports.
struct Driver {
    backend: Box<dyn Backend>,
    sockets: BTreeMap<ConnId, OwnedFd>,
    next_id: u64,
    received: BTreeMap<ConnId, Vec<u8>>,
    ended: BTreeSet<ConnId>,
    writable: BTreeSet<ConnId>,
    /// How often it was told to read a socket itself.
    own_reads: usize,
}

impl Driver {
    fn new(backend: impl Backend + 'static) -> Self {
        let (sockets, received, ended, writable) = Default::default();
        Self { backend: Box::new(backend), sockets, next_id: 0, received, ended, writable, own_reads: 0 }
    }

    /// There is none where the host forbids io_uring.
    fn ring(submissions: u32, completions: u32) -> Option<Self> {
        choice::probe_uring().inspect_err(|why| eprintln!("skipped: {why}")).ok()?;
        Some(Self::new(Uring::with_queues(submissions, completions).unwrap()))
    }

    fn both() -> impl Iterator<Item = Self> {
        Self::ring(128, 2048).into_iter().chain([Self::new(Epoll::new().unwrap())])
    }

    fn add(&mut self, socket: impl Into<OwnedFd>) -> ConnId {
        let (conn, socket) = (ConnId(self.next_id), socket.into());
        self.next_id += 1;
        self.backend.add(conn, socket.as_fd()).unwrap();
        self.sockets.insert(conn, socket);
        self.received.insert(conn, Vec::new());
        conn
    }

    fn add_unix(&mut self) -> (ConnId, UnixStream) {
        let (ours, peer) = UnixStream::pair().unwrap();
        peer.set_read_timeout(Some(PATIENCE)).unwrap();
        (self.add(ours), peer)
    }

    fn add_tcp(&mut self) -> (ConnId, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        peer.set_read_timeout(Some(PATIENCE)).unwrap();
        (self.add(listener.accept().unwrap().0), peer)
    }

    fn remove(&mut self, conn: ConnId) {
        self.backend.remove(conn, self.sockets.remove(&conn).unwrap().as_fd());
    }

    /// Returns the short sends.
    fn exchange(
        &mut self,
        sends: &[(ConnId, &[u8])],
        timeout: Duration,
    ) -> BTreeMap<ConnId, io::Result<usize>> {
        let (mut events, mut short_sends) = (Vec::new(), BTreeMap::new());
        let mut sends =
            sends.iter().map(|&(conn, bytes)| Outgoing { conn, socket: self.sockets[&conn].as_fd(), bytes });
        self.backend.exchange(&mut sends, Some(timeout), &mut events);
        for event in events {
            match event {
                Event::Received(conn, buffer) => {
                    self.received.get_mut(&conn).unwrap().extend(self.backend.bytes(&buffer));
                }
                Event::Readable(conn) => self.read(conn),
                Event::ReceiveFailed(conn, _) => self.end(conn),
                Event::ShortSend(conn, sent) => assert!(short_sends.insert(conn, sent).is_none()),
                Event::Writable(conn) => _ = self.writable.insert(conn),
            }
        }
        short_sends
    }

    fn read(&mut self, conn: ConnId) {
        let Some(socket) = self.sockets.get(&conn) else { return };
        self.own_reads += 1;
        let mut bytes = vec![0; 64 << 10];
        match rustix::net::recv(socket, &mut bytes[..], RecvFlags::DONTWAIT) {
            Ok((count @ 1.., _)) => self.received.get_mut(&conn).unwrap().extend(&bytes[..count]),
            Err(Errno::AGAIN) => {}
            _ => return self.end(conn),
        }
        self.backend.after_read(conn, socket.as_fd());
    }

    fn end(&mut self, conn: ConnId) {
        if self.sockets.contains_key(&conn) {
            self.remove(conn);
            self.ended.insert(conn);
        }
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !is_done(self) {
            self.exchange(&[], PATIENCE);
            assert!(Instant::now() < deadline, "it never happened");
        }
    }
}

/// Bytes in which any loss, repeat or swap shows.
fn pattern(seed: u64, len: usize) -> Vec<u8> {
    (seed << 32..).flat_map(u64::to_le_bytes).take(len).collect()
}

/// Sends what the socket takes now, and returns that.
fn fill(peer: impl AsFd, seed: u64) -> Vec<u8> {
    let mut bytes = pattern(seed, 1 << 20);
    bytes.truncate(rustix::net::send(peer, &bytes, SendFlags::DONTWAIT).unwrap());
    bytes
}

#[test]
fn a_whole_send_does_not_end_the_wait() {
    for mut driver in Driver::both() {
        let (conn, mut peer) = driver.add_tcp();
        let timeout = Duration::from_millis(30);
        // The teardown of an earlier ring interrupts one wait of its thread.
        assert!((0..5).any(|_| {
            let (started, mut bytes) = (Instant::now(), [0; 4]);
            assert!(driver.exchange(&[(conn, b"ping")], timeout).is_empty());
            let waited = started.elapsed();
            peer.read_exact(&mut bytes).unwrap();
            assert_eq!(&bytes, b"ping");
            waited >= timeout
        }));
    }
}

#[test]
fn one_receive_serves_more_messages_than_there_are_buffers() {
    let Some(mut driver) = Driver::ring(128, 2048) else { return };
    let (conn, mut peer) = driver.add_unix();
    let bytes = pattern(1, 8 * 5 * BUFFERS as usize);
    for (count, message) in (1..).zip(bytes.chunks(8)) {
        peer.write_all(message).unwrap();
        driver.run_until(|driver| driver.received[&conn].len() == 8 * count);
    }
    assert_eq!((&driver.received[&conn], driver.own_reads), (&bytes, 0));
}

#[test]
fn one_exchange_reports_every_socket_that_has_bytes() {
    for mut driver in Driver::both() {
        let mut peers = Vec::from_iter((0..150).map(|_| driver.add_unix().1));
        driver.exchange(&[], Duration::ZERO);
        for peer in &mut peers {
            peer.write_all(b"!").unwrap();
        }
        driver.exchange(&[], PATIENCE);
        assert!(driver.received.values().all(|bytes| bytes == b"!"));
    }
}

#[test]
fn peers_that_take_every_buffer_lose_nothing_and_starve_nobody() {
    let Some(mut driver) = Driver::ring(128, 2048) else { return };
    let busy = Vec::from_iter((0..16).map(|_| driver.add_unix()));
    let (quiet, mut quiet_peer) = driver.add_unix();
    let mut sent = vec![Vec::new(); busy.len()];
    for round in 1..=5 {
        for ((conn, peer), sent) in busy.iter().zip(&mut sent) {
            if driver.received[conn].len() == sent.len() {
                sent.extend(fill(peer, conn.0 + 100 * round));
            }
        }
        quiet_peer.write_all(b"!").unwrap();
        driver.exchange(&[], PATIENCE);
        assert_eq!(driver.received[&quiet].len() as u64, round);
    }
    assert!(sent.concat().len() > BUFFERS as usize * BUFFER_BYTES && driver.own_reads > 0);
    for ((conn, _), sent) in busy.iter().zip(&sent) {
        driver.run_until(|driver| driver.received[conn].len() >= sent.len());
        assert!(driver.received[conn] == *sent);
    }
}

#[test]
fn an_end_that_comes_with_the_last_bytes_is_seen_after_them() {
    for mut driver in Driver::both() {
        let ((unix, unix_peer), (tcp, tcp_peer)) = (driver.add_unix(), driver.add_tcp());
        driver.exchange(&[], Duration::ZERO);
        let sent = [fill(unix_peer, 1), fill(tcp_peer, 2)];
        driver.run_until(|driver| driver.ended.len() == 2);
        assert!([&driver.received[&unix], &driver.received[&tcp]] == sent.each_ref());
    }
}

#[test]
fn a_reset_ends_a_connection_and_a_send_to_a_closed_one_fails() {
    for mut driver in Driver::both() {
        let ((reset, tcp_peer), (closed, unix_peer)) = (driver.add_tcp(), driver.add_unix());
        driver.exchange(&[], Duration::ZERO);
        sockopt::set_socket_linger(&tcp_peer, Some(Duration::ZERO)).unwrap();
        drop((tcp_peer, unix_peer));
        let failed = driver.exchange(&[(closed, b"late")], PATIENCE).remove(&closed).unwrap();
        assert_eq!(failed.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        driver.run_until(|driver| driver.ended.contains(&reset));
    }
}

#[test]
fn a_short_send_says_exactly_what_went_and_holds_up_nothing() {
    for mut driver in Driver::both() {
        let ((conn, mut peer), bytes) = (driver.add_tcp(), pattern(1, 32 << 20));
        let mut sent = driver.exchange(&[(conn, &bytes)], PATIENCE).remove(&conn).unwrap().unwrap();
        assert!((1..bytes.len()).contains(&sent));
        let reader = std::thread::spawn(move || {
            let mut read = Vec::new();
            peer.read_to_end(&mut read).map(|_| read).unwrap()
        });
        loop {
            driver.backend.watch_writable(conn, driver.sockets[&conn].as_fd(), true).unwrap();
            driver.run_until(|driver| driver.writable.contains(&conn));
            driver.writable.clear();
            driver.backend.watch_writable(conn, driver.sockets[&conn].as_fd(), false).unwrap();
            match driver.exchange(&[(conn, &bytes[sent..])], Duration::ZERO).remove(&conn) {
                Some(count) => sent += count.unwrap(),
                None => break,
            }
        }
        driver.remove(conn);
        assert!(reader.join().unwrap() == bytes);
    }
}

#[test]
fn a_removed_socket_is_let_go_and_its_successor_keeps_its_own_bytes() {
    let is_open = |inode: u64| {
        let table = std::fs::read_to_string("/proc/net/unix").unwrap();
        table.lines().any(|line| line.split_whitespace().nth(6) == Some(&inode.to_string()))
    };
    for mut driver in Driver::both() {
        for has_waited in [false, true] {
            let (old, mut old_peer) = driver.add_unix();
            let inode = rustix::fs::fstat(&driver.sockets[&old]).unwrap().st_ino;
            fill(&driver.sockets[&old], 1);
            driver.backend.watch_writable(old, driver.sockets[&old].as_fd(), true).unwrap();
            if has_waited {
                driver.exchange(&[], Duration::ZERO);
            }
            assert!(is_open(inode));

            let mut socket = driver.sockets.remove(&old).unwrap();
            driver.backend.remove(old, socket.as_fd());
            let ((successor, mut peer), number) = (UnixStream::pair().unwrap(), socket.as_raw_fd());
            rustix::io::dup2(successor, &mut socket).unwrap();
            let new = driver.add(socket);
            assert_eq!(driver.sockets[&new].as_raw_fd(), number);
            peer.write_all(b"new").unwrap();
            driver.run_until(|driver| driver.received[&new] == b"new");

            old_peer.read_to_end(&mut Vec::new()).unwrap();
            drop(old_peer);
            assert!(driver.received[&old].is_empty() && !is_open(inode));
        }
    }
}

#[test]
fn full_queues_lose_no_bytes_and_no_short_send() {
    let Some(mut driver) = Driver::ring(4, 4) else { return };
    let mut peers = Vec::from_iter((0..50).map(|_| driver.add_unix()));
    driver.exchange(&[], Duration::ZERO);
    for round in 1..=3 {
        for (conn, peer) in &mut peers {
            peer.write_all(&pattern(conn.0, 3 * BUFFER_BYTES)[(round - 1) * BUFFER_BYTES..][..BUFFER_BYTES])
                .unwrap();
        }
        driver.run_until(|driver| driver.received.values().all(|bytes| bytes.len() == round * BUFFER_BYTES));
    }
    assert!(driver.received.iter().all(|(conn, bytes)| *bytes == pattern(conn.0, 3 * BUFFER_BYTES)));
    assert!(driver.own_reads > 0, "an overflow ends a multishot receive");

    let bytes = pattern(1, 8 << 20);
    let sends = Vec::from_iter(peers.iter().map(|&(conn, _)| (conn, &bytes[..])));
    let short_sends = driver.exchange(&sends, PATIENCE);
    assert_eq!(short_sends.len(), peers.len());
    for ((_, peer), sent) in peers.iter().zip(short_sends.into_values()) {
        assert_eq!(rustix::io::ioctl_fionread(peer).unwrap(), sent.unwrap() as u64);
    }
}
