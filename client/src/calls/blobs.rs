//! Bytes that executors fetch from the client: what calls share, and inputs too large for a task.

use std::sync::{Arc, Mutex, Weak};

use kaon_schema::limits;
use kaon_schema::message::{Fetch, Piece};
use kaon_values::Attachment;
use rustc_hash::FxHashMap;

use crate::{CallError, locked};

#[derive(Default)]
struct BlobTable {
    last_number: u64,
    blobs: FxHashMap<u64, Weak<BlobContent>>,
}

#[derive(Clone, Default)]
pub(super) struct Blobs(Arc<Mutex<BlobTable>>);

struct BlobContent {
    number: u64,
    bytes: Mutex<Box<dyn AsRef<[u8]> + Send>>,
    /// The blobs that its bytes name.
    _parts: Vec<Blob>,
    blobs: Blobs,
}

/// Bytes that a pool's executors can [fetch](crate::executor::Executor::fetch) for as long as this, or a clone, lives.
#[derive(Clone)]
pub struct Blob(Arc<BlobContent>);

impl Blob {
    /// What an executor asks for. A pool numbers its blobs from 1, and never uses a number twice.
    pub fn number(&self) -> u64 {
        self.0.number
    }

    pub(super) fn into_attachment(self) -> Attachment {
        self.0
    }
}

impl Drop for BlobContent {
    fn drop(&mut self) {
        let mut table = locked(&self.blobs.0);
        // Another blob may have been shared under the same number since.
        if table.blobs.get(&self.number).is_some_and(|blob| blob.strong_count() == 0) {
            table.blobs.remove(&self.number);
        }
    }
}

impl Blobs {
    /// Without a number, it gets the next. It keeps `parts` alive.
    pub fn add(
        &self,
        number: Option<u64>,
        bytes: impl AsRef<[u8]> + Send + 'static,
        parts: Vec<Blob>,
    ) -> Result<Blob, CallError> {
        if bytes.as_ref().len() > limits::PAYLOAD_BYTES {
            return Err(CallError::TooLarge(bytes.as_ref().len()));
        }
        let mut table = locked(&self.0);
        table.last_number += u64::from(number.is_none());
        let number = number.unwrap_or(table.last_number);
        let content =
            BlobContent { number, bytes: Mutex::new(Box::new(bytes)), _parts: parts, blobs: self.clone() };
        let blob = Blob(Arc::new(content));
        table.blobs.insert(number, Arc::downgrade(&blob.0));
        Ok(blob)
    }

    pub fn find(&self, number: u64) -> Option<Blob> {
        locked(&self.0).blobs.get(&number)?.upgrade().map(Blob)
    }

    pub fn answer(&self, fetch: Fetch) -> Piece {
        let Some(blob) = self.find(fetch.blob) else { return piece_of(None, fetch) };
        let bytes = locked(&blob.0.bytes);
        piece_of(Some((**bytes).as_ref()), fetch)
    }
}

/// The answer to a fetch of these bytes, or of a blob that doesn't exist.
pub(super) fn piece_of(whole: Option<&[u8]>, Fetch { lease, executor, offset, .. }: Fetch) -> Piece {
    let rest = whole.and_then(|whole| whole.get(offset as usize..)).unwrap_or_default();
    let bytes = rest[..rest.len().min(limits::PIECE_BYTES)].to_vec();
    Piece { lease, executor, index: 0, offset, total: whole.map(|whole| whole.len() as u64), bytes }
}
