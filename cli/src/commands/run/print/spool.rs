//! Holds output that can't be printed yet: in memory up to a budget, and beyond it in one unlinked file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::fs::FallocateFlags;

use crate::failure::Failure;

const MEMORY_BYTES: usize = 16 << 20;
const READ_BYTES: u64 = 256 << 10;

/// One stream of one task. What is in the file comes after what is in memory.
#[derive(Default)]
pub struct SpooledOutput {
    memory: Vec<u8>,
    spilled: Vec<Range<u64>>,
    pub bytes: u64,
}

/// Its clones share one budget and one file.
#[derive(Clone, Default)]
pub struct Spool(Arc<SpoolStorage>);

#[derive(Default)]
struct SpoolStorage {
    memory_bytes: AtomicUsize,
    file: OnceLock<io::Result<File>>,
    usage: Mutex<FileUsage>,
}

#[derive(Clone, Copy, Default)]
struct FileUsage {
    /// Where the next bytes go.
    end: u64,
    /// How many bytes have not been discarded.
    live_bytes: u64,
}

impl Spool {
    /// Takes these bytes, with no copy if there is room in memory.
    pub fn hold(&self, bytes: Vec<u8>) -> Result<SpooledOutput, Failure> {
        let mut held = SpooledOutput::default();
        if self.0.memory_bytes.load(Ordering::Relaxed) + bytes.len() > MEMORY_BYTES {
            return self.append(&mut held, &bytes).map(|()| held);
        }
        self.0.memory_bytes.fetch_add(bytes.len(), Ordering::Relaxed);
        Ok(SpooledOutput { bytes: bytes.len() as u64, memory: bytes, ..held })
    }

    pub fn append(&self, held: &mut SpooledOutput, bytes: &[u8]) -> Result<(), Failure> {
        let (memory_bytes, length) = (&self.0.memory_bytes, bytes.len() as u64);
        held.bytes += length;
        if bytes.is_empty()
            || (held.spilled.is_empty() && memory_bytes.load(Ordering::Relaxed) + bytes.len() <= MEMORY_BYTES)
        {
            memory_bytes.fetch_add(bytes.len(), Ordering::Relaxed);
            held.memory.extend_from_slice(bytes);
            return Ok(());
        }
        let end = {
            let mut usage = self.usage();
            usage.end += length;
            usage.live_bytes += length;
            usage.end
        };
        self.file()?.write_all_at(bytes, end - length).map_err(failed)?;
        match held.spilled.last_mut() {
            Some(last) if last.end == end - length => last.end = end,
            _ => held.spilled.push(end - length..end),
        }
        Ok(())
    }

    /// Gives `take` all of it, in pieces, and frees it.
    pub fn drain(
        &self,
        held: SpooledOutput,
        mut take: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        take(&held.memory)?;
        let mut piece = Vec::new();
        for range in &held.spilled {
            for start in range.clone().step_by(READ_BYTES as usize) {
                piece.resize(READ_BYTES.min(range.end - start) as usize, 0);
                self.file()?.read_exact_at(&mut piece, start).map_err(failed)?;
                take(&piece)?;
            }
        }
        self.discard(held);
        Ok(())
    }

    pub fn discard(&self, held: SpooledOutput) {
        self.0.memory_bytes.fetch_sub(held.memory.len(), Ordering::Relaxed);
        for range in held.spilled {
            let (punch, length) =
                (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range.end - range.start);
            // If the file system can't punch holes, the space is still reused once the file holds nothing.
            let _ = self.file().map(|file| rustix::fs::fallocate(file, punch, range.start, length));
            let mut usage = self.usage();
            usage.live_bytes -= length;
            if usage.live_bytes == 0 {
                usage.end = 0;
            }
        }
    }

    fn file(&self) -> Result<&File, Failure> {
        self.0.file.get_or_init(tempfile::tempfile).as_ref().map_err(failed)
    }

    fn usage(&self) -> MutexGuard<'_, FileUsage> {
        self.0.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn failed(error: impl std::fmt::Display) -> Failure {
    let cause = format!("can't hold the tasks' output in {}: {error}", std::env::temp_dir().display());
    Failure::new(crate::failure::status::TASK_FAILED, cause)
        .hint("set TMPDIR to a directory with room for it")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_stream_comes_back_whole_from_memory_and_file(
            steps in prop::collection::vec((0..3usize, prop::option::weighted(0.8, any::<Vec<u8>>())), 0..30),
        ) {
            let spool = Spool(Arc::new(SpoolStorage { memory_bytes: (MEMORY_BYTES - 150).into(), ..SpoolStorage::default() }));
            let (mut held, mut wanted): ([SpooledOutput; 3], [Vec<u8>; 3]) = Default::default();
            for (stream, bytes) in steps.into_iter().chain((0..3).map(|stream| (stream, None))) {
                if let Some(bytes) = bytes {
                    prop_assert!(spool.append(&mut held[stream], &bytes).is_ok());
                    wanted[stream].extend(bytes);
                    continue;
                }
                let mut drained: Vec<u8> = Vec::new();
                let collect = |piece: &[u8]| {
                    drained.extend(piece);
                    Ok(())
                };
                prop_assert!(spool.drain(std::mem::take(&mut held[stream]), collect).is_ok());
                prop_assert_eq!(drained, std::mem::take(&mut wanted[stream]));
            }
            prop_assert_eq!(spool.0.memory_bytes.load(Ordering::Relaxed), MEMORY_BYTES - 150);
            let usage = *spool.usage();
            prop_assert_eq!((usage.end, usage.live_bytes), (0, 0));
        }
    }
}
