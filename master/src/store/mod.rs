//! Durable storage for detached jobs, services and users.
//!
//! Rows go into a [`Store`], which has ordered keys and atomic commits: one redb file for a single master, and etcd
//! behind a [`FencedStore`] for several. [`rows`] has the format. Output is appended to segments in a [`SegmentStore`],
//! and is synced before the rows that point to it. Both block, so only the [`StoreWorker`] uses them, on its own thread.
//!
//! A master loads only descriptions and task states. It reads templates, inputs and results when they are wanted.

pub(crate) mod bundle_copies;
mod fenced;
pub(crate) mod library;
mod load;
mod memory;
mod output;
mod reads;
mod redb_store;
pub mod rows;
mod tail;
mod worker;

pub(crate) use self::fenced::FIRST_PAGE_ROWS;
pub use self::fenced::{Fence, FencedStore, KeyPage, Keyspace, TxnLimits};
pub(crate) use self::load::{LoadedJob, LoadedService, LoadedState, last_epoch, users};
pub use self::memory::{MemoryKeys, MemorySegmentStore, MemoryStore};
pub use self::output::{DirectorySegmentStore, RowSegmentStore};
pub(crate) use self::reads::{ResultsRead, StoreRead, bundles as bundles_in_store};
pub use self::redb_store::RedbStore;
pub use self::worker::{StoreAnswer, StoreRequest, StoreWorker};
pub(crate) use self::worker::{StoreOp, StoreReply, StoreWrite};

/// Why something can't be stored or read. It names the file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct StoreError {
    cause: String,
    pub(crate) hint: &'static str,
    /// Whether the store is only unreachable for now, so that no job may fail because of it.
    pub(crate) is_transient: bool,
}

impl StoreError {
    /// An error of the disk.
    pub fn new(cause: String) -> Self {
        Self { cause, hint: "make room on the master's disk, or mend it", is_transient: false }
    }

    pub(crate) fn transient(cause: String, hint: &'static str) -> Self {
        Self { cause, hint, is_transient: true }
    }

    pub(crate) fn with_hint(self, hint: &'static str) -> Self {
        Self { hint, ..self }
    }
}

/// One part of a commit.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum StoreChange {
    /// Sets a key's value.
    Put(Vec<u8>, Vec<u8>),
    /// Deletes the keys from the first, and below the second.
    Delete(Vec<u8>, Vec<u8>),
}

/// Gets a key and its value, and returns whether the scan goes on.
pub type Visitor<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<bool, StoreError>;

/// Ordered keys and values, with atomic commits. Keys are those of [`rows`].
pub trait Store: Send {
    /// What to call it in an error.
    fn name(&self) -> String;

    /// Makes all the changes durable, in order, or none. After an error it is unknown which.
    fn commit(&mut self, changes: &[StoreChange]) -> Result<(), StoreError>;

    /// Visits the keys from `from`, and below `to`.
    fn scan(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError>;

    /// The same, where the values don't matter, and may be left out.
    fn scan_keys(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError> {
        self.scan(from, to, visit)
    }

    /// How many bytes of sent files it may keep for the next master. That is 0 unless it outlasts this master's disk.
    fn room_for_bundles(&self) -> u64 {
        0
    }

    /// Whether a later master has taken it over, so that no commit will ever work again.
    fn is_taken_over(&self) -> bool {
        false
    }

    /// Fails if a later master has taken it over. Earlier reads may then have seen that master's half-written commits.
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
