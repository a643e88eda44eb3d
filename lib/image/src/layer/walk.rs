//! Walks a plain tar within the limits.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Seek, SeekFrom};

use super::pax::{self, PaxRecords};
use super::{EntryBudget, FileContent, LayerChange};
use crate::compression::BUFFER_BYTES;
use crate::error::PartError;
use crate::{ImageFault, limits};

const BLOCK_BYTES: u64 = 512;

/// Reads `plain` to its end, since a diff_id covers the padding too.
pub(crate) fn walk(
    plain: impl Read,
    visit: &mut dyn FnMut(LayerChange, FileContent<'_>) -> Result<(), PartError>,
) -> Result<(), PartError> {
    let meter = ByteMeter::default();
    let mut archive = tar::Archive::new(Metered { source: plain, meter: &meter });
    let mut entries = archive.entries().map_err(ImageFault::of_decoder)?;
    let (mut budget, mut buffer) = (EntryBudget::default(), vec![0; BUFFER_BYTES]);
    loop {
        let start = meter.position.get();
        let (entry, headers) = meter.record(|| entries.next().transpose());
        // Some builders end the tar right after the last file's bytes, and Docker takes that.
        if entry.is_err() && headers.is_empty() && !start.is_multiple_of(BLOCK_BYTES) {
            break;
        }
        let Some(mut entry) = entry.map_err(ImageFault::of_decoder)? else { break };
        limits::BYTES.check(entry.size())?;
        if !entry.header().entry_type().is_pax_global_extensions() {
            let own = entry.raw_header_position().saturating_sub(start) as usize;
            let padding = (start.next_multiple_of(BLOCK_BYTES) - start) as usize;
            let records = PaxRecords::among(headers.get(padding..own).unwrap_or_default())?;
            let name = records.get("GNU.sparse.name").or(records.get("path"));
            let name = name.map_or_else(|| entry.path_bytes().into_owned(), Vec::from);
            let target = records.get("linkpath").map(Vec::from).or(entry.link_name_bytes().map(Vec::from));
            let header = entry.header().clone();
            let size = records.get("size").filter(|_| !header.entry_type().is_gnu_sparse());
            if size.is_some_and(|size| pax::number(size) != Some(entry.size())) {
                return Err(ImageFault::in_entry(&name, "its size is in doubt").into());
            }
            let content = FileContent::new(&mut entry, &records, &mut buffer)
                .ok_or_else(|| ImageFault::in_entry(&name, "its map of holes is not valid"))?;
            if let Some(change) =
                LayerChange::parse(&header, &name, &target.unwrap_or_default(), content.bytes, &records)?
            {
                budget.charge(&change)?;
                visit(change, content)?;
            }
        }
        // Otherwise what is left would count as the next entry's headers.
        io::copy(&mut entry, &mut io::sink()).map_err(ImageFault::of_decoder)?;
    }
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(ImageFault::of_decoder)?;
    Ok(())
}

/// Limits what the tar crate reads. Otherwise it would load a long name or PAX records of any size into memory.
#[derive(Default)]
pub(crate) struct ByteMeter {
    position: Cell<u64>,
    headers: RefCell<Option<Vec<u8>>>,
}

impl ByteMeter {
    /// Gives the bytes that `next` has read, and fails its reads beyond the limit on headers.
    pub fn record<T>(&self, next: impl FnOnce() -> T) -> (T, Vec<u8>) {
        self.headers.replace(Some(Vec::new()));
        (next(), self.headers.take().unwrap_or_default())
    }
}

pub(crate) struct Metered<'a, R> {
    pub source: R,
    pub meter: &'a ByteMeter,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.meter.position.update(|position| position + count as u64);
        limits::BYTES.check(self.meter.position.get()).map_err(io::Error::other)?;
        if let Some(headers) = &mut *self.meter.headers.borrow_mut() {
            limits::HEADER_BYTES.check(headers.len() + count).map_err(io::Error::other)?;
            headers.extend_from_slice(&buffer[..count]);
        }
        Ok(count)
    }
}

impl<R: Seek> Seek for Metered<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.source.seek(to)
    }
}
