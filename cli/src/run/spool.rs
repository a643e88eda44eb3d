//! Holds output that can't be printed yet: in memory up to a budget, and beyond it in one unlinked file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::FallocateFlags;

use crate::failure::Failure;

const MEMORY_BYTES: usize = 16 << 20;
const READ_BYTES: u64 = 256 << 10;

/// One stream of one task. What is in the file comes after what is in memory.
#[derive(Default)]
pub struct Held {
    memory: Vec<u8>,
    spilled: Vec<Range<u64>>,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Spool {
    memory_bytes: usize,
    file: Option<File>,
    file_end: u64,
    /// What is in the file and still wanted.
    file_bytes: u64,
}

impl Spool {
    pub fn append(&mut self, held: &mut Held, bytes: &[u8]) -> Result<(), Failure> {
        held.bytes += bytes.len() as u64;
        if bytes.is_empty() || (held.spilled.is_empty() && self.memory_bytes + bytes.len() <= MEMORY_BYTES) {
            self.memory_bytes += bytes.len();
            held.memory.extend_from_slice(bytes);
            return Ok(());
        }
        let file = match &mut self.file {
            Some(file) => file,
            unmade => unmade.insert(tempfile::tempfile().map_err(failed)?),
        };
        file.write_all_at(bytes, self.file_end).map_err(failed)?;
        let written = self.file_end..self.file_end + bytes.len() as u64;
        (self.file_end, self.file_bytes) = (written.end, self.file_bytes + bytes.len() as u64);
        match held.spilled.last_mut() {
            Some(last) if last.end == written.start => last.end = written.end,
            _ => held.spilled.push(written),
        }
        Ok(())
    }

    /// Gives `take` all of it, in pieces, and frees it.
    pub fn drain(
        &mut self,
        held: Held,
        mut take: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        take(&held.memory)?;
        let mut piece = Vec::new();
        for (file, range) in self.file.iter().cycle().zip(&held.spilled) {
            for start in range.clone().step_by(READ_BYTES as usize) {
                piece.resize(READ_BYTES.min(range.end - start) as usize, 0);
                file.read_exact_at(&mut piece, start).map_err(failed)?;
                take(&piece)?;
            }
        }
        self.discard(held);
        Ok(())
    }

    pub fn discard(&mut self, held: Held) {
        self.memory_bytes -= held.memory.len();
        for (file, range) in self.file.iter().cycle().zip(held.spilled) {
            let (punch, length) =
                (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range.end - range.start);
            // Where the file system can't, the space is used again once nothing is held.
            let _ = rustix::fs::fallocate(file, punch, range.start, length);
            self.file_bytes -= length;
        }
        if self.file_bytes == 0 {
            self.file_end = 0;
        }
    }
}

fn failed(error: io::Error) -> Failure {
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
            let mut spool = Spool { memory_bytes: MEMORY_BYTES - 150, ..Spool::default() };
            let (mut held, mut wanted): ([Held; 3], [Vec<u8>; 3]) = Default::default();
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
            prop_assert_eq!((spool.memory_bytes, spool.file_end), (MEMORY_BYTES - 150, 0));
        }
    }
}
