//! Stores, reads and collects blobs.
//!
//! | Path | Content |
//! |---|---|
//! | `blobs/HEX` | A blob, under its digest |
//! | `claims/HEX` | A **pin**, which keeps a blob that no name refers to. It expires by its modification time. Its length counts the senders that rely on it |
//! | `names/HEX` | A [`NamedRecord`](crate::NamedRecord), under the digest of its name |
//! | `owners/OWNER/HEX` | An empty file: this owner uploaded that blob, and no name refers to it |

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::blob::Blob;
use crate::digest::Digest;
use crate::disk::{self, ABANDONED_AFTER, DataDir};
use crate::error::{BlobError, WithPath};

pub(crate) const BLOBS: &str = "blobs";
pub(crate) const NAMES: &str = "names";
pub(crate) const PINS: &str = "claims";
pub(crate) const OWNERS: &str = "owners";

/// Blobs by digest, in a directory that several processes may share.
#[derive(Clone, Debug)]
pub struct BlobStore {
    pub(crate) dir: DataDir,
    /// Lists the blobs that names refer to.
    pub(crate) named_blobs: fn(&BlobStore) -> Result<HashSet<Digest>, BlobError>,
}

impl BlobStore {
    /// A store that has no names. The directory is made at the first write.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { dir: DataDir { path: dir.into() }, named_blobs: |_| Ok(HashSet::new()) }
    }

    /// Its directory, which may not exist yet.
    pub fn dir(&self) -> &Path {
        &self.dir.path
    }

    /// Pins a blob as an upload would, if the store has it. Returns whether it does, so that the upload can be skipped.
    pub fn pin_if_present(&self, blob: &Blob) -> bool {
        if !self.contains(blob) {
            return false;
        }
        let Ok(Some(_lock)) = self.dir.lock_if_exists() else { return false };
        // Another process may have collected it before the lock was taken.
        self.contains(blob) && self.pin(&blob.digest).is_ok()
    }

    /// Restarts the lifetime of a blob's pin.
    pub fn renew_pin(&self, digest: &Digest) -> Result<(), BlobError> {
        let path = self.path(PINS, digest);
        // The pin may have been lost in a crash.
        let pin = File::options().create(true).append(true).open(&path);
        let renewed = pin.and_then(|pin| pin.set_modified(SystemTime::now()));
        disk::if_present(renewed).map(drop).with_path(&path)
    }

    /// Opens a blob's file.
    pub fn open(&self, digest: &Digest) -> Result<File, BlobError> {
        self.dir.exists()?;
        let path = self.path(BLOBS, digest);
        let file = disk::if_present(File::open(&path)).with_path(&path)?;
        file.ok_or_else(|| BlobError::NotFound(digest.to_string()))
    }

    /// Reads up to `max_bytes` of a blob, from `offset` on.
    pub fn read(&self, digest: &Digest, offset: u64, max_bytes: usize) -> Result<Vec<u8>, BlobError> {
        let file = self.open(digest)?;
        let path = self.path(BLOBS, digest);
        let remaining = file.metadata().with_path(&path)?.len().saturating_sub(offset);
        let mut piece = vec![0; remaining.min(max_bytes as u64) as usize];
        file.read_exact_at(&mut piece, offset).with_path(&path)?;
        Ok(piece)
    }

    /// The size of all its blobs.
    pub fn total_bytes(&self) -> u64 {
        let blobs = self.dir.list(BLOBS).unwrap_or_default();
        blobs.iter().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.len()).sum()
    }

    /// Deletes the unnamed blobs that were pinned an hour ago or more. Pins don't expire while an upload is under
    /// way, since it may take hours and belong to the same import.
    pub fn collect(&self) -> Result<(), BlobError> {
        let Some(_lock) = self.dir.lock_if_exists()? else { return Ok(()) };
        self.collect_locked()
    }

    /// Deletes the unnamed blobs whose pins were not renewed for that long.
    pub fn collect_unused(&self, unused_for: Duration) -> Result<(), BlobError> {
        let Some(_lock) = self.dir.lock_if_exists()? else { return Ok(()) };
        self.dir.sweep_scratch()?;
        self.sweep(unused_for)
    }

    pub(crate) fn collect_locked(&self) -> Result<(), BlobError> {
        let is_uploading = self.dir.sweep_scratch()?;
        self.sweep(if is_uploading { Duration::MAX } else { ABANDONED_AFTER })
    }

    /// The caller holds the lock.
    pub(crate) fn sweep(&self, pin_lifetime: Duration) -> Result<(), BlobError> {
        let mut pinned = HashSet::new();
        for pin in self.dir.list(PINS)? {
            if disk::age(&pin).is_some_and(|age| age >= pin_lifetime) {
                disk::delete(&pin)?;
            } else if let Some(digest) = disk::digest_of(&pin) {
                pinned.insert(digest);
            }
        }
        let named = (self.named_blobs)(self)?;
        for path in self.dir.list(BLOBS)? {
            if disk::digest_of(&path).is_some_and(|it| !pinned.contains(&it) && !named.contains(&it)) {
                disk::delete(&path)?;
            }
        }
        for owner in self.owners()? {
            let dir = self.owner_dir(owner);
            for path in disk::children(&dir)? {
                if !disk::digest_of(&path).is_some_and(|it| pinned.contains(&it) && !named.contains(&it)) {
                    disk::delete(&path)?;
                }
            }
            // This fails unless the directory is empty.
            let _ = fs::remove_dir(&dir);
        }
        Ok(())
    }

    /// Pins are counted, so that the end of one import doesn't expose another's blob.
    pub(crate) fn pin(&self, digest: &Digest) -> Result<(), BlobError> {
        let path = self.path(PINS, digest);
        let mut pin = File::options().create(true).append(true).open(&path).with_path(&path)?;
        pin.write_all(b"+").with_path(&path)
    }

    pub(crate) fn unpin(&self, digest: &Digest) -> Result<(), BlobError> {
        let path = self.path(PINS, digest);
        let count = fs::metadata(&path).map_or(0, |pin| pin.len());
        if count <= 1 {
            return disk::delete(&path);
        }
        File::options().write(true).open(&path).and_then(|pin| pin.set_len(count - 1)).with_path(&path)
    }

    pub(crate) fn contains(&self, blob: &Blob) -> bool {
        fs::metadata(self.path(BLOBS, &blob.digest)).is_ok_and(|found| found.len() == blob.bytes)
    }

    pub(crate) fn path(&self, subdir: &str, digest: &Digest) -> PathBuf {
        self.dir.path.join(subdir).join(digest.hex())
    }
}
