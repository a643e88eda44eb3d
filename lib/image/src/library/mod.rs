//! The master's imported images. Bundles have libraries of their own, in which nothing has a name.
//!
//! `blobs/HEX` are the blobs as they came. `names/HEX` is an [`Entry`], under the digest of its name.
//! `claims/HEX` keeps a blob for the imports that have not been given their names yet.

mod owners;
mod upload;

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
pub use upload::Upload;

use crate::error::OnDisk;
use crate::store::{self, ABANDONED_AFTER, Store};
use crate::{Blob, Digest, Error, Manifest, canonical_name, limits};

const BLOBS: &str = "blobs";
const NAMES: &str = "names";
const CLAIMS: &str = "claims";

/// Images by name, in a directory that several processes may share.
#[derive(Clone, Debug)]
pub struct Library {
    store: Store,
}

/// An imported image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// As [`canonical_name`] gives it.
    pub name: String,
    /// Its blobs.
    pub manifest: Manifest,
    /// When it got its name, since the Unix epoch.
    pub imported_us: u64,
}

impl Library {
    /// Touches nothing: the directory is made at the first write.
    pub fn new(dir: impl Into<PathBuf>) -> Library {
        Library { store: Store { dir: dir.into() } }
    }

    /// Where it is, or will be.
    pub fn dir(&self) -> &Path {
        &self.store.dir
    }

    /// Every image, in the order of their names.
    pub fn list(&self) -> Result<Vec<Entry>, Error> {
        self.store.exists()?;
        let mut entries: Vec<Entry> = Vec::new();
        for path in store::children(&self.store.dir.join(NAMES))? {
            if store::digest_of(&path).is_some() {
                entries.extend(store::read_json(&path)?);
            }
        }
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(entries)
    }

    /// The image of this name.
    pub fn get(&self, name: &str) -> Result<Entry, Error> {
        let name = canonical_name(name)?;
        self.store.exists()?;
        store::read_json(&self.entry_path(&name))?.ok_or(Error::NoSuchImage(name))
    }

    /// Whether an import can do without uploading `blob`. If so, the blob is kept for that import.
    pub fn has(&self, blob: &Blob) -> bool {
        let claim = || {
            let _lock = self.store.lock()?;
            if self.holds(blob) { self.claim(&blob.digest).map(|()| true) } else { Ok(false) }
        };
        self.holds(blob) && self.store.exists().and_then(|_| claim()).unwrap_or(false)
    }

    /// Starts to take a blob in.
    pub fn upload(&self, blob: Blob) -> Result<Upload, Error> {
        limits::BYTES.check(blob.bytes).map_err(|fault| fault.at(format_args!("blob {}", blob.digest)))?;
        self.store.create(&[BLOBS, NAMES, CLAIMS])?;
        Ok(Upload::new(self.clone(), blob, self.store.scratch_file()?.into_temp_path()))
    }

    /// Gives `name` to an image whose blobs are all here, durably and in one step.
    pub fn put(&self, name: &str, manifest: &Manifest) -> Result<Entry, Error> {
        let name = canonical_name(name)?;
        manifest.check_limits().map_err(|fault| fault.at(&name))?;
        if !self.store.exists()? {
            return Err(Error::NoSuchBlob(manifest.id().clone()));
        }
        let _lock = self.store.lock()?;
        if let Some(missing) = manifest.blobs().find(|blob| !self.holds(blob)) {
            return Err(Error::NoSuchBlob(missing.digest.clone()));
        }
        let entry = Entry { name, manifest: manifest.clone(), imported_us: store::now_us() };
        self.store.write_json(&self.entry_path(&entry.name), &entry)?;
        // The image is in. A failure to tidy up is for `collect` to report.
        let _ = manifest.blobs().try_for_each(|blob| self.release(&blob.digest));
        let _ = self.sweep();
        Ok(entry)
    }

    /// Forgets a name, and deletes the blobs that only it needed.
    pub fn remove(&self, name: &str) -> Result<Entry, Error> {
        let _lock = self.store.exists()?.then(|| self.store.lock()).transpose()?;
        let entry = self.get(name)?;
        store::delete(&self.entry_path(&canonical_name(name)?))?;
        // Otherwise a crash could bring the name back without its blobs.
        store::sync(&self.store.dir.join(NAMES))?;
        let _ = self.sweep();
        Ok(entry)
    }

    /// A blob's file.
    pub fn open(&self, digest: &Digest) -> Result<File, Error> {
        self.store.exists()?;
        let path = self.path(BLOBS, digest);
        store::if_present(File::open(&path)).on_disk(&path)?.ok_or_else(|| Error::NoSuchBlob(digest.clone()))
    }

