//! The thread that makes TCP and HTTP health checks. It never waits for one of them alone.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use kaon_runtime::{Mailbox, Sender};
use kaon_schema::message::{Checked, RunCheck};
use kaon_schema::{CheckKind, HealthCheck};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::instance::Instance;
use super::sockets::{FirstProcess, Sockets};
use crate::shard::Mail;
use kaon_launcher::cgroups::is_shortage;

/// As in `HTTP/1.1 200`.
const STATUS_BYTES: usize = 12;
/// What is read of an answer. A server that is hung up on sooner logs an error.
const ANSWER_BYTES: usize = 256 << 10;
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// One try at one check. An instance has at most one of each of its checks under way.
#[derive(Debug)]
pub struct Probe {
    check: RunCheck,
    process: FirstProcess,
    port: u16,
    /// Absent for a TCP check.
    path: Option<String>,
    timeout: Duration,
}

impl Probe {
    pub(super) fn new(check: RunCheck, rule: &HealthCheck, instance: &Instance) -> Self {
        let port =
            rule.port.or(instance.shown.ports.get(rule.port_index as usize).copied()).unwrap_or(0) as u16;
        let path = (rule.kind == CheckKind::Http).then(|| rule.target.clone());
        Self { check, process: instance.process, port, path, timeout: Duration::from_micros(rule.timeout_us) }
    }

    fn verdict(&self, outcome: io::Result<()>) -> Mail {
        let request = self.path.as_ref().map(|path| format!("GET {path} on ")).unwrap_or_default();
        let failure = outcome.err().map(|error| format!("{request}port {}: {error}", self.port));
        Mail::Checked(Checked { check: self.check.clone(), failure: failure.unwrap_or_default() })
    }
}

struct Flight {
    probe: Probe,
    socket: TcpStream,
    address: SocketAddr,
    deadline: Instant,
    has_asked: bool,
    /// The start of the answer, and how much of it has come.
    head: Vec<u8>,
    answer_bytes: usize,
}

impl Flight {
    /// For a socket that is ready. Returns whether there is nothing more to wait for.
    fn advance(&mut self, buffer: &mut [u8]) -> io::Result<bool> {
        if !std::mem::replace(&mut self.has_asked, true) {
            self.socket.take_error()?.map_or(Ok(()), Err)?;
            let (Some(path), address) = (&self.probe.path, self.address) else { return Ok(true) };
            let request = format!(
                "GET {path} HTTP/1.1\r\nHost: {address}\r\nUser-Agent: kaon\r\nConnection: close\r\n\r\n"
            );
            return self.socket.write_all(request.as_bytes()).map(|()| false);
        }
        let count = match self.socket.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(_) if self.head.len() == STATUS_BYTES => 0,
            other => other?,
        };
        let has_status_now = self.head.len() < STATUS_BYTES && self.head.len() + count >= STATUS_BYTES;
        self.head.extend(buffer[..count].iter().take(STATUS_BYTES - self.head.len()));
        if has_status_now {
            // A server may keep the connection open all the same.
            self.deadline = self.deadline.min(Instant::now() + Duration::from_millis(100));
        }
        self.answer_bytes += count;
        Ok(count == 0 || self.answer_bytes >= ANSWER_BYTES)
    }

    fn outcome(&self) -> io::Result<()> {
        let status = self
            .head
            .strip_prefix(b"HTTP/1.")
            .and_then(|rest| str::from_utf8(rest.get(2..5)?).ok()?.parse().ok());
        match status {
            _ if self.probe.path.is_none() => Ok(()),
            Some(200..400u16) => Ok(()),
            Some(status) => Err(io::Error::other(format!("status {status}"))),
            None => Err(io::Error::other("the answer is not HTTP")),
        }
    }
}

/// Serves for the rest of the process's life.
pub(crate) fn run(mailbox: &Mailbox<Probe>, mut home: Sender<Mail>) {
    let (mut flights, mut buffer) = (Vec::<Flight>::new(), vec![0; 64 << 10]);
    // The probes for which there was no descriptor. That says nothing of an instance's health.
    let (mut sockets, mut postponed) = (Sockets::default(), Vec::<Probe>::new());
    loop {
        let (has_mail, ready) = wait(mailbox, &flights, (!postponed.is_empty()).then_some(SHORTAGE_PAUSE));
        let (now, mut ready) = (Instant::now(), ready.into_iter());
        flights.retain_mut(|flight| {
            let is_over = if ready.next() == Some(true) { flight.advance(&mut buffer) } else { Ok(false) };
            let outcome = match is_over {
                Ok(false) if now < flight.deadline => return true,
                Ok(false) if flight.head.len() < STATUS_BYTES => Err(io::Error::other("no answer in time")),
                other => other.and_then(|_| flight.outcome()),
            };
            home.push(flight.probe.verdict(outcome));
            false
        });
        if has_mail {
            mailbox.acknowledge();
        }
        let new = std::iter::from_fn(|| mailbox.take()).flatten();
        for probe in std::mem::take(&mut postponed).into_iter().chain(new) {
            match sockets.connect(probe.process, probe.port) {
                Ok((socket, address)) => {
                    let deadline = Instant::now() + probe.timeout;
                    flights.push(Flight {
                        probe,
                        socket,
                        address,
                        deadline,
                        has_asked: false,
                        head: Vec::new(),
                        answer_bytes: 0,
                    });
                }
                Err(error) if is_shortage(&error) => postponed.push(probe),
                Err(error) => home.push(probe.verdict(Err(error))),
            }
        }
        home.flush_blocking();
    }
}

/// Returns whether the mailbox is ready, and the same for each flight.
fn wait(mailbox: &Mailbox<Probe>, flights: &[Flight], longest: Option<Duration>) -> (bool, Vec<bool>) {
    let wanted = |flight: &Flight| if flight.has_asked { PollFlags::IN } else { PollFlags::OUT };
    let sockets = flights.iter().map(|flight| PollFd::new(&flight.socket, wanted(flight)));
    let mut polled = Vec::from_iter(sockets.chain([PollFd::new(mailbox, PollFlags::IN)]));
    let left = flights
        .iter()
        .map(|flight| flight.deadline.saturating_duration_since(Instant::now()))
        .chain(longest)
        .min();
    // After an error nothing is ready, and deadlines still pass.
    let _ = rustix::event::poll(&mut polled, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
    let mut ready = Vec::from_iter(polled.iter().map(|it| !it.revents().is_empty()));
    (ready.pop() == Some(true), ready)
}
