//! Any number of light agents on one thread. Each has its own connections, and dials, waits and backs off as a real
//! agent does.

use std::collections::BTreeSet;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use kaon_runtime::{Access, GREETING_TIMEOUT, Link, LinkError};
use kaon_schema::message::{Attach, Heartbeat, Hello, Joined};
use kaon_schema::{Message, Preamble, STORE_SHARD, VERSION, home_shard};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::light_agent::{LightAgent, Outbox};
use crate::wait_until;

/// The same values as a real agent uses, if its master has the default timeout.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];
/// The most agents whose timers are handled before the sockets are polled again.
const SLICE: usize = 256;

/// Light agents, named `light-0` and so on. They join again whenever they are cut off, until this is dropped.
pub struct Fleet {
    shared: Arc<Shared>,
    leaves_at_drop: bool,
}

#[derive(Default)]
struct Shared {
    joins: AtomicUsize,
    echoes: AtomicUsize,
    tasks: AtomicUsize,
    is_last_connection: AtomicBool,
    must_leave: AtomicBool,
}

impl Fleet {
    /// Waits until all have joined. With no certificate in `access` they use no TLS, and send no preamble.
    pub fn join(access: Access, count: usize, cpus_each: u32) -> Self {
        let now = Instant::now();
        let host = |number| Host {
            agent: LightAgent::new(format!("light-{number}"), cpus_each),
            session: None,
            connections: Vec::new(),
            due: now,
            pause: PAUSES[0],
        };
        let driver = Driver {
            address: access.masters[0].parse().expect("a test's master has a numeric address"),
            access,
            hosts: (0..count).map(host).collect(),
            timers: (0..count).map(|number| (now, number)).collect(),
            epoll: epoll::create(CreateFlags::CLOEXEC).expect("a descriptor is free"),
            outbox: Outbox::new(),
            shared: Arc::default(),
        };
        let fleet = Self { shared: driver.shared.clone(), leaves_at_drop: true };
        std::thread::spawn(move || driver.run());
        wait_until("light agents to join", || fleet.joins() >= count);
        fleet
    }

    /// How many times they have joined, in all.
    pub fn joins(&self) -> usize {
        self.shared.joins.load(Ordering::Relaxed)
    }

    /// How many of their heartbeats have been answered.
    pub fn echoes(&self) -> usize {
        self.shared.echoes.load(Ordering::Relaxed)
    }

    /// How many tasks they have been sent.
    pub fn tasks(&self) -> usize {
        self.shared.tasks.load(Ordering::Relaxed)
    }

    /// Keeps each agent connected until the master disconnects it. The agents don't rejoin.
    pub fn leave_to_master(mut self) {
        self.shared.is_last_connection.store(true, Ordering::Relaxed);
        self.leaves_at_drop = false;
    }
}

