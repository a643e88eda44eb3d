//! The buffers that a ring's receives share. The kernel takes one only when bytes have come, so an idle connection
//! holds none, and a page is resident only once a message has reached it.

#![allow(unsafe_code)]

use std::io;

use io_uring::IoUring;
use io_uring::types::BufRingEntry;

pub(super) const GROUP: u16 = 0;
/// A power of two.
pub(super) const BUFFERS: u16 = 64;
pub(super) const BUFFER_BYTES: usize = 16 << 10;
const ENTRIES_BYTES: usize = 4096;
const MAPPED_BYTES: usize = ENTRIES_BYTES + BUFFERS as usize * BUFFER_BYTES;
const _: () = assert!(BUFFERS as usize * size_of::<BufRingEntry>() <= ENTRIES_BYTES);

/// A buffer that the kernel has written to and handed over.
#[derive(Debug)]
pub(in crate::shard) struct FilledBuffer {
    id: u16,
    len: usize,
}

pub(super) struct ProvidedBuffers {
    /// The queue of free buffers that the kernel reads, and then the buffers.
    memory: *mut u8,
    tail: u16,
    /// The buffers that the kernel doesn't have.
    taken: Vec<u16>,
}

impl ProvidedBuffers {
    /// # Safety
    ///
    /// The ring must not be entered once the buffers are dropped, and must do its work only when it is entered.
    pub unsafe fn register(ring: &IoUring) -> io::Result<Self> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let memory = unsafe { libc::mmap(std::ptr::null_mut(), MAPPED_BYTES, access, kind, -1, 0) };
        if memory == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let mut buffers = Self { memory: memory.cast(), tail: 0, taken: Vec::from_iter(0..BUFFERS) };
        buffers.give_back();
        // SAFETY: the entries are aligned to a page, and the caller keeps them for as long as the ring is used.
        unsafe { ring.submitter().register_buf_ring_with_flags(memory as u64, BUFFERS, GROUP, 0) }?;
        Ok(buffers)
    }

    /// Notes that a completion has named this buffer.
    pub fn take(&mut self, id: u16, len: usize) -> FilledBuffer {
        assert!(id < BUFFERS && len <= BUFFER_BYTES, "the kernel fills only what it was given");
        self.taken.push(id);
        FilledBuffer { id, len }
    }

    pub fn bytes(&self, buffer: &FilledBuffer) -> &[u8] {
        // SAFETY: `take` checked the range. The kernel writes only while the ring is entered, which takes `&mut` of
        // the owner of both.
        unsafe { std::slice::from_raw_parts(self.address(buffer.id), buffer.len) }
    }

    /// Lets the kernel use every buffer again.
    pub fn give_back(&mut self) {
        let entries = self.memory.cast::<BufRingEntry>();
        while let Some(id) = self.taken.pop() {
            // SAFETY: the index is within the entries, and the kernel reads none beyond the published tail.
            let entry = unsafe { &mut *entries.add(usize::from(self.tail % BUFFERS)) };
            entry.set_addr(self.address(id) as u64);
            entry.set_len(BUFFER_BYTES as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
        }
        // SAFETY: every entry before the tail has been written.
        unsafe { BufRingEntry::publish_tail(entries, self.tail) };
    }

    fn address(&self, id: u16) -> *mut u8 {
        self.memory.wrapping_add(ENTRIES_BYTES + usize::from(id) * BUFFER_BYTES)
    }
}

impl Drop for ProvidedBuffers {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it.
        unsafe { libc::munmap(self.memory.cast(), MAPPED_BYTES) };
    }
}
