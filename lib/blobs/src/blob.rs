//! A blob's identity, and checking content against it.

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::error::Mismatch;

/// Identifies some bytes, such as an image's layer or a job's files.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blob {
    /// The digest of its bytes.
    pub digest: Digest,
    /// Its length.
    pub bytes: u64,
}

impl Blob {
    /// Describes `content`.
    pub fn of(content: &[u8]) -> Blob {
        Blob { digest: Digest::of(content), bytes: content.len() as u64 }
    }

    /// Fails unless `found` is this blob.
    pub fn check(&self, found: Blob) -> Result<(), Mismatch> {
        if found.bytes > self.bytes {
            Err(Mismatch::Long { expected: self.bytes })
        } else if found.bytes < self.bytes {
            Err(Mismatch::Short { expected: self.bytes, found: found.bytes })
        } else if found.digest != self.digest {
            Err(Mismatch::Digest { expected: self.digest.to_string(), found: found.digest.to_string() })
        } else {
            Ok(())
        }
    }
}

/// Computes the digest and length of bytes that come in pieces.
pub struct Hasher {
    context: Context,
    /// The length so far.
    pub bytes: u64,
}

impl Default for Hasher {
    fn default() -> Hasher {
        Hasher { context: Context::new(&SHA256), bytes: 0 }
    }
}

impl Hasher {
    /// Adds the next bytes.
    pub fn update(&mut self, piece: &[u8]) {
        self.context.update(piece);
        self.bytes += piece.len() as u64;
    }

    /// The digest so far.
    pub fn digest(&self) -> Digest {
        Digest::from_sha256(self.context.clone().finish())
    }

    /// The digest and the length so far.
    pub fn blob(&self) -> Blob {
        Blob { digest: self.digest(), bytes: self.bytes }
    }
}
