//! A value in this process.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::FileExt;

use kaon_runtime::shm::FileMapping;

/// A smaller value is copied. That is faster than mapping it, and a process may only have 65,530 mappings.
pub(crate) const MAPPED_BYTES: usize = 256 << 10;

enum Backing {
    Heap(Vec<u8>),
    Mapped(FileMapping),
}

/// The bytes of a value. A large one on this host is mapped copy-on-write, so it costs nothing until it is read, and no
/// other reader sees a change to it. The mapping stays valid when the pool has ended.
pub struct ValueBytes(Backing);

impl ValueBytes {
    /// Zeros, in pages that the kernel makes as they are first written.
    pub(crate) fn zeroed(size: usize) -> io::Result<Self> {
        if size < MAPPED_BYTES {
            return Ok(vec![0; size].into());
        }
        FileMapping::anonymous(size).map(|mapping| Self(Backing::Mapped(mapping)))
    }

    /// A copy of the parts, joined.
    pub(crate) fn joined(parts: &[&[u8]]) -> io::Result<Self> {
        let mut whole = Self::zeroed(parts.iter().map(|part| part.len()).sum())?;
        let mut offset = 0;
        for part in parts {
            whole[offset..][..part.len()].copy_from_slice(part);
            offset += part.len();
        }
        Ok(whole)
    }
}

impl From<Vec<u8>> for ValueBytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Backing::Heap(bytes))
    }
}

impl Deref for ValueBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Backing::Heap(bytes) => bytes,
            Backing::Mapped(mapping) => mapping.bytes(),
        }
    }
}

impl DerefMut for ValueBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Backing::Heap(bytes) => bytes,
            Backing::Mapped(mapping) => mapping.bytes_mut(),
        }
    }
}

impl AsRef<[u8]> for ValueBytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl std::fmt::Debug for ValueBytes {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("ValueBytes").field("len", &self.len()).finish()
    }
}

/// A store's file, opened for reading. The store leaves the file alone as long as this, or a mapping of it, lives.
pub(crate) struct ValueFileReader {
    pub file: File,
    pub size: usize,
}

impl ValueFileReader {
    pub fn read(&self) -> io::Result<ValueBytes> {
        if self.size >= MAPPED_BYTES {
            return Ok(ValueBytes(Backing::Mapped(FileMapping::private(&self.file, self.size)?)));
        }
        let mut bytes = vec![0; self.size];
        self.file.read_exact_at(&mut bytes, 0)?;
        Ok(bytes.into())
    }
}
