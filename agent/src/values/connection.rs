//! One connection to the store. On this host it gets descriptors, and over TLS the values' bytes.
//!
//! Its thread may give it up at any wait, for a reload. So all that it has to remember is in [`StoreConnection`].

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use kaon_runtime::saved::{As, Descriptor, Same};
use kaon_runtime::{GREETING_TIMEOUT, Link, LinkError};
use kaon_schema::message::{CreateValues, Refused, ToStore, ValueFile, ValueFiles};
use kaon_schema::{Message, limits};
use serde::{Deserialize, Serialize};

use super::{NewFile, ValueStore};

/// How long a peer on another host may be idle, and how long any peer may leave its socket full.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a pause waits for a TLS handshake, which can't be saved.
const HANDSHAKE_WAIT: Duration = Duration::from_secs(1);
/// Small enough to stay in a core's cache between reading, encrypting and sending.
const SEND_BYTES: usize = 128 << 10;
/// A pickle's framing comes on top of the largest value.
const LARGEST_BYTES: u64 = 2 * limits::PAYLOAD_BYTES as u64;

#[derive(Serialize, Deserialize)]
pub(super) struct StoreConnection {
    link: Link,
    /// Absent until the peer has shown it.
    secret: Option<String>,
    /// The values that it has created and not sealed.
    unsealed: Vec<u64>,
    /// A request that was waiting for another writer, or for room, when the store was paused.
    interrupted: Option<ToStore>,
    /// The files whose bytes follow its last answer, with how many are left of each.
    #[serde(with = "As::<VecDeque<(Descriptor, Same)>>")]
    sending: VecDeque<(File, u64)>,
}

enum Interruption {
    Paused,
    Ended(LinkError),
}

impl<E: Into<LinkError>> From<E> for Interruption {
    fn from(error: E) -> Self {
        Self::Ended(error.into())
    }
}

/// What goes into one answer.
type OpenedFiles = io::Result<Vec<(ValueFile, Option<File>)>>;

impl StoreConnection {
    pub fn new(link: Link) -> Self {
        Self { link, secret: None, unsealed: Vec::new(), interrupted: None, sending: VecDeque::new() }
    }

    /// Serves until the connection ends, or returns it when the store is paused.
    pub fn serve(mut self, store: &ValueStore) -> Option<Self> {
        let Err(interruption) = self.serve_requests(store);
        let end = match interruption {
            Interruption::Ended(end) => end,
            Interruption::Paused => match self.link.make_savable() {
                Ok(()) => return Some(self),
                Err(error) => error,
            },
        };
        if let Some(secret) = &self.secret {
            store.seal(secret, &self.unsealed, true);
        }
        if matches!(end, LinkError::Unauthorized(_) | LinkError::Dropped(_) | LinkError::Unexpected(_)) {
            let is_unauthorized = matches!(end, LinkError::Unauthorized(_));
            self.link.send(Refused { is_unauthorized, ..Refused::new(end.to_string()) });
            self.link.flush();
        }
        None
    }

    fn serve_requests(&mut self, store: &ValueStore) -> Result<std::convert::Infallible, Interruption> {
        let secret = match self.secret.clone() {
            Some(secret) => secret,
            None => {
                let _turn = store.begin_greeting().ok_or(LinkError::Busy)?;
                let secret = self.greet(store)?;
                self.secret.insert(secret).clone()
            }
        };
        loop {
            self.send_answer(store)?;
            let request = match self.interrupted.take() {
                Some(request) => request,
                None => self.receive(store)?,
            };
            self.handle(request, store, &secret)?;
        }
    }

    fn greet(&mut self, store: &ValueStore) -> Result<String, Interruption> {
        let deadline = Instant::now() + GREETING_TIMEOUT;
        let hello = loop {
            match self.link.pop_greeting()? {
                Some(Message::Hello(hello)) => break hello,
                Some(other) => return Err(LinkError::Unexpected(other.name()).into()),
                None if store.pause.is_set() && self.link.is_handshaking() => {
                    self.link.wait(None, Some(deadline.min(Instant::now() + HANDSHAKE_WAIT)))?;
                }
                None => self.wait(store, Some(deadline))?,
            }
        };
        let welcome = kaon_runtime::welcome(&hello, "the agent")?;
        if !store.wait_for_session(&hello.token) {
            return Err(LinkError::Unauthorized("the secret is not that of a session on this agent").into());
        }
        self.link.send(welcome);
        Ok(hello.token)
    }

    fn wait(&mut self, store: &ValueStore, deadline: Option<Instant>) -> Result<(), Interruption> {
        if store.pause.is_set() {
            return Err(Interruption::Paused);
        }
        Ok(self.link.wait(Some(store.pause.as_fd()), deadline).map(drop)?)
    }

