//! The cluster's keys in etcd.
//!
//! | Key, after the prefix | Value |
//! |---|---|
//! | `/board/cluster` | The cluster's secrets in TOML, whose version is that of this whole layout |
//! | `/board/fence` | The epoch and the count of the last write, big-endian |
//! | `/board/leader` | The leader's member id, while its lease lasts |
//! | `/board/seats/ID` | A master's addresses in TOML, until a week after it last ran |
//! | `/board/backup/ID` | Empty. History is kept while this key exists |
//! | `/board/` | Empty. The compactor marks the end of the history with it |
//! | `/store/…` | The rows of the [`FencedStore`](crate::store::FencedStore) |

use crate::store::Fence;

pub(super) fn registry_key(prefix: &str, name: &str) -> Vec<u8> {
    format!("{prefix}/board/{name}").into()
}

pub(super) fn rows_prefix(prefix: &str) -> Vec<u8> {
    format!("{prefix}/store/").into()
}

/// A key above every key under a prefix that ends in a slash.
pub(super) fn end_of(prefix: &[u8]) -> Vec<u8> {
    [&prefix[..prefix.len() - 1], &[b'/' + 1]].concat()
}

/// Encodes a fence so that the bytes sort as fences do.
pub(super) fn fence_bytes(Fence { epoch, count }: Fence) -> Vec<u8> {
    [&epoch.to_be_bytes()[..], &count.to_be_bytes()].concat()
}
