//! The stored format. A key is a [`RowKind`] and big-endian numbers. A value is a row in postcard's encoding, and then
//! the CRC-32 of the key and that. Postcard has no optional fields: any change here is a new [`FORMAT`], and
//! a field can be added only at the end of a row, as one that [`may_be_absent`].

mod jobs;
mod results;
mod services;
mod users;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

pub(crate) use self::jobs::{
    JobDescription, JobRow, StoredDependency, StoredJobEnd, StoredJobState, TaskStateRun,
};
pub(crate) use self::results::{Extent, ResultBatch, StoredResult, outcome};
pub(crate) use self::services::{DesiredService, ServiceRow};
pub(crate) use self::users::{OwnerName, StoredUser};
use super::{Store, StoreChange, StoreError};

/// The version of what this build writes. It reads the earlier ones as they are.
pub(crate) const FORMAT: u32 = 3;

/// A key's first byte, which says what numbers follow it, and what the row holds.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum RowKind {
    /// Key: nothing more. Row: the format's version.
    Format = b'V',
    /// Key: nothing more. Row: a job id that is at least that of every forgotten job.
    LastJob = b'N',
    /// Key: nothing more. Row: the epoch of the last start. Ids and result numbers are counted within it.
    Epoch = b'E',
    /// Key: an agent's id. Row: a [`StoredAgent`].
    Agent = b'A',
    /// Key: a job, and which of its rows this is. Row: a [`JobRow`].
    Job = b'J',
    /// Key: a job, and the index after the row's last input. Row: some inputs.
    Inputs = b'I',
    /// Key: a job and a page number. Row: the states of that page's tasks, as [`TaskStateRun`]s.
    Marks = b'M',
    /// Key: a job, and the number of the row's last result. Row: a [`ResultBatch`].
    Results = b'R',
    /// Key: a job, a task's index, an attempt, a stream and an offset. Row: the [`Extent`] of that output.
    Chunk = b'C',
    /// Key: a job, and a segment that has some of its output. Row: empty.
    Segment = b'S',
    /// Key: a service, and 0 or one of its versions. Row: a [`ServiceRow`].
    Service = b'K',
    /// Key: the [hash](crate::ids::hash_name) of a drained agent's name. Row: that name.
    Drained = b'D',
    /// Key: the hash of a user's name. Row: a [`StoredUser`].
    User = b'U',
    /// Key: 0 for users or 1 for agents, a day since 1970, and a group of names. Row: a [`StoredUsage`].
    Usage = b'T',
    /// Key: the four numbers of a bundle's digest. Row: its size, and whether all its pieces are stored.
    Bundle = b'B',
    /// Key: the same, and an offset. Row: the bundle's bytes that start there.
    BundlePiece = b'F',
    /// Key: the four numbers of a bundle's digest. Row: its size. The masters keep it on their disks.
    LargeBundle = b'L',
    /// Key: the hash of an image's name. Row: a [`StoredImage`](super::library::StoredImage). Only elected masters write it.
    Image = b'G',
    /// Key: a segment and an offset. Row: the bytes that end there. Only a [`RowSegmentStore`](super::RowSegmentStore) writes it.
    Piece = b'p',
    /// Key: a segment. Row: its size. Only a [`RowSegmentStore`](super::RowSegmentStore) writes it.
    Size = b's',
}

impl RowKind {
    pub const OF_JOBS: [Self; 6] =
        [Self::Job, Self::Inputs, Self::Marks, Self::Results, Self::Chunk, Self::Segment];

    pub fn key(self, numbers: &[u64]) -> Vec<u8> {
        [self as u8].into_iter().chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
    }

    /// A key above every key that starts with these numbers.
    pub fn end(self, numbers: &[u64]) -> Vec<u8> {
        [&self.key(numbers)[..], &[u8::MAX; 41]].concat()
    }

    pub fn put(self, numbers: &[u64], row: &impl Serialize) -> StoreChange {
        let key = self.key(numbers);
        let mut value = postcard::to_stdvec(row).expect("rows are plain data");
        value.extend(checksum(&key, &value));
        StoreChange::Put(key, value)
    }

    /// Deletes every row whose key starts with these numbers.
    pub fn delete(self, numbers: &[u64]) -> StoreChange {
        StoreChange::Delete(self.key(numbers), self.end(numbers))
    }

    /// Visits the rows whose keys start with `prefix`, from the one in which `from` follows that, until `visit` says
    /// to stop. It gets the first `N` numbers of each key.
    pub fn scan<T: DeserializeOwned, const N: usize>(
        self,
        store: &mut dyn Store,
        prefix: &[u64],
        from: &[u64],
        mut visit: impl FnMut([u64; N], T) -> bool,
    ) -> Result<(), StoreError> {
        let name = store.name();
        store.scan(&self.key(&[prefix, from].concat()), &self.end(prefix), &mut |key, value| {
            let numbers = key
                .get(1..)
                .and_then(|numbers| numbers.as_chunks().0.first_chunk())
                .map(|it| it.map(u64::from_be_bytes));
            let body = value.split_last_chunk().filter(|(body, sum)| **sum == checksum(key, body));
            match numbers.zip(body.and_then(|(body, _)| postcard::from_bytes(body).ok())) {
                Some((numbers, row)) => Ok(visit(numbers, row)),
                None => Err(StoreError::new(format!("{name} is damaged, in a row of the kind {self:?}"))),
            }
        })
    }

    /// Visits the first number in the key of every row.
    pub fn scan_keys(self, store: &mut dyn Store, mut visit: impl FnMut(u64)) -> Result<(), StoreError> {
        store.scan_keys(&self.key(&[]), &self.end(&[]), &mut |key, _| {
            if let Some(&number) = key[1..].first_chunk() {
                visit(u64::from_be_bytes(number));
            }
            Ok(true)
        })
    }
}

/// A row of an earlier format ends before such a field. Its checksum shows that it was not cut short.
fn may_be_absent<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(rest: D) -> Result<T, D::Error> {
    Ok(T::deserialize(rest).unwrap_or_default())
}

/// The four bytes that end a value.
pub fn checksum(key: &[u8], body: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(body);
    hasher.finalize().to_le_bytes()
}

/// Some names, and the cpus times microseconds that each has leased in one day.
pub(crate) type StoredUsage = Vec<(String, u64)>;

/// An agent that tasks may have been sent to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredAgent {
    pub name: String,
    pub identity: u64,
    pub incarnation: u64,
}
