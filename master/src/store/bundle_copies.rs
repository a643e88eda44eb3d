//! Copies of bundles in the store, from which a master that has no disk in common with the last one gets them.

use std::collections::BTreeMap;

use kaon_blobs::{Blob, Digest};

use super::rows::RowKind;
use super::{Store, StoreError};

const PIECE_BYTES: usize = 128 << 10;
/// So much fits in one of etcd's transactions.
pub(crate) const COMMIT_BYTES: usize = 7 * PIECE_BYTES;

/// A copy's size, and whether it is whole. One that isn't was cut short by a failure.
pub(crate) type CopyState = (u64, bool);

pub(super) fn key(digest: &Digest) -> [u64; 4] {
    let hex = digest.hex();
    std::array::from_fn(|at| {
        u64::from_str_radix(&hex[16 * at..][..16], 16).expect("a digest has 64 hex digits")
    })
}

pub(super) fn digest_of([a, b, c, d]: [u64; 4]) -> Option<Digest> {
    format!("sha256:{a:016x}{b:016x}{c:016x}{d:016x}").parse().ok()
}

pub(crate) fn list(store: &mut dyn Store) -> Result<BTreeMap<Digest, CopyState>, StoreError> {
    let mut copies = BTreeMap::new();
    RowKind::Bundle.scan(store, &[], &[], |key, state| {
        copies.extend(digest_of(key).map(|digest| (digest, state)));
        true
    })?;
    Ok(copies)
}

/// Adds the next bytes of a copy, up to [`COMMIT_BYTES`].
pub(crate) fn write(store: &mut dyn Store, blob: &Blob, offset: u64, bytes: &[u8]) -> Result<(), StoreError> {
    let (key @ [a, b, c, d], is_whole) = (key(&blob.digest), offset + bytes.len() as u64 == blob.bytes);
    let pieces = (offset..).step_by(PIECE_BYTES).zip(bytes.chunks(PIECE_BYTES));
    let mut changes =
        Vec::from_iter(pieces.map(|(start, piece)| RowKind::BundlePiece.put(&[a, b, c, d, start], &piece)));
    changes.push(RowKind::Bundle.put(&key, &(blob.bytes, is_whole)));
    store.commit(&changes)
}

/// The next bytes of a copy, from an offset at which an earlier read has ended.
pub(crate) fn read(store: &mut dyn Store, digest: &Digest, offset: u64) -> Result<Vec<u8>, StoreError> {
    let mut bytes = Vec::new();
    RowKind::BundlePiece.scan(store, &key(digest), &[offset], |[], piece: Vec<u8>| {
        bytes.extend(piece);
        bytes.len() < COMMIT_BYTES
    })?;
    Ok(bytes)
}

pub(crate) fn delete(store: &mut dyn Store, digest: &Digest) -> Result<(), StoreError> {
    store.commit(
        &[RowKind::BundlePiece, RowKind::Bundle, RowKind::LargeBundle].map(|kind| kind.delete(&key(digest))),
    )
}
