//! The uploads under way. A connection has at most one, and sends its pieces in order.

use std::collections::BTreeMap;

use kaon_blobs::{Blob, BlobError, BlobStore, OwnerId, Upload, UploadQuota};
use kaon_runtime::ConnId;
use kaon_schema::message::Denied;

use super::denials::{denied, no_space};

pub(super) struct OpenUpload {
    pub store: BlobStore,
    pub upload: Upload,
    pub owner: OwnerId,
    /// As it was when the upload began.
    pub quota: UploadQuota,
}

pub(crate) struct Uploads {
    max_bytes_per_user: u64,
    open: BTreeMap<ConnId, OpenUpload>,
}

impl Uploads {
    pub fn new(max_bytes_per_user: u64) -> Self {
        Self { max_bytes_per_user, open: BTreeMap::new() }
    }

    /// An owner's quota for an upload into `target`, which is one of `stores`.
    pub(super) fn quota<'a>(
        &'a self,
        owner: OwnerId,
        target: &BlobStore,
        stores: impl Iterator<Item = &'a BlobStore>,
    ) -> Result<UploadQuota, BlobError> {
        let uploads = self.open.values().map(|open| (open.owner, &open.upload));
        UploadQuota::measure(owner, self.max_bytes_per_user, target, stores, uploads)
    }

    /// Takes out the connection's upload, if this piece is its next. Any other upload of the connection is abandoned.
    pub(super) fn resume(&mut self, conn: ConnId, blob: &Blob, offset: u64) -> Option<OpenUpload> {
        self.open.remove(&conn).filter(|open| open.upload.blob() == blob && open.upload.written() == offset)
    }

    /// Adds a piece, and stores the blob if that was its last. Returns how many of the blob's bytes have arrived.
    pub(super) fn append(&mut self, conn: ConnId, mut open: OpenUpload, piece: &[u8]) -> Result<u64, Denied> {
        let blob = open.upload.blob().clone();
        open.quota.check_piece(&open.store, piece.len()).map_err(|error| no_space(error, &blob))?;
        open.upload.append(piece).map_err(denied)?;
        let written = open.upload.written();
        if written < blob.bytes {
            self.open.insert(conn, open);
        } else {
            open.upload.finish().map_err(denied)?;
            open.store.set_owner(&blob.digest, open.owner).map_err(denied)?;
        }
        Ok(written)
    }

    pub(super) fn on_closed(&mut self, conn: ConnId) {
        self.open.remove(&conn);
    }

    pub(super) fn abandon_those_of(&mut self, is_revoked: impl Fn(OwnerId) -> bool) {
        self.open.retain(|_, open| !is_revoked(open.owner));
    }
}