    /// The size of all its blobs.
    pub fn bytes(&self) -> u64 {
        let blobs = store::children(&self.store.dir.join(BLOBS)).unwrap_or_default();
        blobs.iter().filter_map(|path| path.metadata().ok()).map(|found| found.len()).sum()
    }

    /// Keeps a blob that has no name for as long as if it had come just now.
    pub fn renew(&self, digest: &Digest) -> Result<(), Error> {
        let path = self.path(CLAIMS, digest);
        // A crash may have cost it its claim.
        let claim = File::options().create(true).append(true).open(&path);
        let renewed = claim.and_then(|claim| claim.set_modified(SystemTime::now()));
        store::if_present(renewed).map(drop).on_disk(&path)
    }

    /// A blob's `most` bytes from `offset` on, or as many as there are.
    pub fn read(&self, digest: &Digest, offset: u64, most: usize) -> Result<Vec<u8>, Error> {
        let (file, path) = (self.open(digest)?, self.path(BLOBS, digest));
        let left = file.metadata().on_disk(&path)?.len().saturating_sub(offset);
        let mut piece = vec![0; left.min(most as u64) as usize];
        file.read_exact_at(&mut piece, offset).on_disk(&path)?;
        Ok(piece)
    }

    /// Deletes the blobs that nothing needs, and what imports abandoned an hour ago or more.
    pub fn collect(&self) -> Result<(), Error> {
        self.collect_with(Self::sweep)
    }

    /// Deletes the blobs that have no name, and that were neither offered nor renewed for that long.
    pub fn collect_unused(&self, unused_for: Duration) -> Result<(), Error> {
        self.collect_with(|it| it.store.sweep_scratch().and_then(|_| it.sweep_blobs(unused_for)))
    }

    fn collect_with(&self, sweep: impl FnOnce(&Self) -> Result<(), Error>) -> Result<(), Error> {
        if !self.store.exists()? {
            return Ok(());
        }
        let _lock = self.store.lock()?;
        sweep(self)
    }

    fn sweep(&self) -> Result<(), Error> {
        // An upload that takes hours must not cost its import the blobs before it.
        let is_importing = self.store.sweep_scratch()?;
        self.sweep_blobs(if is_importing { Duration::MAX } else { ABANDONED_AFTER })
    }

    fn sweep_blobs(&self, claims_last: Duration) -> Result<(), Error> {
        let (mut claimed, mut named) = (HashSet::new(), HashSet::new());
        for claim in store::children(&self.store.dir.join(CLAIMS))? {
            if store::age(&claim).is_none_or(|age| age < claims_last) {
                claimed.extend(store::digest_of(&claim));
            } else {
                store::delete(&claim)?;
            }
        }
        for entry in self.list()? {
            named.extend(entry.manifest.blobs().map(|blob| blob.digest.clone()));
        }
        let blobs = store::children(&self.store.dir.join(BLOBS))?;
        let is_unneeded = |path: &&PathBuf| {
            store::digest_of(path)
                .is_some_and(|digest| !claimed.contains(&digest) && !named.contains(&digest))
        };
        blobs.iter().filter(is_unneeded).try_for_each(|path| store::delete(path))?;
        self.sweep_owners(|digest| claimed.contains(digest) && !named.contains(digest))
    }

    /// A claim's length counts the imports that rely on the blob, so that one's end doesn't expose another.
    fn claim(&self, digest: &Digest) -> Result<(), Error> {
        let path = self.path(CLAIMS, digest);
        let file = File::options().create(true).append(true).open(&path);
        file.and_then(|mut file| std::io::Write::write_all(&mut file, b"+")).on_disk(&path)
    }

    fn release(&self, digest: &Digest) -> Result<(), Error> {
        let path = self.path(CLAIMS, digest);
        match fs::metadata(&path).map_or(0, |claim| claim.len()) {
            0 | 1 => store::delete(&path),
            count => File::options()
                .write(true)
                .open(&path)
                .and_then(|file| file.set_len(count - 1))
                .on_disk(&path),
        }
    }

    fn holds(&self, blob: &Blob) -> bool {
        fs::metadata(self.path(BLOBS, &blob.digest)).is_ok_and(|found| found.len() == blob.bytes)
    }

    fn entry_path(&self, name: &str) -> PathBuf {
        self.path(NAMES, &Digest::of(name.as_bytes()))
    }

    fn path(&self, part: &str, digest: &Digest) -> PathBuf {
        self.store.dir.join(part).join(digest.hex())
    }
}
