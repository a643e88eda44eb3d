//! Takes the tars that an attached job's tasks return, and unpacks each when its task has succeeded.

use std::io::{self, Seek, Write};
use std::path::Path;

use kaon_image::bundle::ReturnedFiles;
use kaon_schema::{Chunk, Outcome, Report, limits};
use rustc_hash::FxHashMap;
use tempfile::SpooledTempFile;

pub(super) struct ReturnReceiver {
    files: ReturnedFiles,
    /// By index, each with its attempt.
    tars: FxHashMap<u64, (u32, io::Result<SpooledTempFile>)>,
}

impl ReturnReceiver {
    pub fn new(dir: &Path) -> io::Result<Self> {
        Ok(Self { files: ReturnedFiles::new(dir)?, tars: FxHashMap::default() })
    }

    pub fn on_chunk(&mut self, chunk: &Chunk) {
        if chunk.offset == 0 {
            // The files' own disk must have room for them, and the temporary directory may not.
            let tar = tempfile::spooled_tempfile_in(limits::PIECE_BYTES, self.files.dir());
            self.tars.insert(chunk.index, (chunk.attempt, Ok(tar)));
        }
        if let Some((_, held)) = self.tars.get_mut(&chunk.index)
            && let Ok(tar) = held
            && let Err(error) = tar.write_all(&chunk.bytes)
        {
            *held = Err(error);
        }
    }

    /// A task whose files can't be put in place has failed.
    pub fn on_result(&mut self, report: &mut Report) {
        let tar = self.tars.remove(&report.index).filter(|(attempt, _)| *attempt == report.attempt);
        if !report.succeeded() {
            return;
        }
        let unpack = || -> Result<_, Box<dyn std::error::Error>> {
            let mut tar = tar.ok_or("its files: its agent sent none")?.1?;
            tar.rewind()?;
            Ok(self.files.add(report.index, tar)?)
        };
        if let Err(error) = unpack() {
            (report.outcome, report.message) = (Outcome::BadFile, format!("can't return {error}"));
        }
    }
}
