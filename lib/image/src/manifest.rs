//! An image as a list of blobs, and where blobs come from.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, ImageFault, limits};

/// The blobs of one image for one platform.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageManifest {
    /// The JSON that says how the image runs, and what its layers unpack to.
    pub config: Blob,
    /// Tars, plain or compressed, the lowest first.
    pub layers: Vec<Blob>,
}

/// Gives the content of blobs. The reader checks it, so a source need not.
pub trait BlobSource {
    /// Starts to read a blob.
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>>;
}

impl ImageManifest {
    /// The image's id, which is its config's digest. It doesn't depend on how the layers are compressed.
    pub fn id(&self) -> &Digest {
        &self.config.digest
    }

    /// The config and then the layers. A layer that the image repeats comes once.
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        let mut seen = std::collections::HashSet::new();
        std::iter::once(&self.config).chain(&self.layers).filter(move |blob| seen.insert(*blob))
    }

    /// The total length of [`Manifest::blobs`].
    pub fn bytes(&self) -> u64 {
        self.blobs().fold(0, |sum, blob| sum.saturating_add(blob.bytes))
    }

    pub(crate) fn check_limits(&self) -> Result<(), ImageFault> {
        limits::DOCUMENT_BYTES.check(self.config.bytes)?;
        limits::LAYERS.check(self.layers.len())?;
        self.layers.iter().try_for_each(|layer| limits::BYTES.check(layer.bytes))
    }
}
