//! What detached jobs are kept in: rows in a [`Store`], and their output in segments on a [`SegmentStore`]. Both block, so
//! only the [`StoreWorker`] uses them, on a thread of its own.

mod embedded;
mod fenced;
mod load;
mod memory;
mod output;
mod reads;
mod row_segment_store;
pub mod rows;
mod segments;
mod store_worker;

pub use self::embedded::RedbStore;
pub(crate) use self::fenced::FIRST_PAGE_ROWS;
pub use self::fenced::{Fence, FencedStore, Keyspace, Limits, Page};
pub(crate) use self::load::{Loaded, LoadedJob, LoadedService, last_epoch, users};
pub use self::memory::{MemoryKeys, MemorySegmentStore, MemoryStore};
pub(crate) use self::reads::{Read, ResultsRead};
pub use self::row_segment_store::RowSegmentStore;
pub use self::segments::DirectorySegmentStore;
pub use self::store_worker::{Order, StoreWorker};
pub(crate) use self::store_worker::{Reply, Work, Write};

/// Why something can't be stored or read. It names the file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct StoreError {
    cause: String,
    pub(crate) cure: &'static str,
    /// Whether the store is only out of reach, so that nothing may be given up for it.
    pub(crate) is_passing: bool,
}

impl StoreError {
    /// One that a disk is to blame for.
    pub fn new(cause: String) -> Self {
        Self { cause, cure: "make room on the master's disk, or mend it", is_passing: false }
    }

    pub(crate) fn passing(cause: String, cure: &'static str) -> Self {
        Self { cause, cure, is_passing: true }
    }

    pub(crate) fn with_cure(self, cure: &'static str) -> Self {
        Self { cure, ..self }
    }
}

/// One part of a commit.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Change {
    /// Sets a key's value.
    Put(Vec<u8>, Vec<u8>),
    /// Deletes the keys from the first, and below the second.
    Delete(Vec<u8>, Vec<u8>),
}

/// Hears a key and its value, and says whether to go on.
pub type Visitor<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<bool, StoreError>;

/// Ordered keys and values, with atomic commits. Keys are those of [`rows`].
pub trait Store: Send {
    /// What to call it in an error.
    fn name(&self) -> String;

    /// Makes all the changes durable, in order, or none. After an error it is unknown which.
    fn commit(&mut self, changes: &[Change]) -> Result<(), StoreError>;

    /// Visits the keys from `from`, and below `to`.
    fn scan(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError>;

    /// The same, where the values don't matter, and may be left out.
    fn scan_keys(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError> {
        self.scan(from, to, visit)
    }

    /// Whether a later master has taken it over, so that no commit will ever work again.
    fn is_taken(&self) -> bool {
        false
    }

    /// Fails if that has happened by now. What was read before may then be the other's, and half written.
    fn confirm(&mut self) -> Result<(), StoreError> {
        Ok(())
    }

    /// Gives back the space of what was deleted, if that is worth it.
    fn compact(&mut self) -> Result<(), StoreError> {
        Ok(())
    }
}

/// Numbered segments of bytes, which only grow.
pub trait SegmentStore: Send {
    /// What to call a segment in an error.
    fn name(&self, segment: u64) -> String;

    /// Each segment, and its size.
    fn list(&mut self) -> Result<Vec<(u64, u64)>, StoreError>;

    /// Durably makes these the segment's bytes from `offset` to its end. An earlier write began or ended there.
    fn write(&mut self, segment: u64, offset: u64, bytes: &[u8]) -> Result<(), StoreError>;

    /// Reads exactly that many bytes.
    fn read(&mut self, segment: u64, offset: u64, bytes: usize) -> Result<Vec<u8>, StoreError>;

    /// Deletes a segment, if it can.
    fn remove(&mut self, segment: u64);
}
