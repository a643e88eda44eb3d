//! Who uploaded each blob. A blob counts toward its owner's quota until it is deleted, or a name refers to it.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::blob::Blob;
use crate::digest::Digest;
use crate::disk;
use crate::error::{BlobError, WithPath};
use crate::store::{BLOBS, BlobStore, OWNERS, PINS};

/// The user that a blob counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnerId(pub u64);

impl BlobStore {
    /// Records that this owner uploaded the blob.
    pub fn set_owner(&self, digest: &Digest, owner: OwnerId) -> Result<(), BlobError> {
        let dir = self.owner_dir(owner);
        DirBuilder::new().recursive(true).mode(0o700).create(&dir).with_path(&dir)?;
        File::create(dir.join(digest.hex())).map(drop).with_path(&dir)
    }

    /// Every owner who may have a blob.
    pub fn owners(&self) -> Result<Vec<OwnerId>, BlobError> {
        let parse = |dir: &PathBuf| u64::from_str_radix(dir.file_name()?.to_str()?, 16).ok();
        Ok(self.dir.list(OWNERS)?.iter().filter_map(parse).map(OwnerId).collect())
    }

    /// Deletes an owner's blobs now, except those that `is_needed` picks, and those that a name or another owner keeps.
    pub fn delete_blobs_of(
        &self,
        owner: OwnerId,
        is_needed: impl Fn(&Digest) -> bool,
    ) -> Result<(), BlobError> {
        let Some(_lock) = self.dir.lock_if_exists()? else { return Ok(()) };
        let mut others = self.owners()?;
        others.retain(|&other| other != owner);
        for Blob { digest, .. } in self.blobs_of(owner)? {
            if is_needed(&digest) {
                continue;
            }
            if others.iter().any(|&other| self.owner_dir(other).join(digest.hex()).exists()) {
                disk::delete(&self.owner_dir(owner).join(digest.hex()))?;
            } else {
                disk::delete(&self.path(PINS, &digest))?;
            }
        }
        self.sweep(Duration::MAX)
    }

    pub(crate) fn blobs_of(&self, owner: OwnerId) -> Result<Vec<Blob>, BlobError> {
        let blob = |path: &PathBuf| {
            let digest = disk::digest_of(path)?;
            Some(Blob { bytes: fs::metadata(self.path(BLOBS, &digest)).ok()?.len(), digest })
        };
        Ok(disk::children(&self.owner_dir(owner))?.iter().filter_map(blob).collect())
    }

    pub(crate) fn owner_dir(&self, owner: OwnerId) -> PathBuf {
        self.dir.path.join(OWNERS).join(format!("{:016x}", owner.0))
    }
}
