//! Reads a layer's blob as a list of changes, and checks it on the way.

mod change;
mod content;
mod pax;
mod walk;

use std::io::{self, Read};

pub(crate) use change::{ChangeKind, EntryBudget, FileAttributes, LayerChange, clean};
pub(crate) use content::FileContent;
pub(crate) use walk::{ByteMeter, Metered, walk};

use kaon_blobs::Hasher;
use kaon_blobs::disk::uninterrupted;

use crate::error::PartError;
use crate::{Blob, Digest, ImageError, ImageFault, compression, limits};

/// The values that a layer is verified against.
pub(crate) struct ExpectedLayer<'a> {
    pub bytes: u64,
    /// Old archives from `docker save` don't give it.
    pub digest: Option<&'a Digest>,
    pub diff_id: &'a Digest,
}

/// Calls `visit` with each change and its content. Nothing that `visit` saw can be trusted until this has
/// returned `Ok`. `failed` converts an I/O error from `source` itself.
pub(crate) fn read(
    source: impl Read,
    expected: ExpectedLayer<'_>,
    failed: impl FnOnce(io::Error) -> ImageError,
    visit: &mut dyn FnMut(LayerChange, FileContent<'_>) -> Result<(), PartError>,
) -> Result<Blob, PartError> {
    limits::BYTES.check(expected.bytes)?;
    let mut raw = Hashed::new(source.take(expected.bytes + 1));
    let unpacked = unpack(&mut raw, visit);
    let refused =
        matches!(unpacked, Err(PartError::Failed(_) | PartError::Fault(ImageFault::TooLarge { .. })));
    if !refused && raw.failure.is_none() {
        // Report a wrong digest first, since it is more useful than the decoder's error about the damaged data.
        let _ = io::copy(&mut raw, &mut io::sink());
    }
    if let Some(failure) = raw.failure {
        return Err(failed(failure).into());
    }
    let blob = raw.hasher.blob();
    if !refused {
        let digest = expected.digest.unwrap_or(&blob.digest).clone();
        Blob { digest, bytes: expected.bytes }.check(blob.clone())?;
    }
    match unpacked? {
        found if found == *expected.diff_id => Ok(blob),
        found => Err(ImageFault::WrongDiffId { expected: expected.diff_id.clone(), found }.into()),
    }
}

fn unpack(
    raw: impl Read,
    visit: &mut dyn FnMut(LayerChange, FileContent<'_>) -> Result<(), PartError>,
) -> Result<Digest, PartError> {
    let mut plain = Hashed::new(compression::decompress(raw).map_err(ImageFault::of_decoder)?.0);
    let walked = walk::walk(&mut plain, visit);
    if let Some(failure) = plain.failure {
        return Err(ImageFault::of_decoder(failure).into());
    }
    walked.map(|()| plain.hasher.digest())
}

/// Hashes the bytes that it reads. It keeps the source's original error, which a decoder would replace with its own.
struct Hashed<R> {
    source: R,
    hasher: Hasher,
    failure: Option<io::Error>,
}

impl<R> Hashed<R> {
    fn new(source: R) -> Hashed<R> {
        Hashed { source, hasher: Hasher::default(), failure: None }
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        let count = uninterrupted(|| self.source.read(buffer)).map_err(|failure| {
            self.failure.get_or_insert(failure);
            io::Error::other("the source failed")
        })?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tree::FileTree;
    use kaon_testbed::images::Layer;

    proptest! {
        #[test]
        fn a_clean_name_stays_below_the_root(name in "[a./\0]{0,12}") {
            if let Ok(path) = clean(name.as_bytes()) {
                let is_plain = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.contains(&0);
                prop_assert!(path.is_empty() || path.split(|byte| *byte == b'/').all(is_plain));
                prop_assert_eq!(clean(&path).unwrap(), path);
            }
        }

        #[test]
        fn no_damage_to_a_tar_panics(edits in prop::collection::vec((0..5120usize, any::<u8>()), 1..40)) {
            let mut tar = (Layer::new().dir("d").xattr("user.a", "b\nc").pax("mtime", "-1.5"))
                .file("d/f", "1\n0\n1\n")
                .pax("GNU.sparse.map", "0,3,9,3")
                .pax("GNU.sparse.size", "12")
                .symlink("s", "d/../d")
                .hard_link("s/h", "d/f")
                .whiteout("d/x")
                .tar();
            for (place, byte) in edits {
                tar[place] = if byte % 2 == 0 { b'0' + byte / 26 } else { byte };
            }
            // With the checksums recomputed, the damage gets past the first check.
            for block in tar.chunks_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
                let mut header = tar::Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
            let expected = ExpectedLayer { bytes: tar.len() as u64, digest: None, diff_id: &Digest::of(&tar) };
            let mut changes = Vec::new();
            let _ = read(&tar[..], expected, |error| panic!("{error}"), &mut |change, content| {
                changes.push(change);
                content.copy(|_, _| Ok(()))
            });
            let _ = FileTree::default().apply(&changes);
        }
    }
}
