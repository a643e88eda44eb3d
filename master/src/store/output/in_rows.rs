//! Segments of output as rows of a store, where they outlast a master's disk.

use std::collections::BTreeMap;

use crate::store::rows::RowKind;
use crate::store::{SegmentStore, Store, StoreChange, StoreError};

const PIECE_BYTES: usize = 128 << 10;
/// So many fit in one of etcd's transactions.
const PIECES_PER_COMMIT: usize = 7;
/// Results are mostly read in the order in which they were written, so a read fetches up to this much.
const READ_AHEAD_PIECES: usize = 32;
const READ_AHEAD_BYTES: usize = 512 << 10;
const CACHE_BYTES: usize = 4 << 20;

/// A [`SegmentStore`] in a [`Store`].
pub struct RowSegmentStore<S> {
    store: S,
    /// By their segment and their end.
    cached: BTreeMap<(u64, u64), Vec<u8>>,
    cached_bytes: usize,
}

impl<S: Store> RowSegmentStore<S> {
    /// Keeps segments in this store.
    pub fn new(store: S) -> Self {
        Self { store, cached: BTreeMap::new(), cached_bytes: 0 }
    }

    /// From an offset to the end of its piece.
    fn cached_from(&self, segment: u64, offset: u64) -> Option<&[u8]> {
        let (&(_, end), piece) = self.cached.range((segment, offset + 1)..=(segment, u64::MAX)).next()?;
        piece.get(piece.len().checked_sub((end - offset) as usize)?..)
    }

    fn fetch(&mut self, segment: u64, offset: u64) -> Result<(), StoreError> {
        if self.cached_bytes > CACHE_BYTES {
            self.cached.clear();
            self.cached_bytes = 0;
        }
        let (mut count, mut bytes) = (0, 0);
        RowKind::Piece.scan(&mut self.store, &[segment], &[offset + 1], |[_, end], piece: Vec<u8>| {
            count += 1;
            bytes += piece.len();
            self.cached_bytes += piece.len() + size_of::<((u64, u64), Vec<u8>)>();
            self.cached.insert((segment, end), piece);
            count < READ_AHEAD_PIECES && bytes < READ_AHEAD_BYTES
        })
    }
}

impl<S: Store> SegmentStore for RowSegmentStore<S> {
    fn name(&self, segment: u64) -> String {
        format!("segment {segment} of the output in {}", self.store.name())
    }

    fn list(&mut self) -> Result<Vec<(u64, u64)>, StoreError> {
        let mut sizes = Vec::new();
        RowKind::Size.scan(&mut self.store, &[], &[], |[segment], size| {
            sizes.push((segment, size));
            true
        })?;
        Ok(sizes)
    }

    fn write(&mut self, segment: u64, offset: u64, bytes: &[u8]) -> Result<(), StoreError> {
        self.cached.extract_if((segment, offset + 1)..=(segment, u64::MAX), |_, _| true).for_each(drop);
        // What a write that failed may have left.
        let stale =
            StoreChange::Delete(RowKind::Piece.key(&[segment, offset + 1]), RowKind::Piece.end(&[segment]));
        let (mut changes, mut end) = (vec![stale], offset);
        for pieces in bytes.chunks(PIECE_BYTES * PIECES_PER_COMMIT) {
            for piece in pieces.chunks(PIECE_BYTES) {
                end += piece.len() as u64;
                changes.push(RowKind::Piece.put(&[segment, end], &piece));
            }
            changes.push(RowKind::Size.put(&[segment], &end));
            self.store.commit(&std::mem::take(&mut changes))?;
        }
        Ok(())
    }

    fn read(&mut self, segment: u64, offset: u64, bytes: usize) -> Result<Vec<u8>, StoreError> {
        let mut read = Vec::new();
        while read.len() < bytes {
            let at = offset.saturating_add(read.len() as u64).min(u64::MAX - 1);
            if self.cached_from(segment, at).is_none() {
                self.fetch(segment, at)?;
            }
            let cut_short = || StoreError::new(format!("{} is cut short", self.name(segment)));
            let rest = self.cached_from(segment, at).ok_or_else(cut_short)?;
            read.extend_from_slice(&rest[..rest.len().min(bytes - read.len())]);
        }
        Ok(read)
    }

    fn remove(&mut self, segment: u64) {
        if let Err(error) =
            self.store.commit(&[RowKind::Piece, RowKind::Size].map(|kind| kind.delete(&[segment])))
        {
            tracing::warn!("can't delete segment {segment} of the output in {error}");
        }
    }
}
