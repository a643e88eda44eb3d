//! Imported images: the master keeps them, and hands each to an agent once.

use std::path::{Path, PathBuf};

use kaon_image::Archive;
use kaon_runtime::LinkError;
use kaon_schema::message::{AddImage, AskImages, RemoveImage};
pub use kaon_schema::message::{ImageBlob, ImageInfo};

use crate::connection::upload::{to_wire, upload};
use crate::connection::{BlobUse, answer, ask, wraps_connection};
use crate::spec::image_name;
use crate::{BadJob, Error, RetryingConnection};

/// An image in a file, and the name that it is to have.
pub struct Import {
    archive: Archive,
    path: PathBuf,
    name: String,
}

impl Import {
    /// Opens an OCI layout, as a directory or a tar, or an archive from `docker save`. It needs no cluster.
    pub fn open(path: &Path, name: &str) -> Result<Self, Error> {
        let name = image_name(name)?;
        Ok(Self { archive: Archive::open(path, &name).map_err(BadJob::image)?, path: path.into(), name })
    }
}

/// A cluster's imported images. Every method blocks, and survives a restart of the master.
pub struct Images {
    connection: RetryingConnection,
}
wraps_connection!(Images);

impl Images {
    /// Sends the parts that the master lacks, and returns once the image is durable, on its standbys too. It replaces any of its name.
    pub fn import(&mut self, mut import: Import) -> Result<ImageInfo, Error> {
        let manifest = import.archive.manifest().clone();
        let image = ImageInfo {
            name: import.name.clone(),
            config: to_wire(&manifest.config),
            layers: manifest.layers.iter().map(to_wire).collect(),
            imported_us: 0,
        };
        self.connection.with_retries(|connection, _| {
            manifest.blobs().try_for_each(|blob| {
                upload(connection, blob, &mut import.archive, &import.path, BlobUse::Image)
            })?;
            let mut list = answer!(connection.exchange(AddImage { image: image.clone() })?, ImageList)?;
            connection.wait_for_copies(list.copies_version)?;
            Ok(list.images.pop().ok_or(LinkError::Unexpected("ImageList"))?)
        })
    }

    /// Every image, by name.
    pub fn list(&mut self) -> Result<Vec<ImageInfo>, Error> {
        let mut all = Vec::<ImageInfo>::new();
        loop {
            let after = all.last().map(|image| image.name.clone()).unwrap_or_default();
            let list = ask!(self, AskImages { after, ..AskImages::default() }, ImageList)?;
            all.extend(list.images);
            if list.last {
                return Ok(all);
            }
        }
    }

    /// Deletes an image from the master.
    pub fn remove(&mut self, name: &str) -> Result<(), Error> {
        self.connection.delete(RemoveImage { name: image_name(name)? })
    }
}

/// The size of an image's config and layers, as they are stored.
pub fn stored_bytes(image: &ImageInfo) -> u64 {
    image.layers.iter().fold(image.config.bytes, |sum, layer| sum.saturating_add(layer.bytes))
}
