//! Writes a blob into a store, piece by piece.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tempfile::TempPath;

use crate::blob::{Blob, Hasher};
use crate::disk;
use crate::error::{BlobError, Mismatch, WithPath};
use crate::store::{BLOBS, BlobStore, NAMES, PINS};

const MAX_BLOB_BYTES: u64 = 256 << 30;

/// A blob that is being written. If it is dropped before [`Upload::finish`], nothing is left of it.
pub struct Upload {
    store: BlobStore,
    blob: Blob,
    /// The file is open only during a call, so that many uploads at once take no descriptors.
    file: TempPath,
    hasher: Hasher,
}

impl BlobStore {
    /// Starts to write a blob.
    pub fn upload(&self, blob: Blob) -> Result<Upload, BlobError> {
        if blob.bytes > MAX_BLOB_BYTES {
            return Err(BlobError::TooLarge { digest: blob.digest.to_string(), max_bytes: MAX_BLOB_BYTES });
        }
        self.dir.create(&[BLOBS, NAMES, PINS])?;
        let file = self.dir.scratch_file()?.into_temp_path();
        Ok(Upload { store: self.clone(), blob, file, hasher: Hasher::default() })
    }
}

impl Upload {
    /// The blob that is expected.
    pub fn blob(&self) -> &Blob {
        &self.blob
    }

    /// How many bytes it has so far.
    pub fn written(&self) -> u64 {
        self.hasher.bytes
    }

    /// Adds the next bytes.
    pub fn append(&mut self, piece: &[u8]) -> Result<(), BlobError> {
        if piece.len() as u64 > self.blob.bytes - self.written() {
            return Err(self.damaged(Mismatch::Long { expected: self.blob.bytes }));
        }
        // Writing at an offset lets a write that failed halfway be retried.
        self.open()?.write_all_at(piece, self.written()).with_path(&self.file)?;
        self.hasher.update(piece);
        Ok(())
    }

    /// Checks the blob, makes it durable, and pins it.
    pub fn finish(self) -> Result<(), BlobError> {
        self.blob.check(self.hasher.blob()).map_err(|mismatch| self.damaged(mismatch))?;
        let path = self.store.path(BLOBS, &self.blob.digest);
        self.open()?.sync_all().with_path(&path)?;
        let _lock = self.store.dir.lock()?;
        self.store.pin(&self.blob.digest)?;
        self.file.persist(&path).map_err(|failure| failure.error).with_path(&path)?;
        disk::sync(&self.store.dir.path.join(BLOBS))
    }

    fn open(&self) -> Result<File, BlobError> {
        File::options().write(true).open(&self.file).with_path(&self.file)
    }

    fn damaged(&self, mismatch: Mismatch) -> BlobError {
        BlobError::Damaged { digest: self.blob.digest.to_string(), mismatch }
    }
}
