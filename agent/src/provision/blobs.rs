//! Reads the master's blobs, over a connection of their own.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use kaon_image::{Blob, BlobSource, Digest};
use kaon_runtime::{DEFAULT_SILENCE_LIMIT, DialError, Link, LinkError};
use kaon_schema::message::{AskImages, Denial, ImageInfo, ReadBlob};
use kaon_schema::{Message, STORE_SHARD};

use super::Dial;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Connects to the master, and waits for one that is stalled or has no room for the connection.
pub(crate) fn connect(dial: &Dial) -> Result<Link, DialError> {
    loop {
        match dial(STORE_SHARD) {
            Err(error) if error.is_delay() => std::thread::sleep(RETRY_PAUSE),
            other => return other,
        }
    }
}

/// The master's imported images, or its bundles.
pub(crate) struct MasterSource {
    pub link: Link,
    pub is_for_bundles: bool,
}

impl MasterSource {
    fn exchange(&mut self, request: impl Into<Message>) -> io::Result<Message> {
        self.link.send(request);
        loop {
            match self.link.receive(Some(Instant::now() + RETRY_PAUSE)) {
                Err(LinkError::Silent) if !self.link.is_peer_gone(DEFAULT_SILENCE_LIMIT) => {}
                answer => return answer.map_err(|error| io::Error::other(format!("the master: {error}"))),
            }
        }
    }

    pub fn find(&mut self, ask: AskImages) -> io::Result<Option<ImageInfo>> {
        match self.exchange(ask)? {
            Message::ImageList(mut list) => Ok(list.images.pop()),
            Message::Denied(denied) if denied.kind == Denial::NotFound => Ok(None),
            other => Err(refusal(other)),
        }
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
        Ok(Box::new(BlobReader {
            master: self,
            digest: blob.digest.clone(),
            offset: 0,
            piece: io::Cursor::default(),
        }))
    }
}

struct BlobReader<'a> {
    master: &'a mut MasterSource,
    digest: Digest,
    /// Where the next piece starts.
    offset: u64,
    piece: io::Cursor<Vec<u8>>,
}

impl Read for BlobReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            match self.master.exchange(ReadBlob {
                digest: self.digest.to_string(),
                offset: self.offset,
                is_bundle: self.master.is_for_bundles,
            })? {
                Message::BlobPiece(piece) => {
                    self.offset += piece.bytes.len() as u64;
                    self.piece = io::Cursor::new(piece.bytes);
                }
                other => return Err(refusal(other)),
            }
        }
        self.piece.read(out)
    }
}
