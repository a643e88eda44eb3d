//! Where output goes: appending it to segments, checking it when it is read, and deleting the oldest.

mod in_files;
mod in_rows;

use std::collections::{BTreeMap, BTreeSet};

use kaon_schema::{JobId, limits};

pub use self::in_files::DirectorySegmentStore;
pub use self::in_rows::RowSegmentStore;
use super::rows::Extent;
use super::{SegmentStore, StoreError};

/// What every segment starts with. The last byte is the format's version.
const HEADER: &[u8] = b"kaonout\x01";
const MOST_SEGMENT_BYTES: u64 = 64 << 20;

#[derive(Default)]
struct Segment {
    bytes: u64,
    jobs: BTreeSet<JobId>,
}

pub(super) struct OutputLog {
    segment_store: Box<dyn SegmentStore>,
    most_bytes: u64,
    segments: BTreeMap<u64, Segment>,
    /// The segment that grows. Each start has a new one, so nothing follows what a crash cut short.
    open: u64,
    /// What the commit under way adds to it, and the jobs that are new to it.
    added: Vec<u8>,
    pub newcomers: BTreeSet<JobId>,
}

impl OutputLog {
    /// `uses` are the segments that jobs refer to.
    pub fn open(
        mut segment_store: Box<dyn SegmentStore>,
        most_bytes: u64,
        uses: &[(JobId, u64)],
    ) -> Result<Self, StoreError> {
        let listed = segment_store
            .list()?
            .into_iter()
            .map(|(number, bytes)| (number, Segment { bytes, ..Segment::default() }));
        let mut segments: BTreeMap<_, _> = listed.collect();
        uses.iter()
            .for_each(|&(job, number)| _ = segments.entry(number).and_modify(|it| _ = it.jobs.insert(job)));
        let last = segments.keys().copied().chain(uses.iter().map(|&(_, number)| number)).max().unwrap_or(0);
        let mut output = Self {
            segment_store,
            most_bytes,
            segments,
            open: last.saturating_add(1),
            added: Vec::new(),
            newcomers: BTreeSet::new(),
        };
        output.on_committed(&[]);
        Ok(output)
    }

    pub fn open_segment(&self) -> u64 {
        self.open
    }

    pub fn add(&mut self, job: JobId, bytes: &[u8]) -> Option<Extent> {
        if bytes.is_empty() {
            return None;
        }
        let segment = self.segments.get(&self.open);
        if segment.is_none() && self.added.is_empty() {
            self.added.extend(HEADER);
        }
        self.newcomers.extend(segment.is_none_or(|it| !it.jobs.contains(&job)).then_some(job));
        let offset = self.size() + self.added.len() as u64;
        self.added.extend_from_slice(bytes);
        Some(Extent {
            segment: self.open,
            offset,
            bytes: bytes.len() as u32,
            checksum: crc32fast::hash(bytes),
        })
    }

    /// Makes what was added durable, ahead of the rows that refer to it.
    pub fn write(&mut self) -> Result<(), StoreError> {
        if self.added.is_empty() {
            Ok(())
        } else {
            self.segment_store.write(self.open, self.size(), &self.added)
        }
    }

    /// The same commit comes again, and its output goes to the same place.
    pub fn on_failed(&mut self) {
        (self.added, self.newcomers) = Default::default();
    }

    /// Deletes the segments that no job needs, and the oldest beyond the limit.
    pub fn on_committed(&mut self, forgotten: &[JobId]) {
        if !self.added.is_empty() {
            let segment = self.segments.entry(self.open).or_default();
            segment.bytes += std::mem::take(&mut self.added).len() as u64;
            segment.jobs.append(&mut self.newcomers);
            self.open += u64::from(segment.bytes >= MOST_SEGMENT_BYTES.min(self.most_bytes / 8));
        }
        let mut total: u64 = self.segments.values().map(|segment| segment.bytes).sum();
        self.segments.retain(|&number, segment| {
            forgotten.iter().for_each(|job| _ = segment.jobs.remove(job));
            let stays = !segment.jobs.is_empty() && total <= self.most_bytes;
            if !stays {
                total -= segment.bytes;
                self.open += u64::from(number == self.open);
                self.segment_store.remove(number);
            }
            stays
        });
    }

    /// The bytes, or why they are lost. The outer error says that they can't be read just now.
    pub fn read(&mut self, extent: Extent) -> Result<Result<Vec<u8>, String>, StoreError> {
        match self.read_checked(extent) {
            Err(error) if error.is_passing => Err(error),
            other => Ok(other.map_err(|error| error.to_string())),
        }
    }

    fn read_checked(
        &mut self,
        Extent { segment, offset, bytes, checksum }: Extent,
    ) -> Result<Vec<u8>, StoreError> {
        let name = self.segment_store.name(segment);
        let fault = |what: &str| Err(StoreError::new(format!("{name} {what}")));
        if !self.segments.contains_key(&segment) {
            return fault(
                "is gone: either it was the oldest beyond the master's --keep-output, or someone deleted it",
            );
        }
        if self.segment_store.read(segment, 0, HEADER.len())? != HEADER {
            return fault("is damaged at its start, or is from a newer kaon");
        }
        match self.segment_store.read(segment, offset, (bytes as usize).min(limits::FRAME_BYTES))? {
            found if crc32fast::hash(&found) == checksum => Ok(found),
            _ => fault(&format!("is damaged, in the {bytes} bytes from {offset}")),
        }
    }

    fn size(&self) -> u64 {
        self.segments.get(&self.open).map_or(0, |segment| segment.bytes)
    }
}
