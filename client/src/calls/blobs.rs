//! Bytes that executors fetch from the client: what calls share, and inputs too large for a task.

use std::sync::{Arc, Mutex};

use kaon_schema::limits;
use kaon_schema::message::{Fetch, Piece};
use rustc_hash::FxHashMap;

use crate::{CallError, locked};

#[derive(Default)]
struct BlobTable {
    last_number: u64,
    blobs: FxHashMap<u64, Box<dyn AsRef<[u8]> + Send>>,
}

#[derive(Clone, Default)]
pub(super) struct Blobs(Arc<Mutex<BlobTable>>);

/// Bytes that a pool's executors can [fetch](crate::executor::Executor::fetch) for as long as this lives.
pub struct Blob {
    number: u64,
    blobs: Blobs,
}

impl Blob {
    /// What an executor asks for. A pool numbers its blobs from 1, and never uses a number twice.
    pub fn number(&self) -> u64 {
        self.number
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        // A large one is freed after the lock is.
        let _bytes = locked(&self.blobs.0).blobs.remove(&self.number);
    }
}

impl Blobs {
    pub fn add(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Blob, CallError> {
        self.add_as(None, bytes)
    }

    /// Without a number, it gets the next.
    pub fn add_as(
        &self,
        number: Option<u64>,
        bytes: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Blob, CallError> {
        if bytes.as_ref().len() > limits::PAYLOAD_BYTES {
            return Err(CallError::TooLarge(bytes.as_ref().len()));
        }
        let mut table = locked(&self.0);
        table.last_number += u64::from(number.is_none());
        let number = number.unwrap_or(table.last_number);
        table.blobs.insert(number, Box::new(bytes));
        Ok(Blob { number, blobs: self.clone() })
    }

    pub fn answer(&self, Fetch { lease, executor, blob, offset }: Fetch) -> Piece {
        let table = locked(&self.0);
        let whole = table.blobs.get(&blob).map(|whole| (**whole).as_ref());
        let rest = whole.and_then(|whole| whole.get(offset as usize..)).unwrap_or_default();
        let bytes = rest[..rest.len().min(limits::PIECE_BYTES)].to_vec();
        Piece { lease, executor, index: 0, offset, total: whole.map(|whole| whole.len() as u64), bytes }
    }
}
