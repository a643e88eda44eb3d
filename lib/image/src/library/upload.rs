//! A blob on its way into the library.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tempfile::TempPath;

use super::{BLOBS, Library};
use crate::digest::Hasher;
use crate::error::OnDisk;
use crate::{Blob, Error, Fault, store};

/// A blob that is being written. Dropped before [`Upload::finish`], it leaves nothing.
pub struct Upload {
    library: Library,
    blob: Blob,
    /// It is open only during a call, so that many uploads at once take no descriptors.
    file: TempPath,
    hasher: Hasher,
}

impl Upload {
    pub(super) fn new(library: Library, blob: Blob, file: TempPath) -> Upload {
        Upload { library, blob, file, hasher: Hasher::default() }
    }

    /// What it is to become.
    pub fn blob(&self) -> &Blob {
        &self.blob
    }

    /// How many bytes it has so far.
    pub fn written(&self) -> u64 {
        self.hasher.bytes
    }

    /// Adds the next bytes.
    pub fn append(&mut self, piece: &[u8]) -> Result<(), Error> {
        if piece.len() as u64 > self.blob.bytes - self.written() {
            return Err(self.damaged(Fault::Long { expected: self.blob.bytes }));
        }
        // At its offset, so that a write which failed half way can be tried again.
        self.open()?.write_all_at(piece, self.written()).on_disk(&self.file)?;
        self.hasher.update(piece);
        Ok(())
    }

    /// Checks the blob and makes it durable. It is kept for an hour, or for as long as a name needs it.
    pub fn finish(self) -> Result<(), Error> {
        self.blob.check(self.hasher.blob()).map_err(|fault| self.damaged(fault))?;
        let path = self.library.path(BLOBS, &self.blob.digest);
        self.open()?.sync_all().on_disk(&path)?;
        let _lock = self.library.store.lock()?;
        self.library.claim(&self.blob.digest)?;
        self.file.persist(&path).map_err(|failure| failure.error).on_disk(&path)?;
        store::sync(&self.library.store.dir.join(BLOBS))
    }

    fn open(&self) -> Result<File, Error> {
        File::options().write(true).open(&self.file).on_disk(&self.file)
    }

    fn damaged(&self, fault: Fault) -> Error {
        fault.at(format_args!("blob {}", self.blob.digest))
    }
}
