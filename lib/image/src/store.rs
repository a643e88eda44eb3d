//! What the library and the cache share: a versioned directory, its lock, and its small files.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::error::OnDisk;

/// The version of the layouts that this build writes.
const FORMAT: u32 = 1;
/// Holds files that are being written, so that a crash leaves them in one place.
const SCRATCH: &str = "scratch";
/// After this long without a write, unfinished work counts as abandoned.
pub(crate) const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub dir: PathBuf,
}

/// A file on which a flock is held.
#[derive(Debug)]
pub(crate) struct Lock(pub File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread has forked shares the descriptor.
        let _ = self.0.unlock();
    }
}

impl Store {
    /// Whether anything was ever written here. Fails if a newer kaon wrote it.
    pub fn exists(&self) -> Result<bool, Error> {
        let path = self.dir.join("version");
        match read_json(&path)? {
            Some(found) if found > FORMAT => Err(Error::Newer { path, found, known: FORMAT }),
            found => Ok(found.is_some()),
        }
    }

    /// Makes the directory and its `parts`, unless they are there.
    pub fn create(&self, parts: &[&str]) -> Result<(), Error> {
        let existed = self.exists()?;
        for dir in parts.iter().chain(&[SCRATCH]).map(|part| self.dir.join(part)) {
            DirBuilder::new().recursive(true).mode(0o700).create(&dir).on_disk(&dir)?;
        }
        if !existed {
            self.write_json(&self.dir.join("version"), &FORMAT)?;
            sync(&self.dir.join(".."))?;
        }
        Ok(())
    }

    /// Waits for every other thread and process to let go of the store.
    pub fn lock(&self) -> Result<Lock, Error> {
        let path = self.dir.join("lock");
        let file = File::create(&path).on_disk(&path)?;
        uninterrupted(|| file.lock()).on_disk(&path)?;
        Ok(Lock(file))
    }

    pub fn scratch_file(&self) -> Result<tempfile::NamedTempFile, Error> {
        let dir = self.dir.join(SCRATCH);
        tempfile::NamedTempFile::new_in(&dir).on_disk(&dir)
    }

    /// Deletes abandoned scratch files, and tells whether any others are there.
    pub fn sweep_scratch(&self) -> Result<bool, Error> {
        let mut in_use = false;
        for path in children(&self.dir.join(SCRATCH))? {
            match age(&path) {
                Some(age) if age >= ABANDONED_AFTER => delete(&path)?,
                age => in_use |= age.is_some(),
            }
        }
        Ok(in_use)
    }

    /// Replaces a file durably and in one step.
    pub fn write_json(&self, path: &Path, content: &impl Serialize) -> Result<(), Error> {
        let mut file = self.scratch_file()?;
        file.write_all(&serde_json::to_vec(content).on_disk(path)?).on_disk(path)?;
        file.as_file().sync_all().on_disk(path)?;
        file.persist(path).on_disk(path)?;
        path.parent().map_or(Ok(()), sync)
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let Some(json) = if_present(fs::read(path)).on_disk(path)? else { return Ok(None) };
    let damaged = |error: serde_json::Error| Error::BadRecord { path: path.into(), why: error.to_string() };
    serde_json::from_slice(&json).map(Some).map_err(damaged)
}

pub(crate) fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(crate) fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

pub(crate) fn children(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = if_present(fs::read_dir(dir)).on_disk(dir)?;
    entries.into_iter().flatten().map(|entry| Ok(entry.on_disk(dir)?.path())).collect()
}

/// The digest that a file is named after.
pub(crate) fn digest_of(path: &Path) -> Option<crate::Digest> {
    crate::Digest::from_hex(path.file_name()?.to_str()?)
}

pub(crate) fn delete(path: &Path) -> Result<(), Error> {
    if_present(fs::remove_file(path)).map(drop).on_disk(path)
}

pub(crate) fn sync(dir: &Path) -> Result<(), Error> {
    File::open(dir).and_then(|dir| dir.sync_all()).on_disk(dir)
}

/// How long ago a file was modified.
pub(crate) fn age(path: &Path) -> Option<Duration> {
    Some(fs::metadata(path).ok()?.modified().ok()?.elapsed().unwrap_or_default())
}

pub(crate) fn now_us() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}
