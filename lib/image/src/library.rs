//! The master's imported images: names in a [`BlobStore`], each of which holds a manifest.

use std::path::PathBuf;

use kaon_blobs::{Blob, BlobStore, NamedRecord, disk};
use serde::{Deserialize, Serialize};

use crate::{ImageError, ImageManifest, canonical_name};

/// Images by name, in a directory that several processes may share.
#[derive(Clone, Debug)]
pub struct Library {
    blobs: BlobStore,
}

/// An image in a [`Library`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImportedImage {
    /// As [`canonical_name`] gives it.
    pub name: String,
    /// Its blobs.
    pub manifest: ImageManifest,
    /// When it got its name, since the Unix epoch.
    pub imported_us: u64,
}

impl NamedRecord for ImportedImage {
    fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.manifest.blobs()
    }
}

impl Library {
    /// The directory is made at the first write.
    pub fn new(dir: impl Into<PathBuf>) -> Library {
        Library { blobs: BlobStore::with_names::<ImportedImage>(dir) }
    }

    /// The store that has the images' configs and layers.
    pub fn blobs(&self) -> &BlobStore {
        &self.blobs
    }

    /// Every image, in the order of their names.
    pub fn list(&self) -> Result<Vec<ImportedImage>, ImageError> {
        let mut images: Vec<ImportedImage> = self.blobs.records()?;
        images.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(images)
    }

    /// The image of this name.
    pub fn get(&self, name: &str) -> Result<ImportedImage, ImageError> {
        let name = canonical_name(name)?;
        self.blobs.record(&name)?.ok_or(ImageError::NoSuchImage(name))
    }

    /// Gives `name` to an image whose blobs have all been uploaded, durably and atomically.
    pub fn put(&self, name: &str, manifest: &ImageManifest) -> Result<ImportedImage, ImageError> {
        let name = canonical_name(name)?;
        manifest.check_limits().map_err(|fault| fault.at(&name))?;
        let image = ImportedImage { name, manifest: manifest.clone(), imported_us: disk::now_us() };
        self.blobs.set_name(&image.name, &image)?;
        Ok(image)
    }

    /// Removes a name, and deletes the blobs that only it needed.
    pub fn remove(&self, name: &str) -> Result<ImportedImage, ImageError> {
        let name = canonical_name(name)?;
        self.blobs.remove_name(&name)?.ok_or(ImageError::NoSuchImage(name))
    }
}
