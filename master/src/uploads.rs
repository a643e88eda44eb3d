//! The blobs that are on their way in, and how much of the disk each user's may have. The store shares that disk.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use kaon_image::{Blob, Library, Upload};
use kaon_runtime::ConnId;
use kaon_schema::message::{Denial, Denied};

use crate::users::UserId;

/// Of the room that there would be with no uploads, a quarter stays free for the store, up to this much.
const MOST_RESERVED_BYTES: u64 = 1 << 30;
/// What a small blob counts for, since each also takes blocks and inodes.
const LEAST_BLOB_BYTES: u64 = 32 << 10;

/// A blob of which some bytes have yet to come.
pub(crate) struct OpenUpload {
    pub upload: Upload,
    pub user: UserId,
    /// What was to stay free when it began.
    pub reserved_bytes: u64,
}

pub(crate) struct Uploads {
    most_bytes_per_user: u64,
    pub open: BTreeMap<ConnId, OpenUpload>,
}

/// How much the next upload may have.
pub(crate) struct Room {
    /// What must stay free.
    pub reserved_bytes: u64,
    /// What is free beyond that, and is not promised to an open upload.
    spare_bytes: u64,
    /// What the user has, and the most that they may have.
    own_bytes: u64,
    most_bytes: u64,
}

impl Uploads {
    pub fn new(most_bytes_per_user: u64) -> Self {
        Self { most_bytes_per_user, open: BTreeMap::new() }
    }

    /// For a user's upload into `target`, which is one of `libraries`.
    pub fn room(
        &self,
        user: UserId,
        target: &Library,
        libraries: &[&Library],
    ) -> Result<Room, kaon_image::Error> {
        let free_bytes = free_bytes(target);
        let (mut all_bytes, mut own_bytes, mut promised_bytes) = (0, 0, 0);
        for library in libraries {
            all_bytes += library.bytes();
            own_bytes += library.blobs_of(user.0)?.iter().map(cost).sum::<u64>();
        }
        for OpenUpload { upload, user: other, .. } in self.open.values() {
            all_bytes += upload.written();
            promised_bytes += cost(upload.blob()) - upload.written();
            own_bytes += if *other == user { cost(upload.blob()) } else { 0 };
        }
        let reserved_bytes = (free_bytes.saturating_add(all_bytes) / 4).min(MOST_RESERVED_BYTES);
        let spare_bytes = free_bytes.saturating_sub(reserved_bytes + promised_bytes);
        // However small the disk, a user leaves as much to the others as they take.
        let most_bytes = self.most_bytes_per_user.min(spare_bytes.saturating_add(own_bytes) / 2);
        Ok(Room { reserved_bytes, spare_bytes, own_bytes, most_bytes })
    }
}

impl Room {
    /// Refuses a blob that the disk has no room for.
    pub fn check_disk(&self, blob: &Blob) -> Result<(), Denied> {
        if cost(blob) <= self.spare_bytes { Ok(()) } else { Err(disk_is_full()) }
    }

    /// The same, or that its user hasn't.
    pub fn check_user(&self, blob: &Blob) -> Result<(), Denied> {
        self.check_disk(blob)?;
        if self.own_bytes + cost(blob) <= self.most_bytes {
            return Ok(());
        }
        let [more, own, most] =
            [blob.bytes, self.own_bytes, self.most_bytes].map(|it| ByteSize(it).display().iec());
        let message = format!(
            "the master keeps {own} of your uploads, and {more} more would pass your limit of {most}\n  \
             hint: send less, `kaon forget` jobs or remove services that were sent with files, or have an admin raise \
             --max-uploads or make room on the master's disk"
        );
        Err(Denied::new(Denial::Forbidden, message))
    }
}

impl OpenUpload {
    /// Refuses its next bytes, if something else has filled the disk since it began.
    pub fn check_disk(&self, library: &Library, bytes: usize) -> Result<(), Denied> {
        if free_bytes(library) >= self.reserved_bytes + bytes as u64 { Ok(()) } else { Err(disk_is_full()) }
    }
}

fn cost(blob: &Blob) -> u64 {
    blob.bytes.max(LEAST_BLOB_BYTES)
}

/// A library has no directory until its first blob. Some file systems tell no size.
fn free_bytes(library: &Library) -> u64 {
    let dir = std::path::absolute(library.dir()).unwrap_or_default();
    let disk = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok());
    disk.filter(|disk| disk.f_blocks > 0).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

fn disk_is_full() -> Denied {
    Denied::new(
        Denial::Store,
        "the master's disk has no room for this upload, beside what it keeps free for its store\n  \
         hint: send less, `kaon forget` jobs that were sent with files, or have an admin make room there",
    )
}
