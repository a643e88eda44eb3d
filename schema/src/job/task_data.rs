//! The blob with the blocks or the files of a detached job's tasks.
//!
//! It has each task's data, then an index, and then the number of entries in that. An entry is a task's index, and the
//! offsets at which its data starts and ends. They are in the order of the tasks' indexes. Every number is a
//! little-endian `u64`.

use std::io;
use std::ops::Range;

use crate::limits;

const NUMBER_BYTES: usize = 8;
const ENTRY_BYTES: u64 = 3 * NUMBER_BYTES as u64;

/// Where each task's data is in the blob.
#[derive(Default)]
pub struct TaskDataIndex(Vec<[u64; 3]>);

impl TaskDataIndex {
    /// Adds a task. Returns whether there was room for it.
    pub fn push(&mut self, index: u64, data: Range<u64>) -> bool {
        self.0.push([index, data.start, data.end]);
        self.0.len() as u64 <= limits::TASKS_WITH_DATA
    }

    /// The end of the blob.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.0.sort_unstable();
        self.0
            .iter()
            .flatten()
            .chain(&[self.0.len() as u64])
            .flat_map(|number| number.to_le_bytes())
            .collect()
    }

    /// Reads it from a blob of this size, of which `read` gives any part.
    pub fn read(
        blob_bytes: u64,
        mut read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
    ) -> io::Result<Self> {
        let damaged = || io::Error::other("its index is damaged");
        let end = blob_bytes.checked_sub(NUMBER_BYTES as u64).ok_or_else(damaged)?;
        let count = u64::from_le_bytes(read(end..blob_bytes)?.try_into().map_err(|_| damaged())?);
        let start =
            (count <= limits::TASKS_WITH_DATA).then(|| end.checked_sub(count * ENTRY_BYTES)).flatten();
        let bytes = read(start.ok_or_else(damaged)?..end)?;
        let entries = bytes.as_chunks::<NUMBER_BYTES>().0.as_chunks::<3>().0;
        Ok(Self(entries.iter().map(|entry| entry.map(u64::from_le_bytes)).collect()))
    }

    /// Where the data of the task of this index is.
    pub fn find(&self, index: u64) -> Option<Range<u64>> {
        let [_, start, end] = self.0[self.0.binary_search_by_key(&index, |entry| entry[0]).ok()?];
        Some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(blob: &[u8]) -> io::Result<TaskDataIndex> {
        TaskDataIndex::read(blob.len() as u64, |range| {
            Ok(blob[range.start as usize..range.end as usize].to_vec())
        })
    }

    proptest! {
        #[test]
        fn each_task_is_found_in_whatever_order_they_came(indexes in prop::collection::hash_set(0..50u64, 0..20), data: Vec<u8>) {
            let mut index = TaskDataIndex::default();
            indexes.iter().for_each(|&task| assert!(index.push(task, task..2 * task)));
            let index = read(&[&data[..], &index.into_bytes()].concat()).unwrap();
            for task in 0..50 {
                prop_assert_eq!(index.find(task), indexes.contains(&task).then_some(task..2 * task));
            }
            // Nor does any other blob make it read out of bounds.
            let _ = read(&data);
        }
    }
}
