//! A direct client's connections to agents: dialing them, and waiting for them and for the master at once.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_runtime::{DialError, Link, LinkError, Mailbox, Sender};
use kaon_schema::message::{Granted, Heartbeat, Installed, Present};
use kaon_schema::{AgentId, LeaseId, Message};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::client::Door;

/// How long an agent that can't be reached is left alone.
const AVOIDANCE: Duration = Duration::from_secs(5);
/// Every other token is an agent's id.
const MASTER: u64 = u64::MAX;
const MAILBOX: u64 = u64::MAX - 1;

const REDIAL_PAUSE: Duration = Duration::from_millis(200);

enum Mail {
    /// The outcome of a dial, and the lease whose secret it showed.
    Agent(AgentId, LeaseId, Result<Link, DialError>),
    Master(Link),
}

pub(crate) enum News {
    Message(AgentId, Message),
    /// The connection has ended, and these leases with it.
    Gone(AgentId, Vec<LeaseId>),
    Unreachable(String),
    AvoidanceChanged,
}

/// Waits for a holder's sockets, with no need for the holder.
#[derive(Clone)]
pub(crate) struct Poller {
    epoll: Arc<OwnedFd>,
    waker: Sender<Mail>,
}

/// The sockets that a wait has found ready.
pub(crate) struct Ready(Vec<epoll::Event>);

impl Poller {
    /// A signal ends the wait early.
    pub fn wait(&self, time: Duration) -> Ready {
        let (mut events, timeout) = (Vec::with_capacity(32), Timespec::try_from(time).ok());
        let _ = epoll::wait(&*self.epoll, rustix::buffer::spare_capacity(&mut events), timeout.as_ref());
        Ready(events)
    }

    /// Ends the present wait, or the next.
    pub fn wake(&self) {
        self.waker.ring();
    }
}

impl Ready {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_master(&self) -> bool {
        self.tokens().any(|token| token == MASTER)
    }

    fn tokens(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|event| { event.data }.u64())
    }
}

enum Peer {
    /// With the secret of this lease. The others are shown once that is done.
    Dialing(LeaseId, Vec<Installed>),
    Connected {
        link: Box<Link>,
        awaits_room: bool,
    },
}

pub(crate) struct Peers {
    poller: Poller,
    mailbox: Mailbox<Mail>,
    stays_remote: bool,
    peers: FxHashMap<AgentId, Peer>,
    names: FxHashMap<AgentId, String>,
    leases: BTreeMap<LeaseId, AgentId>,
    avoided: BTreeMap<AgentId, Instant>,
    to_flush: Vec<AgentId>,
    pub news: VecDeque<News>,
    /// A connection in place of the one that was lost, which is waited for already.
    pub new_master: Option<Link>,
}

impl Peers {
    pub fn new(master: &Link, stays_remote: bool) -> io::Result<Self> {
        let (epoll, (waker, mailbox)) = (Arc::new(epoll::create(CreateFlags::CLOEXEC)?), Mailbox::new()?);
        epoll::add(&*epoll, master, EventData::new_u64(MASTER), EventFlags::IN)?;
        epoll::add(&*epoll, &mailbox, EventData::new_u64(MAILBOX), EventFlags::IN)?;
        let (peers, names, leases, avoided, to_flush, news) = Default::default();
        Ok(Self {
            poller: Poller { epoll, waker },
            mailbox,
            stays_remote,
            peers,
            names,
            leases,
            avoided,
            to_flush,
            news,
            new_master: None,
        })
    }

    pub fn poller(&self) -> Poller {
        self.poller.clone()
    }

    pub fn name(&self, agent: AgentId) -> &str {
        self.names.get(&agent).map_or("", String::as_str)
    }

    pub fn avoided(&self) -> impl Iterator<Item = AgentId> {
        self.avoided.keys().copied()
    }

    pub fn has_leases(&self) -> bool {
        self.leases.values().any(|agent| matches!(self.peers.get(agent), Some(Peer::Connected { .. })))
    }

