//! What can go wrong with a blob or its store.

use std::io;
use std::path::{Path, PathBuf};

/// Why a blob can't be stored or read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum BlobError {
    #[error("{0:?} is not a digest; write sha256: and 64 lower-case hexadecimal digits")]
    BadDigest(String),
    #[error("blob {digest}: {mismatch}; send it again")]
    Damaged { digest: String, mismatch: Mismatch },
    #[error("blob {digest}: it is over the limit of {max_bytes} bytes; leave some files out")]
    TooLarge { digest: String, max_bytes: u64 },
    #[error("blob {0} is not in the library; import the image, or send the files, again")]
    NotFound(String),
    #[error("{}: {cause}", path.display())]
    Disk { path: PathBuf, cause: io::Error },
    #[error("{}: it has format version {found}, and this kaon reads version {known}; upgrade kaon", path.display())]
    NewerFormat { path: PathBuf, found: u32, known: u32 },
    #[error("{}: kaon's own file is damaged ({why}); delete it", path.display())]
    BadRecord { path: PathBuf, why: String },
}

impl BlobError {
    /// Whether the blob that was asked for doesn't exist.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::NotFound(_))
    }

    /// Whether the request is at fault and not the disk, so that a retry would fail too.
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Self::BadDigest(_) | Self::Damaged { .. } | Self::TooLarge { .. } | Self::NotFound(_))
    }
}

/// How some content differs from the blob that it should be.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Mismatch {
    #[error("it has {found} bytes and should have {expected}, so it is damaged")]
    Short { expected: u64, found: u64 },
    #[error("it has more than its {expected} bytes, so it is damaged")]
    Long { expected: u64 },
    #[error("it has digest {found} and should have {expected}, so it is damaged")]
    Digest { expected: String, found: String },
}

/// Adds the path to an I/O error.
pub(crate) trait WithPath<T> {
    fn with_path(self, path: &Path) -> Result<T, BlobError>;
}

impl<T, E: Into<io::Error>> WithPath<T> for Result<T, E> {
    fn with_path(self, path: &Path) -> Result<T, BlobError> {
        self.map_err(|cause| BlobError::Disk { path: path.to_owned(), cause: cause.into() })
    }
}
