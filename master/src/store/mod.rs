//! What detached jobs are kept in: rows in a [`Store`], and their output in segments on a [`Shelf`]. Both block, so
//! only the [`Clerk`] uses them, on a thread of its own.

mod clerk;
mod embedded;
mod load;
mod memory;
mod output;
mod reads;
pub mod rows;
mod segments;

pub use self::clerk::{Clerk, Order};
pub(crate) use self::clerk::{Reply, Work, Write};
pub use self::embedded::RedbStore;
pub(crate) use self::load::{Loaded, LoadedJob, LoadedService, last_epoch};
pub use self::memory::{MemoryShelf, MemoryStore};
pub(crate) use self::reads::{Read, ResultsRead};
pub use self::segments::DirectoryShelf;

/// Why something can't be stored or read. It names the file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);

/// One part of a commit.
#[derive(Clone, Debug)]
pub enum Change {
    /// Sets a key's value.
    Put(Vec<u8>, Vec<u8>),
    /// Deletes the keys from the first, and below the second.
    Delete(Vec<u8>, Vec<u8>),
}

/// Hears a key and its value, and says whether to go on.
pub type Visitor<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<bool, StoreError>;

/// Ordered keys and values, with atomic commits. No value is over about a megabyte.
pub trait Store: Send {
    /// What to call it in an error.
    fn name(&self) -> String;

    /// Makes all the changes durable, in order, or none. After an error it is unknown which.
    fn commit(&mut self, changes: &[Change]) -> Result<(), StoreError>;

    /// Visits the keys from `from`, and below `to`.
    fn scan(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError>;

    /// Gives back the space of what was deleted, if that is worth it.
    fn compact(&mut self) -> Result<(), StoreError> {
        Ok(())
    }
}

/// Numbered segments of bytes, which only grow.
pub trait Shelf: Send {
    /// What to call a segment in an error.
    fn name(&self, segment: u64) -> String;

    /// Each segment, and its size.
    fn list(&mut self) -> Result<Vec<(u64, u64)>, StoreError>;

    /// Durably makes these the segment's bytes from `offset` to its end.
    fn write(&mut self, segment: u64, offset: u64, bytes: &[u8]) -> Result<(), StoreError>;

    /// Reads exactly that many bytes.
    fn read(&mut self, segment: u64, offset: u64, bytes: usize) -> Result<Vec<u8>, StoreError>;

    /// Deletes a segment, if it can.
    fn remove(&mut self, segment: u64);
}