    fn receive(&mut self, store: &ValueStore) -> Result<ToStore, Interruption> {
        let deadline = self.link.has_tls().then(|| Instant::now() + IDLE_TIMEOUT);
        loop {
            match self.link.pop()? {
                Some(message) => {
                    return Ok(ToStore::try_from(message).map_err(|it| LinkError::Unexpected(it.0))?);
                }
                None => self.wait(store, deadline)?,
            }
        }
    }

    fn handle(&mut self, request: ToStore, store: &ValueStore, secret: &str) -> Result<(), Interruption> {
        // A connection that waited for a value of its own would wait for ever.
        let may_ask = |count: usize| count <= limits::VALUES_AT_ONCE && self.unsealed.is_empty();
        let opened = match &request {
            ToStore::ReadValues(read) if may_ask(read.keys.len()) => {
                read.keys.iter().map(|&key| open(store, secret, key)).collect()
            }
            ToStore::CreateValues(create) if may_ask(create.keys.len()) && !self.link.has_tls() => {
                let created = self.create(create, store, secret);
                if created.is_err() {
                    store.seal(secret, &std::mem::take(&mut self.unsealed), true);
                }
                created
            }
            ToStore::SealValues(seal) => {
                store.seal(secret, &std::mem::take(&mut self.unsealed), seal.is_abandoned);
                return Ok(());
            }
            _ => return Err(LinkError::Unexpected(Message::from(request).name()).into()),
        };
        if opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {
            self.interrupted = Some(request);
            return Err(Interruption::Paused);
        }
        self.queue_answer(opened);
        Ok(())
    }

    fn create(
        &mut self,
        CreateValues { keys, sizes }: &CreateValues,
        store: &ValueStore,
        secret: &str,
    ) -> OpenedFiles {
        // In this order, no two writers can each wait for a value that the other has.
        let is_valid = keys.is_sorted_by(|one, next| one < next)
            && keys.len() == sizes.len()
            && sizes.iter().all(|size| (1..=LARGEST_BYTES).contains(size));
        if !is_valid {
            return Err(io::Error::other("the keys must rise, and each needs a size from 1 byte to 4 GiB"));
        }
        let mut files = Vec::new();
        for (&key, &size) in keys.iter().zip(sizes) {
            match store.create(secret, key, size)? {
                NewFile::Exists => files.push(Default::default()),
                NewFile::NoSession => {
                    return Err(io::Error::other("the pool's session with the agent has ended"));
                }
                NewFile::Yours(file) => {
                    self.unsealed.push(key);
                    files.push((
                        ValueFile { size, is_in_memory: file.is_in_memory() },
                        Some(file.open_for_writing()?),
                    ));
                }
            }
        }
        Ok(files)
    }

    fn queue_answer(&mut self, opened: OpenedFiles) {
        let failure = opened.as_ref().err().map(io::Error::to_string).unwrap_or_default();
        let opened = opened.unwrap_or_default();
        let message = ValueFiles { files: opened.iter().map(|(head, _)| *head).collect(), failure };
        let files = opened.into_iter().filter_map(|(head, file)| Some((file?, head.size)));
        if self.link.has_tls() {
            self.link.send(message);
            self.sending.extend(files);
        } else {
            self.link.send_with_descriptors(message, files.map(|(file, _)| file.into()).collect());
        }
    }

    fn send_answer(&mut self, store: &ValueStore) -> Result<(), Interruption> {
        let mut buffer = Vec::new();
        while let Some((file, left)) = self.sending.front_mut() {
            if store.pause.is_set() {
                return Err(Interruption::Paused);
            }
            buffer.resize(SEND_BYTES.min(*left as usize), 0);
            file.read_exact(&mut buffer)?;
            *left -= buffer.len() as u64;
            if *left == 0 {
                self.sending.pop_front();
            }
            self.link.send_bytes(&buffer);
            self.drain(store)?;
        }
        self.drain(store)
    }

    fn drain(&mut self, store: &ValueStore) -> Result<(), Interruption> {
        let deadline = Instant::now() + IDLE_TIMEOUT;
        while self.link.flush() && Instant::now() < deadline {
            if store.pause.is_set() {
                return Err(Interruption::Paused);
            }
            self.link.wait_for_room(store.pause.as_fd(), deadline);
        }
        if self.link.backlog() > 0 { Err(LinkError::Silent.into()) } else { Ok(()) }
    }
}

fn open(store: &ValueStore, secret: &str, key: u64) -> io::Result<(ValueFile, Option<File>)> {
    let Some((file, size)) = store.find(secret, key)? else { return Ok(Default::default()) };
    Ok((ValueFile { size, is_in_memory: file.is_in_memory() }, Some(file.open_for_reading()?)))
}
