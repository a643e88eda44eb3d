//! Mappings of the files that hold values.

use std::io;
use std::os::fd::AsFd;
use std::ptr::NonNull;

use rustix::mm::{Advice, MapFlags, ProtFlags};

/// The first bytes of a file, mapped for reading and writing. It holds no descriptor, and keeps the file open all the same,
/// with any lock that is on it.
///
/// An agent's store changes a file only while nobody has it for reading, and only through the one writer that it names.
pub struct FileMapping {
    start: NonNull<u8>,
    length: usize,
}

#[allow(unsafe_code)]
// SAFETY: it owns its mapping, and gives the bytes out by the usual rules of borrowing.
unsafe impl Send for FileMapping {}
#[allow(unsafe_code)]
// SAFETY: as above.
unsafe impl Sync for FileMapping {}

impl FileMapping {
    /// Copy-on-write: a page is copied when it is first written, and the file stays as it is.
    pub fn private(file: impl AsFd, length: usize) -> io::Result<Self> {
        Self::new(file, length, MapFlags::PRIVATE | MapFlags::NORESERVE)
    }

    /// For the file's writer. All pages are mapped at once, which takes half as long as a fault for each.
    pub fn shared(file: impl AsFd, length: usize) -> io::Result<Self> {
        Self::new(file, length, MapFlags::SHARED | MapFlags::POPULATE)
    }

    /// Zeros that belong to no file, for a value from another host. Huge pages make filling them several times as fast.
    #[allow(unsafe_code)]
    pub fn anonymous(length: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no other mapping is replaced. The advice changes no byte.
        let start = unsafe {
            let start = rustix::mm::mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE)?;
            let _ = rustix::mm::madvise(start, length, Advice::LinuxHugepage);
            start
        };
        Ok(Self::at(start, length))
    }

    fn at(start: *mut std::ffi::c_void, length: usize) -> Self {
        Self { start: NonNull::new(start.cast()).expect("the kernel maps nothing at address 0"), length }
    }

    #[allow(unsafe_code)]
    fn new(file: impl AsFd, length: usize, flags: MapFlags) -> io::Result<Self> {
        if u64::try_from(rustix::fs::fstat(&file)?.st_size).is_ok_and(|size| size < length as u64) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no other mapping is replaced.
        let start = unsafe { rustix::mm::mmap(std::ptr::null_mut(), length, access, flags, file, 0) }?;
        Ok(Self::at(start, length))
    }

    /// Its bytes.
    #[allow(unsafe_code)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping has this length for as long as `self` lives, and the file is no shorter.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }

    /// The same, for writing.
    #[allow(unsafe_code)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}

impl Drop for FileMapping {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        // SAFETY: this is its own mapping, and nothing borrows from it any more.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.length) };
    }
}
