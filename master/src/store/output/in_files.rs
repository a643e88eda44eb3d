//! Segments of output as files in a directory.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;

use crate::store::{SegmentStore, StoreError};

/// A [`SegmentStore`] of files named `00000001.out` and so on.
pub struct DirectorySegmentStore(pub PathBuf);

impl DirectorySegmentStore {
    fn path(&self, segment: u64) -> PathBuf {
        self.0.join(format!("{segment:08}.out"))
    }

    fn describe(&self, segment: u64, error: io::Error) -> StoreError {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => StoreError::new(format!("{} is cut short", self.name(segment))),
            _ => StoreError::new(format!("{}: {error}", self.name(segment))),
        }
    }
}

impl SegmentStore for DirectorySegmentStore {
    fn name(&self, segment: u64) -> String {
        self.path(segment).display().to_string()
    }

    fn list(&mut self) -> Result<Vec<(u64, u64)>, StoreError> {
        let list = || -> io::Result<_> {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            if let Some(parent) = self.0.parent() {
                File::open(parent)?.sync_all()?;
            }
            let mut segments = Vec::new();
            for file in fs::read_dir(&self.0)? {
                let file = file?;
                if let Some(number) =
                    file.file_name().to_str().and_then(|name| name.strip_suffix(".out")?.parse().ok())
                {
                    segments.push((number, file.metadata()?.len()));
                }
            }
            Ok(segments)
        };
        list().map_err(|error| StoreError::new(format!("{}: {error}", self.0.display())))
    }

    fn write(&mut self, segment: u64, offset: u64, bytes: &[u8]) -> Result<(), StoreError> {
        let write = || {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(self.path(segment))?;
            file.write_all_at(bytes, offset)?;
            file.set_len(offset + bytes.len() as u64)?;
            file.sync_data()?;
            if offset == 0 { File::open(&self.0)?.sync_all() } else { Ok(()) }
        };
        write().map_err(|error| self.describe(segment, error))
    }

    fn read(&mut self, segment: u64, offset: u64, bytes: usize) -> Result<Vec<u8>, StoreError> {
        let mut read = vec![0; bytes];
        let file = File::open(self.path(segment));
        file.and_then(|file| file.read_exact_at(&mut read, offset))
            .map_err(|error| self.describe(segment, error))?;
        Ok(read)
    }

    fn remove(&mut self, segment: u64) {
        if let Err(error) = fs::remove_file(self.path(segment)) {
            tracing::warn!("can't delete {}", self.describe(segment, error));
        }
    }
}
