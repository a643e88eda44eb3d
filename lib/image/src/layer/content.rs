//! A file's bytes in a layer, which may have holes.

use std::io::Read;

use super::pax::{PaxRecords, number};
use crate::error::PartError;
use crate::{ImageFault, limits};

pub(crate) struct FileContent<'a> {
    stored: &'a mut dyn Read,
    buffer: &'a mut [u8],
    /// An offset and a length for each run of `stored`.
    extents: Vec<[u64; 2]>,
    is_sparse: bool,
    /// The file's length, with its holes.
    pub bytes: u64,
}

impl<'a> FileContent<'a> {
    /// Reads the map of a sparse file in any of GNU's PAX formats. The tar crate knows only the older format,
    /// and fills its holes with zeros.
    pub(super) fn new<R: Read>(
        entry: &'a mut tar::Entry<'_, R>,
        records: &PaxRecords,
        buffer: &'a mut [u8],
    ) -> Option<FileContent<'a>> {
        let Some(bytes) = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size")) else {
            let (bytes, is_sparse) = (entry.size(), entry.header().entry_type().is_gnu_sparse());
            return Some(FileContent { stored: entry, buffer, extents: vec![[0, bytes]], is_sparse, bytes });
        };
        let map: Option<Vec<u64>> = if records.get("GNU.sparse.major") == Some(b"1") {
            leading_map(entry)
        } else if let Some(map) = records.get("GNU.sparse.map") {
            map.split(|byte| *byte == b',').map(number).collect()
        } else {
            let parts =
                records.with_prefix("GNU.sparse.").filter(|(key, _)| matches!(*key, b"offset" | b"numbytes"));
            parts.map(|(_, value)| number(value)).collect()
        };
        let (map, bytes) = (map?, number(bytes)?);
        let (extents, []) = map.as_chunks::<2>() else { return None };
        let end =
            extents.iter().try_fold(
                0,
                |end, [offset, length]| {
                    if *offset < end { None } else { offset.checked_add(*length) }
                },
            )?;
        (end <= bytes).then(|| FileContent {
            stored: entry,
            buffer,
            extents: extents.into(),
            is_sparse: true,
            bytes,
        })
    }

    /// Calls `write` with each piece that is not a hole, and its offset.
    pub fn copy(self, mut write: impl FnMut(u64, &[u8]) -> Result<(), PartError>) -> Result<(), PartError> {
        for [start, length] in self.extents {
            for done in (0..length).step_by(self.buffer.len()) {
                let count = (length - done).min(self.buffer.len() as u64) as usize;
                let piece = &mut self.buffer[..count];
                self.stored.read_exact(piece).map_err(|error| match error.kind() {
                    std::io::ErrorKind::UnexpectedEof => ImageFault::malformed("the tar ends inside a file"),
                    _ => ImageFault::of_decoder(error),
                })?;
                if !self.is_sparse || piece.iter().any(|byte| *byte != 0) {
                    write(start + done, piece)?;
                }
            }
        }
        Ok(())
    }
}

/// Format 1.0 starts the data with a count of extents and then their numbers, one a line, in whole blocks.
fn leading_map(stored: &mut dyn Read) -> Option<Vec<u64>> {
    let (mut numbers, mut line, mut block) = (Vec::new(), Vec::new(), [0; 512]);
    for _ in 0..limits::HEADER_BYTES.max / 512 {
        stored.read_exact(&mut block).ok()?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(number(&std::mem::take(&mut line))?);
            if numbers[0].checked_mul(2)? == numbers.len() as u64 - 1 {
                return Some(numbers.split_off(1));
            }
        }
    }
    None
}