    pub fn on_granted(
        &mut self,
        Granted { agent, name, mut endpoint, installed, .. }: Granted,
        now: Instant,
    ) {
        let lease = installed.lease;
        self.leases.insert(lease, agent);
        self.names.insert(agent, name);
        match self.peers.get_mut(&agent) {
            Some(Peer::Dialing(_, others)) => others.push(installed),
            Some(Peer::Connected { .. }) => self.send(agent, Present { secret: installed.secret }.into()),
            None => {
                if self.stays_remote {
                    endpoint.socket.clear();
                }
                self.peers.insert(agent, Peer::Dialing(lease, Vec::new()));
                let mut mailbox = self.poller.waker.clone();
                let dial = move || {
                    mailbox.send_blocking(Mail::Agent(
                        agent,
                        lease,
                        kaon_runtime::dial(&endpoint, installed.shard, &installed.secret),
                    ))
                };
                if let Err(error) = std::thread::Builder::new().name("kaon-dial".into()).spawn(dial) {
                    self.avoid(agent, error, now);
                }
            }
        }
    }

    pub fn send(&mut self, agent: AgentId, message: Message) {
        if let Some(Peer::Connected { link, .. }) = self.peers.get_mut(&agent) {
            link.send(message);
            self.to_flush.extend((self.to_flush.last() != Some(&agent)).then_some(agent));
        }
    }

    /// Tells every agent that this client is alive.
    pub fn beat(&mut self) {
        Vec::from_iter(self.peers.keys().copied())
            .into_iter()
            .for_each(|agent| self.send(agent, Heartbeat {}.into()));
    }

    /// Dials until the master answers, or this is dropped.
    pub fn redial_master(&mut self, lost: &Link, door: Door) -> io::Result<()> {
        epoll::delete(&*self.poller.epoll, lost)?;
        lost.hang_up();
        let mailbox = self.poller.waker.clone();
        let redial = move || {
            while mailbox.deliver(Vec::new()) {
                match door.renewed().dial(u32::from_le_bytes(kaon_runtime::tls::random())) {
                    Ok(link) => {
                        mailbox.deliver(vec![Mail::Master(link)]);
                        return;
                    }
                    Err(_) => std::thread::sleep(REDIAL_PAUSE),
                }
            }
        };
        std::thread::Builder::new().name("kaon-dial".into()).spawn(redial).map(drop)
    }

    pub fn send_by_lease(&mut self, lease: LeaseId, message: Message) {
        if let Some(&agent) = self.leases.get(&lease) {
            self.send(agent, message);
        }
    }

    /// An agent has another id under each start of the master.
    pub fn drop_named(&mut self, name: &str) {
        for agent in Vec::from_iter(self.peers.keys().copied().filter(|&agent| self.name(agent) == name)) {
            // The master's word can overtake the last reports of an agent that has stopped.
            while self.is_readable(agent) {
                self.read_agent(agent);
            }
            self.drop_agent(agent);
        }
    }

    /// Drops the agents whose hosts have left this client unanswered for `limit`. They have ended its tasks by then.
    pub fn drop_unreachable(&mut self, limit: Duration) {
        let is_gone = |peer: &Peer| matches!(peer, Peer::Connected { link, .. } if link.is_peer_gone(limit));
        let gone = self.peers.iter().filter(|(_, peer)| is_gone(peer)).map(|(&agent, _)| agent);
        for agent in Vec::from_iter(gone) {
            self.drop_agent(agent);
        }
    }

