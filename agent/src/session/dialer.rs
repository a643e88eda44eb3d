//! Opens an agent's connections to the master. That blocks, so it has a thread of its own.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kaon_runtime::{
    DEFAULT_SILENCE_LIMIT, DialError, GREETING_TIMEOUT, LeaderDiscovery, LeaderWatch, Link, LinkError,
    NewConnection, Sender, ShardSenders, lease_token,
};
use kaon_schema::message::{Attach, Endpoint, Join, Joined, Masters};
use kaon_schema::{AgentId, Message, limits};

use crate::mailbox::{AgentEvent, PRIMARY_SHARD, SessionNumber};
use crate::provision::Dial;
use crate::usage::UsageEvent;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(3);

/// What shards ask of the dialer.
#[allow(missing_docs)]
pub enum DialRequest {
    /// The session has ended.
    Rejoin { can_attach_later: bool },
    /// The leader's list of its standbys.
    Masters(Masters),
    /// The agent's shard `reply_to` needs a connection to the master's shard `holder`.
    Attach { session: SessionNumber, agent: AgentId, holder: u32, reply_to: u32 },
}

/// Says where the master was last known to listen.
pub type MasterEndpoint = Box<dyn Fn() -> Endpoint + Send>;

pub(crate) struct Dialer {
    pub dial: Dial,
    pub master_endpoint: MasterEndpoint,
    pub join: Join,
    pub shards: ShardSenders<AgentEvent>,
    pub collector: Sender<UsageEvent>,
    /// Notices when the leader that the agent joined has been replaced.
    pub watch: Option<LeaderWatch>,
    /// Held from sending a `Join` until a shard has the answer. A reload waits for it, since a master takes an agent
    /// whose new connection closes for lost.
    pub joining: Arc<Mutex<()>>,
}

impl Dialer {
    /// For a session that an earlier binary began, on this socket to `peer`.
    pub fn resume_session(
        &mut self,
        joined: &Joined,
        socket: BorrowedFd<'_>,
        peer: &str,
        discovery: &LeaderDiscovery,
    ) -> io::Result<()> {
        self.collector.send_blocking(UsageEvent::JoinedMaster(peer.to_owned()));
        if discovery.epoch() > 0 {
            let (socket, endpoint) = (socket.try_clone_to_owned()?, (self.master_endpoint)());
            self.watch = Some(discovery.watch(socket, joined.epoch, peer, &discovery.masters(), &endpoint));
        }
        Ok(())
    }

    /// Serves for the rest of the process's life, unless the master refuses the first join. After a reload, the agent
    /// may have `joined` already.
    pub fn run(
        mut self,
        joined: Option<Joined>,
        requests: &Receiver<Vec<DialRequest>>,
    ) -> Result<(), DialError> {
        let mut timeout = match joined {
            Some(joined) => silence_limit(&joined),
            // A restarted master waits only a short time for its agents.
            None if self.join.has_past => self.join_with_backoff(DEFAULT_SILENCE_LIMIT / 10)?,
            None => self.join_with_backoff(MAX_RETRY_DELAY)?,
        };
        self.join.has_past = true;
        let mut pending = VecDeque::new();
        loop {
            let Some(request) = pending.pop_front() else {
                let Ok(batch) = requests.recv() else { return Ok(()) };
                pending.extend(batch);
                continue;
            };
            match request {
                DialRequest::Rejoin { can_attach_later } => {
                    self.join.can_attach_later = can_attach_later;
                    // A restarted master waits only this timeout for its agents, so retry well within it.
                    timeout = self.join_with_backoff(MAX_RETRY_DELAY.min(timeout / 10))?;
                }
                DialRequest::Masters(masters) => {
                    if let Some(watch) = &self.watch {
                        watch.learn(&masters);
                    }
                }
                DialRequest::Attach { session, agent, holder, reply_to } => {
                    match (self.dial)(holder) {
                        Ok(mut link) => {
                            link.send(Attach { agent, identity: self.join.identity });
                            self.shards.to(reply_to).send_blocking(AgentEvent::Attached(
                                session,
                                holder,
                                NewConnection::new(link),
                            ));
                        }
                        // A stalled master doesn't end the session.
                        Err(error) if error.is_delay() => {
                            std::thread::sleep(FIRST_RETRY_DELAY);
                            pending.extend(requests.try_iter().flatten());
                            if !pending.iter().any(|request| matches!(request, DialRequest::Rejoin { .. })) {
                                pending.push_back(request);
                            }
                        }
                        Err(error) => self
                            .shards
                            .to(PRIMARY_SHARD)
                            .send_blocking(AgentEvent::Broken(session, error.to_string())),
                    }
                }
            }
        }
    }

    /// Returns how long either side may be silent.
    ///
    /// A refusal of the first join is an error. A later one is retried, since the master may be being replaced.
    fn join_with_backoff(&mut self, max_delay: Duration) -> Result<Duration, DialError> {
        let (mut delay, mut last_error) = (FIRST_RETRY_DELAY, String::new());
        self.watch = None;
        let joining = self.joining.clone();
        loop {
            match self.join_once(&joining) {
                Ok((mut link, joined, _joining)) => {
                    self.watch = link.take_watch();
                    tracing::info!("{} joined {} with {}", self.join.name, link.peer(), self.join.resources);
                    let timeout = silence_limit(&joined);
                    self.collector.send_blocking(UsageEvent::JoinedMaster(link.peer().to_owned()));
                    let shard = self.shards.to(PRIMARY_SHARD);
                    shard.push(AgentEvent::MasterEndpoint(lease_token::format_endpoint(&(self
                        .master_endpoint)(
                    ))));
                    shard.send_blocking(AgentEvent::Joined(joined, NewConnection::new(link)));
                    return Ok(timeout);
                }
                Err(error) if !self.join.has_past && error.is_refusal() => return Err(error),
                Err(error) if error.to_string() == last_error => {}
                Err(error) => {
                    last_error = error.to_string();
                    tracing::warn!("can't join the master at {error}; trying again until it answers");
                }
            }
            // Agents that lost one master don't all come back in the same moment.
            let [jitter] = kaon_runtime::tls::random();
            std::thread::sleep(delay / 2 + delay * jitter.into() / 512);
            delay = (delay * 2).min(max_delay);
        }
    }

    fn join_once<'a>(
        &mut self,
        joining: &'a Mutex<()>,
    ) -> Result<(Link, Joined, MutexGuard<'a, ()>), DialError> {
        let mut link = (self.dial)(kaon_schema::home_shard(&self.join.name))?;
        let joining = joining.lock().unwrap_or_else(PoisonError::into_inner);
        link.send(self.join.clone());
        let cause = match link.receive(Some(Instant::now() + GREETING_TIMEOUT)) {
            Ok(Message::Joined(joined)) => return Ok((link, joined, joining)),
            Ok(other) => LinkError::Unexpected(other.name()),
            Err(cause) => cause,
        };
        Err(DialError { address: link.peer().to_owned(), cause })
    }
}

fn silence_limit(joined: &Joined) -> Duration {
    Duration::from_micros(joined.heartbeat_us) * limits::MISSED_HEARTBEATS
}
