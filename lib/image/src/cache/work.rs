//! Directories in which things are made or destroyed. Each is also the lock on that work.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use kaon_blobs::disk::{self, Lock};

use crate::ImageError;
use crate::error::OnDisk;

/// An empty directory that is the holder's alone, and is deleted when dropped.
pub(super) struct WorkDir {
    pub dir: PathBuf,
    _lock: Lock,
}

impl WorkDir {
    /// Waits until nobody else has `dir`.
    pub fn take(dir: PathBuf) -> Result<WorkDir, ImageError> {
        loop {
            if let Some(work) = WorkDir::attempt(&dir, |file| file.lock().map(|()| true))? {
                return Ok(work);
            }
        }
    }

    pub fn try_take(dir: &Path) -> Result<Option<WorkDir>, ImageError> {
        WorkDir::attempt(dir, try_exclusive)
    }

    fn attempt(dir: &Path, lock: fn(&File) -> io::Result<bool>) -> Result<Option<WorkDir>, ImageError> {
        match fs::create_dir(dir) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && !dir.is_symlink() => {}
            outcome => outcome.on_disk(dir)?,
        }
        let Some(lock) = lock_dir(dir, lock)? else { return Ok(None) };
        // A holder that crashed has left its drafts.
        for left in disk::children(dir)? {
            if left.is_dir() { fs::remove_dir_all(&left).on_disk(&left)? } else { disk::delete(&left)? }
        }
        Ok(Some(WorkDir { dir: dir.into(), _lock: lock }))
    }
}

impl Drop for WorkDir {
    fn drop(&mut self) {
        // What stays is found, and its error reported, by the next collection.
        let _ = fs::remove_dir_all(&self.dir);
    }
}

/// `None` if `dir` is absent, if `lock` gives false, or if the last holder has taken the directory away.
pub(super) fn lock_dir(dir: &Path, lock: fn(&File) -> io::Result<bool>) -> Result<Option<Lock>, ImageError> {
    let Some(file) = disk::if_present(File::open(dir)).on_disk(dir)? else { return Ok(None) };
    if !disk::uninterrupted(|| lock(&file)).on_disk(dir)? {
        return Ok(None);
    }
    let lock = Lock(file);
    let locked = lock.0.metadata().on_disk(dir)?;
    let named = disk::if_present(fs::metadata(dir)).on_disk(dir)?;
    Ok(named.is_some_and(|named| (named.dev(), named.ino()) == (locked.dev(), locked.ino())).then_some(lock))
}

pub(super) fn try_exclusive(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Gives a finished tree its name. After a power cut, that name must not lead to empty files.
pub(super) fn publish(draft: &Path, dir: &Path) -> Result<(), ImageError> {
    // One flush of the file system costs far less than one for each of thousands of files.
    rustix::fs::syncfs(File::open(draft).on_disk(draft)?).on_disk(draft)?;
    fs::rename(draft, dir).on_disk(dir)
}
