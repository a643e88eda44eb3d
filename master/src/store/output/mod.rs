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
const MAX_SEGMENT_BYTES: u64 = 64 << 20;

#[derive(Default)]
struct Segment {
    bytes: u64,
    jobs: BTreeSet<JobId>,
}

pub(super) struct OutputLog {
    segment_store: Box<dyn SegmentStore>,
    max_bytes: u64,
    segments: BTreeMap<u64, Segment>,
    /// The segment that grows. Each start has a new one, so nothing follows what a crash cut short.
    open: u64,
    /// What the commit under way adds to it, and the jobs that are new to it.
    added: Vec<u8>,
    pub new_jobs: BTreeSet<JobId>,
}

impl OutputLog {
    /// `uses` are the segments that jobs refer to.
    pub fn open(
        mut segment_store: Box<dyn SegmentStore>,
        max_bytes: u64,
        uses: &[(JobId, u64)],
    ) -> Result<Self, StoreError> {
        let listed = segment_store
            .list()?
            .into_iter()
            .map(|(number, bytes)| (number, Segment { bytes, ..Segment::default() }));
        let mut segments: BTreeMap<_, _> = listed.collect();
        for (job, number) in uses {
            if let Some(segment) = segments.get_mut(number) {
                segment.jobs.insert(*job);
            }
        }
        let last = segments.keys().copied().chain(uses.iter().map(|&(_, number)| number)).max().unwrap_or(0);
        let mut output = Self {
            segment_store,
            max_bytes,
            segments,
            open: last.saturating_add(1),
            added: Vec::new(),
            new_jobs: BTreeSet::new(),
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
        if segment.is_none_or(|it| !it.jobs.contains(&job)) {
            self.new_jobs.insert(job);
        }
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

    /// The failed commit will be retried, and its output goes to the same place.
    pub fn on_failed(&mut self) {
        self.added = Vec::new();
        self.new_jobs.clear();
    }

    /// Deletes the segments that no job needs, and the oldest beyond the limit.
    pub fn on_committed(&mut self, forgotten: &[JobId]) {
        if !self.added.is_empty() {
            let segment = self.segments.entry(self.open).or_default();
            segment.bytes += std::mem::take(&mut self.added).len() as u64;
            segment.jobs.append(&mut self.new_jobs);
            if segment.bytes >= MAX_SEGMENT_BYTES.min(self.max_bytes / 8) {
                self.open += 1;
            }
        }
        let mut total: u64 = self.segments.values().map(|segment| segment.bytes).sum();
        self.segments.retain(|&number, segment| {
            for job in forgotten {
                segment.jobs.remove(job);
            }
            let is_kept = !segment.jobs.is_empty() && total <= self.max_bytes;
            if !is_kept {
                total -= segment.bytes;
                if number == self.open {
                    self.open += 1;
                }
                self.segment_store.remove(number);
            }
            is_kept
        });
    }

    /// The bytes, or why they are lost. The outer error says that they can't be read just now.
    pub fn read(&mut self, extent: Extent) -> Result<Result<Vec<u8>, String>, StoreError> {
        match self.read_checked(extent) {
            Err(error) if error.is_transient => Err(error),
            other => Ok(other.map_err(|error| error.to_string())),
        }
    }

    fn read_checked(
        &mut self,
        Extent { segment, offset, bytes, checksum }: Extent,
    ) -> Result<Vec<u8>, StoreError> {
        let name = self.segment_store.name(segment);
        let describe = |what: &str| Err(StoreError::new(format!("{name} {what}")));
        if !self.segments.contains_key(&segment) {
            return describe(
                "is gone: either it was the oldest beyond the master's --keep-output, or someone deleted it",
            );
        }
        if self.segment_store.read(segment, 0, HEADER.len())? != HEADER {
            return describe("is damaged at its start, or is from a newer kaon");
        }
        match self.segment_store.read(segment, offset, (bytes as usize).min(limits::FRAME_BYTES))? {
            found if crc32fast::hash(&found) == checksum => Ok(found),
            _ => describe(&format!("is damaged, in the {bytes} bytes from {offset}")),
        }
    }

    fn size(&self) -> u64 {
        self.segments.get(&self.open).map_or(0, |segment| segment.bytes)
    }
}
