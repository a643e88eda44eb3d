//! Opens an agent's connections to the master. That blocks, so it has a thread of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use kaon_runtime::http::HttpRoutes;
use kaon_runtime::{DialError, GREETING_TIMEOUT, Link, LinkError, NewConnection, Post, Sender, Watch};
use kaon_schema::message::{Attach, Join, Joined, Masters};
use kaon_schema::{AgentId, Message, limits};

use crate::collector::Sighting;
use crate::shard::{HOME, Mail, StayNumber};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// Opens a greeted connection to a shard of the master, counted modulo their number.
pub type Dial = Arc<dyn Fn(u32) -> Result<Link, DialError> + Send + Sync>;

/// What shards ask for.
#[allow(missing_docs)]
pub enum Request {
    /// The last stay is over.
    Rejoin,
    /// The fingerprints of those who may read its HTTP endpoints from now on.
    Readers(Vec<String>),
    /// The leader's word on its standbys.
    Masters(Masters),
    /// The agent's shard `reply_to` needs a connection to the master's shard `holder`.
    Attach { stay: StayNumber, agent: AgentId, holder: u32, reply_to: u32 },
}

pub(crate) struct Dialer {
    pub dial: Dial,
    pub join: Join,
    pub shards: Post<Mail>,
    pub collector: Sender<Sighting>,
    pub site: HttpRoutes,
    /// Of the connection on which it joined.
    pub watch: Option<Watch>,
}

impl Dialer {
    /// Serves for the rest of the process's life, unless the master refuses the first join.
    pub fn run(mut self, requests: &Receiver<Vec<Request>>) -> Result<(), DialError> {
        let mut timeout = self.join_with_backoff(LONGEST_PAUSE)?;
        self.join.has_past = true;
        let mut pending = VecDeque::new();
        loop {
            let Some(request) = pending.pop_front() else {
                let Ok(batch) = requests.recv() else { return Ok(()) };
                pending.extend(batch);
                continue;
            };
            match request {
                // A master that has restarted waits for the timeout, and no longer.
                Request::Rejoin => timeout = self.join_with_backoff(LONGEST_PAUSE.min(timeout / 10))?,
                Request::Readers(readers) => self.site.set_readers(readers),
                Request::Masters(masters) => self.watch.iter().for_each(|watch| watch.learn(&masters)),
                Request::Attach { stay, agent, holder, reply_to } => match (self.dial)(holder) {
                    Ok(mut link) => {
                        link.send(Attach { agent, identity: self.join.identity });
                        self.shards.to(reply_to).send_blocking(Mail::Attached(
                            stay,
                            holder,
                            NewConnection::new(link),
                        ));
                    }
                    // A master that is stalled ends no stay.
                    Err(error) if error.is_delay() => {
                        std::thread::sleep(FIRST_PAUSE);
                        pending.extend(requests.try_iter().flatten());
                        if !pending.iter().any(|request| matches!(request, Request::Rejoin)) {
                            pending.push_back(request);
                        }
                    }
                    Err(error) => self.shards.to(HOME).send_blocking(Mail::Broken(stay, error.to_string())),
                },
            }
        }
    }

    /// Returns how long either side may be silent.
    ///
    /// A refusal at the start is a mistake to show at once. A later one may be a master that is being replaced.
    fn join_with_backoff(&mut self, longest_pause: Duration) -> Result<Duration, DialError> {
        let (mut pause, mut last_complaint) = (FIRST_PAUSE, String::new());
        self.watch = None;
        loop {
            match self.join_once() {
                Ok((mut link, joined)) => {
                    self.watch = link.take_watch();
                    tracing::info!("{} joined {} with {}", self.join.name, link.peer(), self.join.resources);
                    let timeout = Duration::from_micros(joined.heartbeat_us) * limits::MISSED_HEARTBEATS;
                    self.site.set_readers(joined.readers.clone());
                    self.collector.send_blocking(Sighting::Master(link.peer().to_owned()));
                    self.shards.to(HOME).send_blocking(Mail::Joined(joined, NewConnection::new(link)));
                    return Ok(timeout);
                }
                Err(error) if !self.join.has_past && error.is_refusal() => return Err(error),
                Err(error) if error.to_string() == last_complaint => {}
                Err(error) => {
                    last_complaint = error.to_string();
                    tracing::warn!("can't join the master at {error}; trying again until it answers");
                }
            }
            // Agents that lost one master don't all come back in the same moment.
            let [jitter] = kaon_runtime::tls::random();
            std::thread::sleep(pause / 2 + pause * jitter.into() / 512);
            pause = (pause * 2).min(longest_pause);
        }
    }

    fn join_once(&mut self) -> Result<(Link, Joined), DialError> {
        let mut link = (self.dial)(kaon_schema::home_shard(&self.join.name))?;
        link.send(self.join.clone());
        let cause = match link.receive(Some(Instant::now() + GREETING_TIMEOUT)) {
            Ok(Message::Joined(joined)) => return Ok((link, joined)),
            Ok(other) => LinkError::Unexpected(other.name()),
            Err(cause) => cause,
        };
        Err(DialError { address: link.peer().to_owned(), cause })
    }
}
