//! One connection to one agent's store. On the agent's host it gets descriptors, and from elsewhere bytes.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use kaon_runtime::{DialError, Link, LinkError};
use kaon_schema::message::{CreateValues, Endpoint, ReadValues, SealValues, ValueFile};
use kaon_schema::{Message, Preamble, limits};
use kaon_values::wire::StoreKey;

use super::bytes::MAPPED_BYTES;
use super::writer::KeptMappings;
use super::{StoreError, ValueBytes, ValueFileReader, ValueWriter};

/// How long a store on another host may be silent.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct StoreLink {
    link: Link,
    mappings: KeptMappings,
}

impl From<LinkError> for StoreError {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::Refused(refused) if refused.is_unauthorized => Self::NoSession,
            LinkError::Io(error) if error.raw_os_error() == Some(libc::EMFILE) => Self::Local(error),
            other => Self::Unreachable(other.to_string()),
        }
    }
}

impl StoreLink {
    pub(super) fn dial(endpoint: &Endpoint, secret: &str) -> Result<Self, StoreError> {
        let dialed = kaon_runtime::dial(endpoint, Preamble::VALUE_STORE, secret);
        let mut link = dialed.map_err(|DialError { address, cause }| match cause.into() {
            StoreError::Unreachable(why) => StoreError::Unreachable(format!("{address}: {why}")),
            other => other,
        })?;
        link.accept_descriptors();
        Ok(Self { link, mappings: KeptMappings::default() })
    }

    pub fn is_local(&self) -> bool {
        !self.link.has_tls()
    }

    /// Reads a value, if it is there.
    pub fn read(&mut self, key: StoreKey) -> Result<Option<ValueBytes>, StoreError> {
        if self.is_local() {
            return Ok(self.open(&[key])?.pop().flatten().map(|file| file.read()).transpose()?);
        }
        let (mut bytes, mut offset) = (ValueBytes::zeroed(key.size as usize)?, 0);
        let is_there = self.download(key, |piece| {
            bytes[offset..][..piece.len()].copy_from_slice(piece);
            offset += piece.len();
            Ok(())
        })?;
        Ok(is_there.then_some(bytes))
    }

    /// From a local store: opens those of up to [`limits::VALUES_AT_ONCE`] values that are there.
    pub fn open(&mut self, keys: &[StoreKey]) -> Result<Vec<Option<ValueFileReader>>, StoreError> {
        let heads = self.ask(ReadValues { keys: keys.iter().map(|key| key.key).collect() }, keys.len())?;
        let open = |head: ValueFile| {
            Ok(self.take_file(head)?.map(|file| ValueFileReader { file, size: head.size as usize }))
        };
        heads.into_iter().map(open).collect()
    }

    /// From a store over TLS: gives `take` a value in pieces. Returns whether it is there.
    pub fn download(
        &mut self,
        key: StoreKey,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<bool, StoreError> {
        match self.ask(ReadValues { keys: vec![key.key] }, 1)?[0].size {
            0 => return Ok(false),
            size if size != key.size => return Err(StoreError::Refused("its value has another size".into())),
            _ => {}
        }
        let mut left = key.size as usize;
        while left > 0 {
            let mut taken = Ok(());
            left -= self
                .link
                .receive_bytes(left, Some(Instant::now() + SILENCE_TIMEOUT), |piece| taken = take(piece))?;
            taken?;
        }
        Ok(true)
    }

    /// To a local store: writes values, each of which comes in parts.
    pub fn write(&mut self, values: &mut [(StoreKey, &[&[u8]])]) -> Result<(), StoreError> {
        values.sort_unstable_by_key(|(key, _)| key.key);
        for batch in values.chunks(limits::VALUES_AT_ONCE) {
            let keys = Vec::from_iter(batch.iter().map(|(key, _)| *key));
            self.create(&keys, |place, writer| {
                Ok(batch[place].1.iter().try_for_each(|part| writer.write(part))?)
            })?;
        }
        Ok(())
    }

    /// To a local store: writes a value, and maps it if it is large enough for that.
    pub fn write_and_read(
        &mut self,
        key: StoreKey,
        parts: &[&[u8]],
    ) -> Result<Option<ValueBytes>, StoreError> {
        self.write(&mut [(key, parts)])?;
        if key.size as usize >= MAPPED_BYTES { self.read(key) } else { Ok(None) }
    }

    /// To a local store: has `fill` write each of the values that is not there yet, by its place among `keys`. Others who
    /// want them wait meanwhile. If `fill` leaves any of them incomplete, none is stored.
    pub fn create(
        &mut self,
        keys: &[StoreKey],
        mut fill: impl FnMut(usize, &mut ValueWriter<'_>) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let (numbers, sizes) = keys.iter().map(|key| (key.key, key.size)).unzip();
        let mut is_abandoned = false;
        for (place, head) in
            self.ask(CreateValues { keys: numbers, sizes }, keys.len())?.into_iter().enumerate()
        {
            if let Some(file) = self.take_file(head)? {
                let mut writer = ValueWriter::new(file, head, &mut self.mappings)?;
                fill(place, &mut writer)?;
                is_abandoned |= !writer.is_complete();
            }
        }
        self.link.send(SealValues { is_abandoned });
        self.link.drain(None);
        Ok(())
    }

    fn ask(&mut self, request: impl Into<Message>, count: usize) -> Result<Vec<ValueFile>, StoreError> {
        self.link.send(request);
        let deadline = self.link.has_tls().then(|| Instant::now() + SILENCE_TIMEOUT);
        match self.link.receive(deadline)? {
            Message::ValueFiles(answer) if !answer.failure.is_empty() => {
                Err(StoreError::Refused(answer.failure))
            }
            Message::ValueFiles(answer) if answer.files.len() == count => Ok(answer.files),
            other => Err(LinkError::Unexpected(other.name()).into()),
        }
    }

    fn take_file(&mut self, head: ValueFile) -> Result<Option<File>, StoreError> {
        if head.size == 0 {
            return Ok(None);
        }
        Ok(Some(self.link.take_descriptor().ok_or(LinkError::Unexpected("ValueFiles"))?.into()))
    }
}

/// A forked child may hold the socket too, and the store must see that an unfinished value is abandoned.
impl Drop for StoreLink {
    fn drop(&mut self) {
        self.link.hang_up();
    }
}
