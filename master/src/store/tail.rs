//! Finds the last chunks of a stream, without visiting the earlier ones. A store scans only forward.

use std::collections::VecDeque;

use kaon_schema::limits;

use super::rows::{Extent, RowKind};
use super::{Store, StoreError};

/// The search for the end stops once it is this near.
const NEAR_BYTES: u64 = 16 << 10;

/// The offset of the first of the fewest last chunks that hold `bytes`. They have no gap, and are at most `most_chunks`.
pub(super) fn start(
    store: &mut dyn Store,
    stream: [u64; 4],
    bytes: u64,
    most_chunks: usize,
) -> Result<u64, StoreError> {
    let (bytes, near_end) = (bytes.clamp(1, limits::TAIL_BYTES as u64), near_end(store, stream)?);
    let mut back = bytes;
    loop {
        let from = near_end.saturating_sub(back);
        let (mut starts, mut end, mut is_complete) = (VecDeque::new(), 0, from == 0);
        RowKind::Chunk.scan(store, &stream, &[from], |[_, _, _, _, offset], extent: Extent| {
            if offset != end && !starts.is_empty() {
                starts.clear();
                is_complete = true;
            }
            starts.push_back(offset);
            end = offset.saturating_add(extent.bytes.into());
            while starts.len() > most_chunks || starts.get(1).is_some_and(|second| end - second >= bytes) {
                starts.pop_front();
                is_complete = true;
            }
            true
        })?;
        let first = starts.front().copied();
        if is_complete || first.is_some_and(|first| end - first >= bytes) {
            return Ok(first.unwrap_or(0));
        }
        back = back.saturating_mul(4);
    }
}

/// An offset such that no chunk starts [`NEAR_BYTES`] or more after it.
fn near_end(store: &mut dyn Store, stream: [u64; 4]) -> Result<u64, StoreError> {
    let (mut reached, mut step) = (0u64, NEAR_BYTES);
    while let Some(from) = reached.checked_add(step).filter(|_| step >= NEAR_BYTES) {
        let mut found = None;
        RowKind::Chunk.scan(store, &stream, &[from], |[_, _, _, _, offset], _: Extent| {
            found = Some(offset);
            false
        })?;
        (reached, step) = found.map_or((reached, step / 2), |offset| (offset, step.saturating_mul(2)));
    }
    Ok(reached)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::store::MemoryStore;

    proptest! {
        #[test]
        fn it_finds_what_a_walk_back_from_the_end_finds(
            chunks in prop::collection::vec((prop_oneof![1..50u32, 1..100_000u32], prop::bool::weighted(0.02)), 0..80),
            bytes in 1..200_000u64,
            most_chunks in 1..40usize,
        ) {
            let (mut store, stream) = (MemoryStore::default(), [1, 2, 1, 0]);
            let (mut end, mut stored) = (0, Vec::new());
            for (size, is_lost) in chunks {
                let extent = Extent { segment: 0, offset: 0, bytes: size, checksum: 0 };
                if !is_lost {
                    store.commit(&[0, 1].map(|stream| RowKind::Chunk.put(&[1, 2, 1, stream, end], &extent))).unwrap();
                    stored.push(end..end + u64::from(size));
                }
                end += u64::from(size);
            }
            let mut expected = stored.pop().unwrap_or_default();
            for chunk in stored.into_iter().rev().take(most_chunks - 1) {
                if chunk.end == expected.start && expected.end - expected.start < bytes {
                    expected.start = chunk.start;
                }
            }
            prop_assert_eq!(start(&mut store, stream, bytes, most_chunks).unwrap(), expected.start);
        }
    }
}
