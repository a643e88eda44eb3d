//! Reads the master's blobs, and the files that tasks have returned, over a connection of their own.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use kaon_image::{Blob, BlobSource};
use kaon_runtime::{DEFAULT_SILENCE_LIMIT, DialError, Link, LinkError};
use kaon_schema::message::{AskImages, Denial, ImageInfo, ReadBlob, ReadReturned};
use kaon_schema::{JobId, Message, STORE_SHARD};

use super::Dial;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// How long a read goes on trying while no master can be reached, as during a restart or a failover.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(600);

/// The master's imported images, or its bundles.
pub(crate) struct MasterSource {
    dial: Dial,
    link: Option<Link>,
    is_for_bundles: bool,
}

/// Stored bytes, from some offset on.
pub(super) enum StoredBytes {
    /// A part of a blob.
    Blob { digest: String, range: std::ops::Range<u64> },
    /// The tar of a task's returned files.
    Returned { job: JobId, index: u64, offset: u64 },
}

impl MasterSource {
    /// For images. If it `waits`, it does so for a master that is stalled or has no room for the connection.
    pub fn of_images(dial: &Dial, waits: bool) -> Result<Self, DialError> {
        loop {
            match dial(STORE_SHARD) {
                Err(error) if waits && error.is_delay() => std::thread::sleep(RETRY_PAUSE),
                link => return Ok(Self { dial: dial.clone(), link: Some(link?), is_for_bundles: false }),
            }
        }
    }

    /// For jobs' files. It connects at its first read.
    pub fn of_bundles(dial: Dial) -> Self {
        Self { dial, link: None, is_for_bundles: true }
    }

    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub fn disconnect(&mut self) {
        self.link = None;
    }

    /// Tasks outlast a master, so a read of their files waits for the next one. It also waits for an attached job's client to
    /// send the files there.
    fn exchange(&mut self, request: impl Into<Message>) -> io::Result<Message> {
        let (request, started) = (request.into(), Instant::now());
        let mut failed_at = None::<Instant>;
        loop {
            let was_connected = self.is_connected();
            match self.try_exchange(request.clone()) {
                Err(error) if !self.is_for_bundles || started.elapsed() > RECONNECT_TIMEOUT => {
                    return Err(error);
                }
                Err(_) => {
                    failed_at = Some(Instant::now());
                    if !was_connected {
                        std::thread::sleep(RETRY_PAUSE);
                    }
                }
                Ok(Message::Denied(denied))
                    if denied.kind == Denial::NotFound
                        && failed_at.is_some_and(|at| at.elapsed() < DEFAULT_SILENCE_LIMIT) =>
                {
                    std::thread::sleep(RETRY_PAUSE)
                }
                answer => return answer,
            }
        }
    }

    fn try_exchange(&mut self, request: Message) -> io::Result<Message> {
        let dialed = self.link.take().map_or_else(|| (self.dial)(STORE_SHARD), Ok);
        let mut link =
            dialed.map_err(|error| io::Error::other(format!("can't reach the master at {error}")))?;
        link.send(request);
        let answer = loop {
            match link.receive(Some(Instant::now() + RETRY_PAUSE)) {
                Err(LinkError::Silent) if !link.is_peer_gone(DEFAULT_SILENCE_LIMIT) => {}
                answer => break answer.map_err(|error| io::Error::other(format!("the master: {error}")))?,
            }
        };
        self.link = Some(link);
        Ok(answer)
    }

    pub fn find(&mut self, ask: AskImages) -> io::Result<Option<ImageInfo>> {
        match self.exchange(ask)? {
            Message::ImageList(mut list) => Ok(list.images.pop()),
            Message::Denied(denied) if denied.kind == Denial::NotFound => Ok(None),
            other => Err(refusal(other)),
        }
    }

    /// Takes the next piece, which is empty at the end.
    pub(super) fn next_piece(&mut self, bytes: &mut StoredBytes) -> io::Result<Vec<u8>> {
        match bytes {
            StoredBytes::Blob { range, .. } if range.is_empty() => Ok(Vec::new()),
            StoredBytes::Blob { digest, range } => {
                let (is_bundle, most_bytes) =
                    (self.is_for_bundles, (range.end - range.start).try_into().unwrap_or(0));
                match self.exchange(ReadBlob {
                    digest: digest.clone(),
                    offset: range.start,
                    is_bundle,
                    most_bytes,
                })? {
                    Message::BlobPiece(piece) if piece.bytes.is_empty() => {
                        Err(io::ErrorKind::UnexpectedEof.into())
                    }
                    Message::BlobPiece(piece) => {
                        range.start += piece.bytes.len() as u64;
                        Ok(piece.bytes)
                    }
                    other => Err(refusal(other)),
                }
            }
            StoredBytes::Returned { job, index, offset } => {
                match self.exchange(ReadReturned { job: *job, index: *index, offset: *offset })? {
                    Message::OutputPage(page) if !page.lacks.is_empty() => Err(io::Error::other(page.lacks)),
                    Message::OutputPage(page) => {
                        *offset = page.next;
                        Ok(page.bytes)
                    }
                    other => Err(refusal(other)),
                }
            }
        }
    }

    pub(super) fn reader(&mut self, bytes: StoredBytes) -> impl Read {
        StoredReader { master: self, bytes, piece: io::Cursor::default() }
    }
}

fn refusal(answer: Message) -> io::Error {
    match answer {
        Message::Denied(denied) if denied.kind == Denial::NotFound => {
            io::Error::new(io::ErrorKind::NotFound, denied.message)
        }
        Message::Denied(denied) => io::Error::other(denied.message),
        other => io::Error::other(LinkError::Unexpected(other.name())),
    }
}

impl BlobSource for MasterSource {
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.reader(StoredBytes::Blob { digest: blob.digest.to_string(), range: 0..blob.bytes })))
    }
}

struct StoredReader<'a> {
    master: &'a mut MasterSource,
    bytes: StoredBytes,
    piece: io::Cursor<Vec<u8>>,
}

impl Read for StoredReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            self.piece = io::Cursor::new(self.master.next_piece(&mut self.bytes)?);
        }
        self.piece.read(out)
    }
}
