//! A versioned data directory, with its lock and its small files. The blob store and the image cache are built on it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;
use crate::error::{BlobError, WithPath};

/// The version of the layouts that this build writes.
const FORMAT: u32 = 1;
/// Holds files that are being written, so that a crash leaves them in one place.
const SCRATCH: &str = "scratch";
/// After this long without a write, unfinished work counts as abandoned.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// A directory that several threads and processes may share.
#[derive(Clone, Debug)]
pub struct DataDir {
    /// Where it is, or will be.
    pub path: PathBuf,
}

/// A file on which a flock is held.
#[derive(Debug)]
pub struct Lock(pub File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread has forked shares the descriptor.
        let _ = self.0.unlock();
    }
}

impl DataDir {
    /// Whether anything was ever written here. Fails if a newer kaon wrote it.
    pub fn exists(&self) -> Result<bool, BlobError> {
        let path = self.path.join("version");
        match read_json(&path)? {
            Some(found) if found > FORMAT => Err(BlobError::NewerFormat { path, found, known: FORMAT }),
            found => Ok(found.is_some()),
        }
    }

    /// Makes the directory and its subdirectories, unless they are there.
    pub fn create(&self, subdirs: &[&str]) -> Result<(), BlobError> {
        let existed = self.exists()?;
        for dir in subdirs.iter().chain(&[SCRATCH]).map(|subdir| self.path.join(subdir)) {
            DirBuilder::new().recursive(true).mode(0o700).create(&dir).with_path(&dir)?;
        }
        if !existed {
            self.write_json(&self.path.join("version"), &FORMAT)?;
            sync(&self.path.join(".."))?;
        }
        Ok(())
    }

    /// Locks the directory, waiting for other threads and processes.
    pub fn lock(&self) -> Result<Lock, BlobError> {
        let path = self.path.join("lock");
        let file = File::create(&path).with_path(&path)?;
        uninterrupted(|| file.lock()).with_path(&path)?;
        Ok(Lock(file))
    }

    /// Locks the directory, unless nothing was ever written there.
    pub fn lock_if_exists(&self) -> Result<Option<Lock>, BlobError> {
        if self.exists()? { self.lock().map(Some) } else { Ok(None) }
    }

    /// The paths in a subdirectory.
    pub fn list(&self, subdir: &str) -> Result<Vec<PathBuf>, BlobError> {
        children(&self.path.join(subdir))
    }

    /// A temporary file on the same file system.
    pub(crate) fn scratch_file(&self) -> Result<tempfile::NamedTempFile, BlobError> {
        let dir = self.path.join(SCRATCH);
        tempfile::NamedTempFile::new_in(&dir).with_path(&dir)
    }

    /// Deletes abandoned scratch files, and tells whether any others are there.
    pub fn sweep_scratch(&self) -> Result<bool, BlobError> {
        let mut in_use = false;
        for path in self.list(SCRATCH)? {
            match age(&path) {
                Some(age) if age >= ABANDONED_AFTER => delete(&path)?,
                age => in_use |= age.is_some(),
            }
        }
        Ok(in_use)
    }

    /// Replaces a file durably and in one step.
    pub fn write_json(&self, path: &Path, content: &impl Serialize) -> Result<(), BlobError> {
        let mut file = self.scratch_file()?;
        file.write_all(&serde_json::to_vec(content).with_path(path)?).with_path(path)?;
        file.as_file().sync_all().with_path(path)?;
        file.persist(path).with_path(path)?;
        path.parent().map_or(Ok(()), sync)
    }
}

/// Reads a JSON file, if it exists.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, BlobError> {
    let Some(json) = if_present(fs::read(path)).with_path(path)? else { return Ok(None) };
    let damaged =
        |error: serde_json::Error| BlobError::BadRecord { path: path.into(), why: error.to_string() };
    serde_json::from_slice(&json).map(Some).map_err(damaged)
}

/// Turns "not found" into `None`.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Repeats a call that a signal interrupted.
pub fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

/// The paths in a directory. A missing directory is empty.
pub fn children(dir: &Path) -> Result<Vec<PathBuf>, BlobError> {
    let entries = if_present(fs::read_dir(dir)).with_path(dir)?;
    entries.into_iter().flatten().map(|entry| Ok(entry.with_path(dir)?.path())).collect()
}

/// The digest that a file is named after.
pub fn digest_of(path: &Path) -> Option<Digest> {
    Digest::from_hex(path.file_name()?.to_str()?)
}

/// Deletes a file, if it exists.
pub fn delete(path: &Path) -> Result<(), BlobError> {
    if_present(fs::remove_file(path)).map(drop).with_path(path)
}

/// Makes a directory's entries durable.
pub fn sync(dir: &Path) -> Result<(), BlobError> {
    File::open(dir).and_then(|dir| dir.sync_all()).with_path(dir)
}

/// How long ago a file was modified.
pub fn age(path: &Path) -> Option<Duration> {
    Some(fs::metadata(path).ok()?.modified().ok()?.elapsed().unwrap_or_default())
}

/// Microseconds since the Unix epoch.
pub fn now_us() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}