impl Drop for Fleet {
    /// Waits until their descriptors are free again.
    fn drop(&mut self) {
        if self.leaves_at_drop {
            self.shared.must_leave.store(true, Ordering::Relaxed);
            while Arc::strong_count(&self.shared) > 1 {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
}

struct Host {
    agent: LightAgent,
    session: Option<Joined>,
    /// The first leads to its home shard.
    connections: Vec<ShardConnection>,
    /// When it dials, gives up waiting for an answer, or sends a heartbeat.
    due: Instant,
    pause: Duration,
}

/// A connection to one shard.
struct ShardConnection {
    shard: u32,
    socket: Socket,
    /// What waits for the master's `Welcome`.
    early: Option<Vec<Message>>,
    awaits_room: bool,
}

enum Socket {
    Connecting(TcpStream),
    Open(Box<Link>),
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Connecting(socket) => socket.as_fd(),
            Self::Open(link) => link.as_fd(),
        }
    }
}

struct Driver {
    access: Access,
    address: SocketAddr,
    hosts: Vec<Host>,
    timers: BTreeSet<(Instant, usize)>,
    epoll: OwnedFd,
    outbox: Outbox,
    /// It is dropped last.
    shared: Arc<Shared>,
}

impl Driver {
    fn run(mut self) {
        let mut events = Vec::with_capacity(4 * SLICE);
        while let Some(&(due, _)) = self.timers.first()
            && !self.shared.must_leave.load(Ordering::Relaxed)
        {
            // epoll's own timeout is in milliseconds, which would send heartbeats in batches.
            let left = Timespec::try_from(due.saturating_duration_since(Instant::now())).ok();
            if poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], left.as_ref()) == Ok(1) {
                let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
            }
            for key in events.drain(..).map(|event: epoll::Event| event.data.u64()) {
                self.act((key >> 32) as usize, |driver, host| driver.on_ready(host, key as u32 as usize));
            }
            let now = Instant::now();
            let due = self.timers.iter().take_while(|(due, _)| *due <= now).take(SLICE);
            Vec::from_iter(due.map(|&(_, host)| host))
                .into_iter()
                .for_each(|host| self.act(host, Self::on_due));
        }
    }

    /// Sends the messages that an event produced. Any failure ends the agent's session.
    fn act(&mut self, number: usize, event: impl FnOnce(&mut Self, usize) -> Result<(), LinkError>) {
        if event(self, number).and_then(|()| self.send(number)).is_ok() {
            return;
        }
        self.outbox.clear();
        let host = &mut self.hosts[number];
        host.connections.clear();
        let pause = if host.session.take().is_some() { Duration::ZERO } else { host.pause };
        host.pause = (pause * 2).clamp(PAUSES[0], PAUSES[1]);
        if self.shared.is_last_connection.load(Ordering::Relaxed) {
            self.timers.remove(&(host.due, number));
        } else {
            self.set_timer(number, pause / 2 + part_of(pause / 2));
        }
    }

    fn set_timer(&mut self, number: usize, time: Duration) {
        let due = Instant::now() + time;
        self.timers.remove(&(std::mem::replace(&mut self.hosts[number].due, due), number));
        self.timers.insert((due, number));
    }

    fn on_due(&mut self, number: usize) -> Result<(), LinkError> {
        let host = &self.hosts[number];
        match &host.session {
            Some(joined) => {
                self.outbox.push((joined.shard, Heartbeat::default().into()));
                self.set_timer(number, Duration::from_micros(joined.heartbeat_us));
            }
            None if host.connections.is_empty() => {
                self.dial(number, home_shard(&host.agent.join.name), host.agent.join.clone().into())?;
                self.set_timer(number, GREETING_TIMEOUT);
            }
            None => return Err(LinkError::Silent),
        }
        Ok(())
    }

    fn dial(&mut self, number: usize, shard: u32, first: Message) -> Result<(), LinkError> {
        let family = if self.address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(family, SocketType::STREAM, flags, None).map_err(io::Error::from)?;
        if let Some(errno) =
            rustix::net::connect(&socket, &self.address).err().filter(|&it| it != Errno::INPROGRESS)
        {
            return Err(io::Error::from(errno).into());
        }
        let connections = &mut self.hosts[number].connections;
        let at = connections.len();
        epoll::add(&self.epoll, &socket, key(number, at), EventFlags::IN | EventFlags::OUT)
            .map_err(io::Error::from)?;
        let socket = Socket::Connecting(socket.into());
        connections.push(ShardConnection { shard, socket, early: Some(vec![first]), awaits_room: true });
        // On loopback it has connected already, unless the master's queue is full.
        self.on_ready(number, at)
    }

    fn on_ready(&mut self, number: usize, at: usize) -> Result<(), LinkError> {
        let connections = &mut self.hosts[number].connections;
        match connections.get_mut(at).map(|connection| &mut connection.socket) {
            None => return Ok(()),
            Some(Socket::Open(link)) => link.fill()?,
            Some(Socket::Connecting(socket)) if socket.peer_addr().is_err() => {
                return socket.take_error()?.map_or(Ok(()), |error| Err(error.into()));
            }
            Some(Socket::Connecting(_)) => {
                let mut connection = connections.remove(at);
                if let Socket::Connecting(socket) = connection.socket {
                    connection.socket =
                        Socket::Open(Box::new(greet(socket, connection.shard, &self.access)?));
                }
                connections.insert(at, connection);
            }
        }
        while let Socket::Open(link) = &mut self.hosts[number].connections[at].socket
            && let Some(message) = link.pop()?
        {
            self.on_message(number, at, message)?;
        }
        Ok(())
    }

    fn on_message(&mut self, number: usize, at: usize, message: Message) -> Result<(), LinkError> {
        let Host { agent, session, connections, .. } = &mut self.hosts[number];
        if let Message::Tasks(batch) = &message {
            self.shared.tasks.fetch_add(batch.tasks.len(), Ordering::Relaxed);
        }
        match message {
            Message::Welcome(_) => {
                if let ShardConnection { socket: Socket::Open(link), early, .. } = &mut connections[at] {
                    early.take().into_iter().flatten().for_each(|message| link.send(message));
                }
                if session.is_none() {
                    self.set_timer(number, GREETING_TIMEOUT);
                }
            }
            Message::Joined(joined) => {
                agent.on_joined(&joined, &mut self.outbox);
                connections[at].shard = joined.shard;
                // Real agents start at different times.
                let first_beat = part_of(Duration::from_micros(joined.heartbeat_us));
                *session = Some(joined);
                self.set_timer(number, first_beat);
                self.connection_to(number, STORE_SHARD)?;
                self.shared.joins.fetch_add(1, Ordering::Relaxed);
            }
            Message::Heartbeat(_) => _ = self.shared.echoes.fetch_add(1, Ordering::Relaxed),
            other => agent.on_message(other, connections[0].shard, &mut self.outbox)?,
        }
        Ok(())
    }

    /// Dials the shard, if this is the first message for it.
    fn connection_to(&mut self, number: usize, shard: u32) -> Result<&mut ShardConnection, LinkError> {
        let Host { agent, session, connections, .. } = &self.hosts[number];
        let at =
            connections.iter().position(|connection| connection.shard == shard).unwrap_or(connections.len());
        if at == connections.len() {
            let attach = Attach {
                agent: session.as_ref().ok_or(LinkError::Closed)?.agent,
                identity: agent.join.identity,
            };
            self.dial(number, shard, attach.into())?;
        }
        Ok(&mut self.hosts[number].connections[at])
    }

    fn send(&mut self, number: usize) -> Result<(), LinkError> {
        for (shard, message) in std::mem::take(&mut self.outbox) {
            match self.connection_to(number, shard)? {
                ShardConnection { socket: Socket::Open(link), early: None, .. } => link.send(message),
                ShardConnection { early, .. } => early.get_or_insert_default().push(message),
            }
        }
        for (at, connection) in self.hosts[number].connections.iter_mut().enumerate() {
            let Socket::Open(link) = &mut connection.socket else { continue };
            let awaits_room = link.flush();
            if std::mem::replace(&mut connection.awaits_room, awaits_room) != awaits_room {
                let flags = if awaits_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
                epoll::modify(&self.epoll, &connection.socket, key(number, at), flags)
                    .map_err(io::Error::from)?;
            }
        }
        Ok(())
    }
}

fn greet(socket: TcpStream, shard: u32, access: &Access) -> Result<Link, LinkError> {
    let mut link = match &*access.certificate {
        "" => socket.set_nodelay(true).map(|()| Link::local(socket, "a floor"))?,
        certificate => {
            kaon_runtime::open_tls(socket, "the master", certificate, &Preamble { shard }.to_bytes())?
        }
    };
    link.send(Hello {
        version: VERSION,
        oldest_version: VERSION,
        token: access.token.clone(),
        follows_masters: false,
    });
    Ok(link)
}

fn key(host: usize, connection: usize) -> EventData {
    EventData::new_u64((host as u64) << 32 | connection as u64)
}

fn part_of(time: Duration) -> Duration {
    time.mul_f64(f64::from(u32::from_le_bytes(kaon_runtime::tls::random())) / f64::from(u32::MAX))
}
