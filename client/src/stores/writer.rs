//! Copies a value into a store's file.
//!
//! A store uses its files again. Copying through a mapping that is still there from the last time is three times as fast
//! as `write`, so a writer keeps its mappings. They keep no pages that the store has given back.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use kaon_runtime::shm::FileMapping;
use kaon_schema::message::ValueFile;

use super::bytes::MAPPED_BYTES;

const KEPT_MAPPINGS: usize = 512;

/// The latest is last.
#[derive(Default)]
pub(super) struct KeptMappings(VecDeque<(FileIdentity, FileMapping)>);

/// A device and an inode. A mapping keeps its inode, so no other file can get the same number meanwhile.
type FileIdentity = (u64, u64);

enum WriteTarget<'a> {
    Mapping(&'a mut [u8]),
    File(File),
}

/// Takes a value's bytes in order.
pub(crate) struct ValueWriter<'a> {
    target: WriteTarget<'a>,
    written: usize,
    size: usize,
}

impl<'a> ValueWriter<'a> {
    pub(super) fn new(file: File, head: ValueFile, kept: &'a mut KeptMappings) -> io::Result<Self> {
        let size = head.size as usize;
        let target = if head.is_in_memory && size >= MAPPED_BYTES {
            WriteTarget::Mapping(kept.of(&file)?.bytes_mut())
        } else {
            WriteTarget::File(file)
        };
        Ok(Self { target, written: 0, size })
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let range = self.written..self.written + bytes.len();
        match &mut self.target {
            _ if range.end > self.size => return Err(io::ErrorKind::FileTooLarge.into()),
            WriteTarget::Mapping(whole) => {
                whole.get_mut(range.clone()).ok_or(io::ErrorKind::FileTooLarge)?.copy_from_slice(bytes)
            }
            WriteTarget::File(file) => file.write_all_at(bytes, range.start as u64)?,
        }
        self.written = range.end;
        Ok(())
    }

    /// Starts over, for a value whose first source has failed midway.
    pub fn rewind(&mut self) {
        self.written = 0;
    }

    pub(super) fn is_complete(&self) -> bool {
        self.written == self.size
    }
}

impl KeptMappings {
    fn of(&mut self, file: &File) -> io::Result<&mut FileMapping> {
        let found = file.metadata()?;
        let identity = (found.dev(), found.ino());
        let place = self.0.iter().rposition(|(it, _)| *it == identity);
        let kept = match place.and_then(|place| self.0.remove(place)) {
            Some(kept) => kept,
            None => (identity, FileMapping::shared(file, found.len() as usize)?),
        };
        if self.0.len() >= KEPT_MAPPINGS {
            self.0.pop_front();
        }
        self.0.push_back(kept);
        Ok(&mut self.0.back_mut().expect("one was just added").1)
    }
}
