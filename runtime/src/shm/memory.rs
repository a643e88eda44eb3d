//! The sealed memory file that holds a pair of rings.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{self, AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::rings::{HEADER_WORDS, Words};
use crate::saved::{As, Descriptor};

/// 256 KiB for each ring.
const WORDS: usize = HEADER_WORDS + 2 * (32 << 10);
const BYTES: usize = WORDS * size_of::<u64>();

/// One mapping of the file. Other processes write to it at any time, so it is only ever seen as atomics.
pub struct SharedMemory {
    words: NonNull<[AtomicU64; WORDS]>,
    /// Only a mapping that has its file can be [saved](crate::saved).
    file: Option<Arc<OwnedFd>>,
}

#[allow(unsafe_code)]
// SAFETY: it owns its mapping, which holds only atomics.
unsafe impl Send for SharedMemory {}

impl SharedMemory {
    /// Makes a file of zeros. Its pages count against whichever process first writes them.
    pub fn new_file() -> io::Result<OwnedFd> {
        let file = rustix::fs::memfd_create("kaon-rings", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Refuses a file that a peer could shrink, since reading past its end would kill this process.
    #[allow(unsafe_code)]
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let is_sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !is_sealed || rustix::fs::fstat(&file)?.st_size != BYTES as i64 {
            return Err(io::Error::other("the rings' memory is not sealed at the right size"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no other mapping is replaced.
        let start =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), BYTES, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self {
            words: NonNull::new(start.cast()).expect("the kernel maps nothing at address 0"),
            file: None,
        })
    }

    /// The same, for a mapping that may have to be saved.
    pub fn map_savable(file: Arc<OwnedFd>) -> io::Result<Self> {
        let mut memory = Self::map(&file)?;
        memory.file = Some(file);
        Ok(memory)
    }

    #[inline]
    #[allow(unsafe_code)]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the mapping is page-aligned, has this size for as long as `self` lives, and any bits are an atomic.
        unsafe { &self.words.as_ref()[at] }
    }
}

impl Words for SharedMemory {
    #[inline]
    fn count(&self) -> usize {
        WORDS
    }

    #[inline]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    #[inline]
    fn swap(&self, at: usize, value: u64) -> u64 {
        self.word(at).swap(value, Ordering::AcqRel)
    }

    #[inline]
    fn compare_exchange(&self, at: usize, old: u64, new: u64) -> Result<u64, u64> {
        self.word(at).compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire)
    }

    #[inline]
    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }
}

impl Serialize for SharedMemory {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let file =
            self.file.as_ref().ok_or_else(|| serde::ser::Error::custom("the rings' file was not kept"))?;
        As::<Descriptor>::serialize(file, out)
    }
}

impl<'de> Deserialize<'de> for SharedMemory {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::map_savable(As::<Descriptor>::deserialize(input)?).map_err(serde::de::Error::custom)
    }
}

impl Drop for SharedMemory {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows from it any more.
        let _ = unsafe { rustix::mm::munmap(self.words.as_ptr().cast(), BYTES) };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::{CalleeEnd, CallerEnd, RingMonitor};
    use super::*;

    #[derive(Debug, PartialEq)]
    struct NumberedCall(u64, Vec<u8>);

    impl AsRef<[u8]> for NumberedCall {
        fn as_ref(&self) -> &[u8] {
            &self.1
        }
    }

    fn ends() -> (CallerEnd<NumberedCall>, CalleeEnd, SharedMemory) {
        let file = SharedMemory::new_file().unwrap();
        let map = || SharedMemory::map(&file).unwrap();
        (CallerEnd::new(map()), CalleeEnd::new(map()), map())
    }

    #[test]
    fn only_a_sealed_file_of_the_right_size_is_mapped() {
        let unsealed = rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&unsealed, BYTES as u64).unwrap();
        assert!(SharedMemory::map(&unsealed).is_err());
        rustix::fs::ftruncate(&unsealed, 8).unwrap();
        rustix::fs::fcntl_add_seals(&unsealed, SealFlags::SHRINK).unwrap();
        assert!(SharedMemory::map(&unsealed).is_err());
        assert!(rustix::fs::ftruncate(SharedMemory::new_file().unwrap(), 0).is_err());
    }

    #[test]
    fn an_executor_starts_no_call_while_its_answer_might_not_fit() {
        let (mut caller, mut callee, _) = ends();
        for index in 0..20 {
            caller.push(index, NumberedCall(index, Vec::new()));
        }
        caller.publish();
        let (mut input, mut answered) = (Vec::new(), 0);
        while callee.claim(&mut input).unwrap().is_some() {
            callee.answer(0, 0, &[1; 40_000]);
            answered += 1;
        }
        assert!((2..20).contains(&answered) && callee.park());
        assert!(caller.arm(20), "a caller that slept now would never be woken");
        caller.take_answers(|_, _| {}).unwrap();
        assert!(caller.publish());
        assert_eq!(callee.claim(&mut input).unwrap(), Some(answered));
    }

    #[test]
    fn the_monitor_closes_the_ring_only_on_the_call_that_it_saw() {
        let (mut caller, mut callee, memory) = ends();
        let monitor = RingMonitor::new(memory);
        for index in 0..3 {
            caller.push(index, NumberedCall(index, Vec::new()));
        }
        caller.publish();
        assert_eq!(monitor.running(), None);
        let start = |callee: &mut CalleeEnd| {
            callee.claim(&mut Vec::new()).unwrap();
            callee.set_running(0, 5);
            monitor.running().unwrap()
        };
        let first = start(&mut callee);
        callee.answer(0, 0, &[]);
        let second = start(&mut callee);
        assert!(!monitor.close_if_running(first) && monitor.close_if_running(second));
        callee.answer(0, 0, &[]);
        assert_eq!(callee.claim(&mut Vec::new()).unwrap(), None);
        assert_eq!(caller.close(), [NumberedCall(2, Vec::new())]);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn every_call_is_answered_or_taken_back_once(steps in prop::collection::vec((0..8u8, 0..50_000usize), 0..80)) {
            let (mut caller, mut callee, _) = ends();
            let (mut pushed, mut ended, mut input) = (0, Vec::new(), Vec::new());
            for (action, size) in steps {
                match action {
                    0..3 if caller.has_room_for(size) => {
                        let bytes = (0..size as u64).map(|at| (at * 7 + pushed) as u8).collect();
                        caller.push(pushed, NumberedCall(pushed, bytes));
                        pushed += 1;
                    }
                    3..6 => {
                        if let Some(index) = callee.claim(&mut input).unwrap() {
                            callee.answer(1, index, &input);
                        }
                    }
                    6 => ended.extend(caller.take_back()),
                    _ => caller.take_answers(|call, answer| {
                        assert_eq!((answer.kind, answer.run_ns, &answer.bytes), (1, call.0, &call.1));
                        ended.push(call);
                    }).unwrap(),
                }
                caller.publish();
            }
            ended.extend(caller.close());
            caller.take_answers(|call, _| ended.push(call)).unwrap();
            ended.sort_unstable_by_key(|call| call.0);
            prop_assert!(ended.iter().map(|call| call.0).eq(0..pushed));
        }
    }
}
