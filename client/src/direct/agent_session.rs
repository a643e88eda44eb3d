//! A direct client's connection to one agent, and the session on it. A session over TLS outlasts a broken connection.

use std::time::{Duration, Instant};

use kaon_runtime::{Link, LinkError};
use kaon_schema::message::{AgentToHolder, Endpoint, HolderToAgent, OpenSession, Received};
use kaon_schema::{Message, RESUME_TIME, ReplayBuffer};

/// How long it waits between two tries to resume.
const RESUME_PAUSE: Duration = Duration::from_millis(50);

/// What a session has if it can be resumed.
struct Resumption {
    secret: String,
    replay: ReplayBuffer,
    /// Whether the agent has answered, and so counts what it sends.
    is_confirmed: bool,
}

pub(super) struct AgentSession {
    /// Absent while the session is being resumed.
    pub link: Option<Box<Link>>,
    /// Whether the poller watches for room in the socket.
    pub awaits_room: bool,
    pub endpoint: Endpoint,
    shard: u32,
    /// Taken once the session has been opened, which needs a lease.
    store_secret: Option<String>,
    resumption: Option<Resumption>,
}

impl AgentSession {
    /// `store_secret` is empty for a client that has no values.
    pub fn new(link: Link, endpoint: Endpoint, shard: u32, store_secret: String) -> Self {
        let (link, store_secret) = (Some(Box::new(link)), Some(store_secret));
        Self { link, awaits_room: true, endpoint, shard, store_secret, resumption: None }
    }

    /// Whether the agent's store has a part for this client, which it reaches on a Unix socket.
    pub fn has_local_store(&self) -> bool {
        self.store_secret.is_none() && self.link.as_ref().is_some_and(|link| !link.has_tls())
    }

    pub fn send(&mut self, mut message: HolderToAgent) {
        match (&mut self.resumption, &mut self.link) {
            (Some(resumption), link) => {
                if let (Some(frame), Some(link)) =
                    (resumption.replay.on_send(kaon_schema::encode(&message.into())), link)
                {
                    link.send_bytes(frame);
                }
            }
            (None, Some(link)) => {
                if let HolderToAgent::Assign(assign) = &mut message {
                    assign.takes_rings = assign.template.executor && link.accept_descriptors();
                }
                link.send(message);
            }
            (None, None) => {}
        }
    }

    /// The next message that has been read, apart from those about the session itself. It may queue an answer.
    pub fn pop(&mut self) -> Result<Option<AgentToHolder>, LinkError> {
        while let Some(link) = &mut self.link
            && let Some(message) = link.pop()?
        {
            match (&message, &mut self.resumption) {
                (Message::Received(count), Some(resumption)) => {
                    resumption.is_confirmed = true;
                    let again = resumption.replay.on_count(count);
                    for frame in again.map_err(|error| LinkError::Dropped(error.to_string()))? {
                        link.send_bytes(frame);
                    }
                }
                (_, Some(Resumption { replay, is_confirmed: true, .. })) => {
                    if let Some(count) = replay.on_frame() {
                        link.send(count);
                    }
                }
                (Message::Leased(_), _) => self.open(),
                _ => {}
            }
            if let Ok(message) = AgentToHolder::try_from(message) {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }

    /// The connection has ended. If the session can go on, this returns its secret, and the dialing, which blocks.
    pub fn suspend(&mut self, cause: &LinkError) -> Option<(String, impl FnOnce() -> Option<Link> + use<>)> {
        let is_accident = matches!(cause, LinkError::Closed | LinkError::Io(_));
        let resumption = self.resumption.as_mut().filter(|it| is_accident && it.is_confirmed)?;
        resumption.replay.suspend();
        let (endpoint, shard, secret) = (self.endpoint.clone(), self.shard, resumption.secret.clone());
        let deadline = Instant::now() + RESUME_TIME;
        let dial = move || loop {
            match kaon_runtime::dial(&endpoint, shard, &secret) {
                Ok(link) => return Some(link),
                Err(error) if error.is_refusal() || Instant::now() >= deadline => return None,
                Err(_) => std::thread::sleep(RESUME_PAUSE),
            }
        };
        Some((resumption.secret.clone(), dial))
    }

    pub fn is_suspended_with(&self, secret: &str) -> bool {
        self.link.is_none() && self.resumption.as_ref().is_some_and(|it| it.secret == secret)
    }

    pub fn resume(&mut self, mut link: Link) {
        if let Some(resumption) = &self.resumption {
            link.send(resumption.replay.count());
        }
        self.link = Some(Box::new(link));
        self.awaits_room = true;
    }

    /// Tells the agent not to wait for a resumption.
    pub fn say_goodbye(&mut self) {
        if let (Some(resumption), Some(link)) = (&self.resumption, &mut self.link) {
            link.send(Received { is_last: true, ..resumption.replay.count() });
            link.flush();
        }
    }

    fn open(&mut self) {
        let (Some(store_secret), Some(link)) = (self.store_secret.take(), &mut self.link) else { return };
        let resume_secret = if link.has_tls() { kaon_runtime::tls::new_token() } else { String::new() };
        if link.has_tls() {
            let secret = resume_secret.clone();
            self.resumption =
                Some(Resumption { secret, replay: ReplayBuffer::default(), is_confirmed: false });
        }
        if link.has_tls() || !store_secret.is_empty() {
            link.send(OpenSession { resume_secret, store_secret });
        }
    }
}
