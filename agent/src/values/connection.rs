//! One connection to the store. On this host it gets descriptors, and over TLS the values' bytes.

use std::fs::File;
use std::io::{self, Read};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kaon_runtime::{GREETING_TIMEOUT, Link, LinkError};
use kaon_schema::message::{CreateValues, Refused, ToStore, ValueFile, ValueFiles};
use kaon_schema::{Message, limits};

use super::{NewFile, ValueStore};

/// How long a peer on another host may be idle, and how long any peer may leave its socket full.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Small enough to stay in a core's cache between reading, encrypting and sending.
const SEND_BYTES: usize = 128 << 10;
/// A pickle's framing comes on top of the largest value.
const LARGEST_BYTES: u64 = 2 * limits::PAYLOAD_BYTES as u64;

struct StoreConnection<'a> {
    store: &'a ValueStore,
    link: &'a mut Link,
    secret: String,
    /// The values that it has created and not sealed.
    unsealed: Vec<u64>,
}

/// What goes into one answer.
type OpenedFiles = io::Result<Vec<(ValueFile, Option<File>)>>;

pub(super) fn serve(store: &ValueStore, mut link: Link) {
    let greeted = greet(store, &mut link);
    store.greeting.fetch_sub(1, Ordering::Relaxed);
    let end = match greeted {
        Ok(secret) => StoreConnection { store, link: &mut link, secret, unsealed: Vec::new() }.serve(),
        Err(error) => error,
    };
    if matches!(end, LinkError::Unauthorized(_) | LinkError::Dropped(_) | LinkError::Unexpected(_)) {
        let is_unauthorized = matches!(end, LinkError::Unauthorized(_));
        link.send(Refused { is_unauthorized, ..Refused::new(end.to_string()) });
        link.flush();
    }
}

fn greet(store: &ValueStore, link: &mut Link) -> Result<String, LinkError> {
    let hello = match link.receive_greeting(Instant::now() + GREETING_TIMEOUT)? {
        Message::Hello(hello) => hello,
        other => return Err(LinkError::Unexpected(other.name())),
    };
    let welcome = kaon_runtime::welcome(&hello, "the agent")?;
    if !store.wait_for_session(&hello.token) {
        return Err(LinkError::Unauthorized("the secret is not that of a session on this agent"));
    }
    link.send(welcome);
    Ok(hello.token)
}

impl StoreConnection<'_> {
    /// Returns why the connection ended.
    fn serve(mut self) -> LinkError {
        loop {
            if let Err(error) = self.serve_one() {
                self.seal(true);
                return error;
            }
        }
    }

    fn serve_one(&mut self) -> Result<(), LinkError> {
        let deadline = self.link.has_tls().then(|| Instant::now() + IDLE_TIMEOUT);
        let request = ToStore::try_from(self.link.receive(deadline)?);
        // A connection that waited for a value of its own would wait for ever.
        let may_ask = |count: usize| count <= limits::VALUES_AT_ONCE && self.unsealed.is_empty();
        match request.map_err(|error| LinkError::Unexpected(error.0))? {
            ToStore::ReadValues(read) if may_ask(read.keys.len()) => {
                let opened = read.keys.iter().map(|&key| self.open(key)).collect();
                self.answer(opened)
            }
            ToStore::CreateValues(create) if may_ask(create.keys.len()) && !self.link.has_tls() => {
                let created = self.create(create);
                if created.is_err() {
                    self.seal(true);
                }
                self.answer(created)
            }
            ToStore::SealValues(seal) => {
                self.seal(seal.is_abandoned);
                Ok(())
            }
            other => Err(LinkError::Unexpected(Message::from(other).name())),
        }
    }

    fn open(&self, key: u64) -> io::Result<(ValueFile, Option<File>)> {
        let Some((file, size)) = self.store.find(&self.secret, key) else { return Ok(Default::default()) };
        Ok((ValueFile { size, is_in_memory: file.is_in_memory() }, Some(file.open_for_reading()?)))
    }

    fn create(&mut self, CreateValues { keys, sizes }: CreateValues) -> OpenedFiles {
        // In this order, no two writers can each wait for a value that the other has.
        let is_valid = keys.is_sorted_by(|one, next| one < next)
            && keys.len() == sizes.len()
            && sizes.iter().all(|size| (1..=LARGEST_BYTES).contains(size));
        if !is_valid {
            return Err(io::Error::other("the keys must rise, and each needs a size from 1 byte to 4 GiB"));
        }
        let mut files = Vec::new();
        for (key, size) in keys.into_iter().zip(sizes) {
            let created = self.store.create(&self.secret, key, size);
            if matches!(created, Ok(NewFile::Exists)) {
                files.push(Default::default());
                continue;
            }
            if matches!(created, Ok(NewFile::NoSession)) {
                return Err(io::Error::other("the pool's session with the agent has ended"));
            }
            self.unsealed.push(key);
            if let NewFile::Yours(file) = created? {
                files.push((
                    ValueFile { size, is_in_memory: file.is_in_memory() },
                    Some(file.open_for_writing()?),
                ));
            }
        }
        Ok(files)
    }

    fn seal(&mut self, is_abandoned: bool) {
        self.store.seal(&self.secret, &std::mem::take(&mut self.unsealed), is_abandoned);
    }

    fn answer(&mut self, opened: OpenedFiles) -> Result<(), LinkError> {
        let failure = opened.as_ref().err().map(io::Error::to_string).unwrap_or_default();
        let opened = opened.unwrap_or_default();
        let message = ValueFiles { files: opened.iter().map(|(head, _)| *head).collect(), failure };
        let files = opened.into_iter().filter_map(|(head, file)| Some((head.size, file?)));
        if self.link.has_tls() {
            self.link.send(message);
            for (size, file) in files {
                self.send_bytes(file, size)?;
            }
        } else {
            self.link.send_with_descriptors(message, files.map(|(_, file)| file.into()).collect());
        }
        self.drain()
    }

    fn send_bytes(&mut self, mut file: File, size: u64) -> Result<(), LinkError> {
        let (mut buffer, mut left) = (vec![0; SEND_BYTES], size as usize);
        while left > 0 {
            let piece = &mut buffer[..left.min(SEND_BYTES)];
            file.read_exact(piece)?;
            self.link.send_bytes(piece);
            left -= piece.len();
            self.drain()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<(), LinkError> {
        self.link.drain(Some(Instant::now() + IDLE_TIMEOUT));
        if self.link.backlog() > 0 { Err(LinkError::Silent) } else { Ok(()) }
    }
}
