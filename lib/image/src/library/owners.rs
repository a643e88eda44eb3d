//! Whose uploads the blobs without a name are. `owners/OWNER/HEX` is an empty file for each.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use super::{BLOBS, CLAIMS, Library};
use crate::error::OnDisk;
use crate::{Blob, Digest, Error, store};

const OWNERS: &str = "owners";

impl Library {
    /// Counts a blob as one of an owner's uploads, until it is deleted or an image has it.
    pub fn set_owner(&self, digest: &Digest, owner: u64) -> Result<(), Error> {
        let dir = self.dir_of(owner);
        DirBuilder::new().recursive(true).mode(0o700).create(&dir).on_disk(&dir)?;
        File::create(dir.join(digest.hex())).map(drop).on_disk(&dir)
    }

    /// Those who may have any.
    pub fn owners(&self) -> Result<Vec<u64>, Error> {
        let owner = |dir: &PathBuf| u64::from_str_radix(dir.file_name()?.to_str()?, 16).ok();
        Ok(store::children(&self.store.dir.join(OWNERS))?.iter().filter_map(owner).collect())
    }

    /// An owner's uploads.
    pub fn blobs_of(&self, owner: u64) -> Result<Vec<Blob>, Error> {
        let blob = |mark: &PathBuf| {
            let digest = store::digest_of(mark)?;
            Some(Blob { bytes: fs::metadata(self.path(BLOBS, &digest)).ok()?.len(), digest })
        };
        Ok(store::children(&self.dir_of(owner))?.iter().filter_map(blob).collect())
    }

    /// Deletes an owner's uploads now, but those that `is_needed` picks, and those that an image or another owner has.
    pub fn delete_blobs_of(&self, owner: u64, is_needed: impl Fn(&Digest) -> bool) -> Result<(), Error> {
        self.collect_with(|_| {
            let mut others = self.owners()?;
            others.retain(|&other| other != owner);
            for Blob { digest, .. } in self.blobs_of(owner)? {
                let is_shared = || others.iter().any(|&other| self.dir_of(other).join(digest.hex()).exists());
                match is_needed(&digest) {
                    true => {}
                    false if is_shared() => store::delete(&self.dir_of(owner).join(digest.hex()))?,
                    false => store::delete(&self.path(CLAIMS, &digest))?,
                }
            }
            self.sweep_blobs(std::time::Duration::MAX)
        })
    }

    /// Keeps only the marks of the blobs that `is_upload` picks.
    pub(super) fn sweep_owners(&self, is_upload: impl Fn(&Digest) -> bool) -> Result<(), Error> {
        for dir in self.owners()?.into_iter().map(|owner| self.dir_of(owner)) {
            for mark in store::children(&dir)? {
                if !store::digest_of(&mark).is_some_and(|digest| is_upload(&digest)) {
                    store::delete(&mark)?;
                }
            }
            // It goes only if it is empty.
            let _ = fs::remove_dir(&dir);
        }
        Ok(())
    }

    fn dir_of(&self, owner: u64) -> PathBuf {
        self.store.dir.join(OWNERS).join(format!("{owner:016x}"))
    }
}
