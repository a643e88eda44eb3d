//! A content-addressed store of blobs on disk, in blocking code. The master keeps imported images and sent files in
//! it, and an agent caches sent files in it.
//!
//! A [`Blob`] is known by its SHA-256 [`Digest`] and its length. It enters a [`BlobStore`] through an [`Upload`], counts
//! toward its owner's [`UploadQuota`], and is collected once nothing pins or names it.

mod blob;
mod digest;
pub mod disk;
mod error;
mod names;
mod owners;
mod quota;
mod store;
#[cfg(test)]
mod tests;
mod upload;

pub use blob::{Blob, Hasher};
pub use digest::Digest;
pub use error::{BlobError, Mismatch};
pub use names::NamedRecord;
pub use owners::OwnerId;
pub use quota::{QuotaError, UploadQuota};
pub use store::BlobStore;
pub use upload::Upload;
