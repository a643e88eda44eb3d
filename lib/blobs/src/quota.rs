//! How much of the disk an owner's uploads may take. Other data, such as the master's store, shares that disk.

use crate::blob::Blob;
use crate::error::BlobError;
use crate::owners::OwnerId;
use crate::store::BlobStore;
use crate::upload::Upload;

/// A quarter of the space that would be free without any blobs stays free, up to this much.
const MAX_RESERVED_BYTES: u64 = 1 << 30;
/// What a small blob counts for, since each also takes blocks and inodes.
const MIN_BLOB_BYTES: u64 = 32 << 10;

/// Why a blob doesn't fit.
#[derive(Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum QuotaError {
    DiskFull,
    OverLimit { owned_bytes: u64, limit_bytes: u64 },
}

/// How much one owner may upload, at one moment.
pub struct UploadQuota {
    /// What must stay free on the disk.
    reserved_bytes: u64,
    /// What is free beyond that, and is not promised to an upload under way.
    available_bytes: u64,
    owned_bytes: u64,
    limit_bytes: u64,
}

impl UploadQuota {
    /// Measures the quota for an upload into `target`, which is one of `stores`. `uploads` are those under way.
    pub fn measure<'a>(
        owner: OwnerId,
        max_bytes_per_owner: u64,
        target: &BlobStore,
        stores: impl IntoIterator<Item = &'a BlobStore>,
        uploads: impl IntoIterator<Item = (OwnerId, &'a Upload)>,
    ) -> Result<Self, BlobError> {
        let free_bytes = free_bytes(target);
        let (mut stored_bytes, mut owned_bytes, mut promised_bytes) = (0, 0, 0);
        for store in stores {
            stored_bytes += store.total_bytes();
            owned_bytes += store.blobs_of(owner)?.iter().map(cost).sum::<u64>();
        }
        for (uploader, upload) in uploads {
            stored_bytes += upload.written();
            promised_bytes += cost(upload.blob()) - upload.written();
            if uploader == owner {
                owned_bytes += cost(upload.blob());
            }
        }
        let reserved_bytes = (free_bytes.saturating_add(stored_bytes) / 4).min(MAX_RESERVED_BYTES);
        let available_bytes = free_bytes.saturating_sub(reserved_bytes + promised_bytes);
        // However small the disk is, an owner leaves as much to the others as they take.
        let limit_bytes = max_bytes_per_owner.min(available_bytes.saturating_add(owned_bytes) / 2);
        Ok(Self { reserved_bytes, available_bytes, owned_bytes, limit_bytes })
    }

    /// Refuses a blob that the disk has no room for.
    pub fn check_disk(&self, blob: &Blob) -> Result<(), QuotaError> {
        if cost(blob) <= self.available_bytes { Ok(()) } else { Err(QuotaError::DiskFull) }
    }

    /// Refuses a blob that the disk or its owner has no room for.
    pub fn check_owner(&self, blob: &Blob) -> Result<(), QuotaError> {
        self.check_disk(blob)?;
        if self.owned_bytes + cost(blob) > self.limit_bytes {
            return Err(QuotaError::OverLimit {
                owned_bytes: self.owned_bytes,
                limit_bytes: self.limit_bytes,
            });
        }
        Ok(())
    }

    /// Refuses an upload's next bytes, if something else has filled the disk since the quota was measured.
    pub fn check_piece(&self, target: &BlobStore, bytes: usize) -> Result<(), QuotaError> {
        if free_bytes(target) >= self.reserved_bytes + bytes as u64 {
            Ok(())
        } else {
            Err(QuotaError::DiskFull)
        }
    }
}

fn cost(blob: &Blob) -> u64 {
    blob.bytes.max(MIN_BLOB_BYTES)
}

/// A store has no directory until its first blob. Some file systems report no size.
fn free_bytes(store: &BlobStore) -> u64 {
    let dir = std::path::absolute(store.dir()).unwrap_or_default();
    let disk = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok());
    disk.filter(|disk| disk.f_blocks > 0).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}