    fn is_readable(&self, agent: AgentId) -> bool {
        let Some(Peer::Connected { link, .. }) = self.peers.get(&agent) else { return false };
        poll(&mut [PollFd::new(&**link, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn drop_agent(&mut self, agent: AgentId) {
        if let Some(peer) = self.peers.remove(&agent) {
            // A forked child may hold the socket too, which would keep it open, and in the poller.
            if let Peer::Connected { link, .. } = peer {
                let _ = epoll::delete(&*self.poller.epoll, &*link);
                link.hang_up();
            }
            let leases = self.leases.extract_if(.., |_, holder| *holder == agent).map(|(lease, _)| lease);
            self.news.push_back(News::Gone(agent, leases.collect()));
        }
    }

    pub fn read(&mut self, ready: &Ready, now: Instant) {
        for token in ready.tokens() {
            match token {
                MASTER => {}
                MAILBOX => {
                    self.mailbox.acknowledge();
                    while let Some(batch) = self.mailbox.take() {
                        for mail in batch {
                            match mail {
                                Mail::Agent(agent, lease, dialed) => {
                                    self.on_dialed(agent, lease, dialed, now)
                                }
                                Mail::Master(link) => {
                                    let watched = epoll::add(
                                        &*self.poller.epoll,
                                        &link,
                                        EventData::new_u64(MASTER),
                                        EventFlags::IN,
                                    );
                                    self.new_master = watched.is_ok().then_some(link);
                                }
                            }
                        }
                    }
                }
                agent => self.read_agent(AgentId(agent)),
            }
        }
    }

    /// Stops avoiding agents that have been left alone long enough, and says when the next has.
    pub fn retry(&mut self, now: Instant) -> Option<Instant> {
        if self.avoided.extract_if(.., |_, until| *until <= now).count() > 0 {
            self.news.push_back(News::AvoidanceChanged);
        }
        self.avoided.values().copied().min()
    }

    /// What goes to the master is so little that its socket always has room, or will by the next heartbeat.
    pub fn flush(&mut self, master: &mut Link) {
        for agent in self.to_flush.drain(..) {
            let Some(Peer::Connected { link, awaits_room }) = self.peers.get_mut(&agent) else { continue };
            let is_full = link.flush();
            if std::mem::replace(awaits_room, is_full) != is_full {
                let wanted = if is_full { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
                let _ = epoll::modify(&*self.poller.epoll, &**link, EventData::new_u64(agent.0), wanted);
            }
        }
        master.flush();
    }

    fn on_dialed(&mut self, agent: AgentId, lease: LeaseId, dialed: Result<Link, DialError>, now: Instant) {
        let Some(Peer::Dialing(_, others)) =
            self.peers.get_mut(&agent).filter(|peer| matches!(peer, Peer::Dialing(it, _) if *it == lease))
        else {
            return;
        };
        let mut link = match dialed {
            Ok(link) => Box::new(link),
            // The lease was over before it was taken up.
            Err(DialError { cause: LinkError::Refused(refused), .. }) if refused.is_unauthorized => {
                return self.drop_agent(agent);
            }
            Err(error @ DialError { cause: LinkError::Busy, .. }) => return self.avoid(agent, error, now),
            Err(error) => {
                return self.avoid(agent, format!("{error}; check its --listen and --advertise"), now);
            }
        };
        others.drain(..).for_each(|other| link.send(Present { secret: other.secret }));
        if let Err(error) =
            epoll::add(&*self.poller.epoll, &*link, EventData::new_u64(agent.0), EventFlags::IN)
        {
            return self.avoid(agent, error, now);
        }
        self.peers.insert(agent, Peer::Connected { link, awaits_room: true });
        self.read_agent(agent);
    }

    fn avoid(&mut self, agent: AgentId, cause: impl std::fmt::Display, now: Instant) {
        let name = self.name(agent);
        let words = format!("can't reach the agent {name}, so it is left out for now: {cause}");
        self.avoided.insert(agent, now + AVOIDANCE);
        self.news.extend([News::Unreachable(words), News::AvoidanceChanged]);
        self.drop_agent(agent);
    }

    fn read_agent(&mut self, agent: AgentId) {
        let Some(Peer::Connected { link, awaits_room }) = self.peers.get_mut(&agent) else { return };
        self.to_flush.extend(awaits_room.then_some(agent));
        let mut read = || -> Result<(), LinkError> {
            link.fill()?;
            while let Some(message) = link.pop()? {
                if let Message::LeaseEnd(end) = &message {
                    self.leases.remove(&end.lease);
                }
                self.news.push_back(News::Message(agent, message));
            }
            Ok(())
        };
        if read().is_err() {
            self.drop_agent(agent);
        }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        Vec::from_iter(self.peers.keys().copied()).into_iter().for_each(|agent| self.drop_agent(agent));
    }
}

impl AsFd for Peers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.epoll.as_fd()
    }
}
