//! Container images, in blocking code. An [`Archive`] or a registry gives an image's blobs, the master's
//! [`Library`] keeps them as they are, and an agent's cache unpacks them into a root. A [`bundle`] is a layer
//! that holds a job's files.

mod archive;
pub mod bundle;
mod compression;
mod config;
mod error;
mod index;
mod layer;
mod library;
pub mod limits;
mod manifest;
mod platform;
mod reference;
mod tree;

pub use archive::Archive;
pub use error::{ImageError, ImageFault};
pub use kaon_blobs::{Blob, Digest};
pub use library::{ImportedImage, Library};
pub use manifest::{BlobSource, ImageManifest};
pub use platform::ARCHITECTURE;
pub use reference::canonical_name;

#[cfg(feature = "cache")]
mod cache;
#[cfg(feature = "cache")]
pub use cache::{Cache, RunConfig, UnpackedImage};

#[cfg(feature = "registry")]
mod registry;
#[cfg(all(feature = "cache", feature = "registry"))]
pub use registry::Fetched;
#[cfg(feature = "registry")]
pub use registry::{Pull, Registry, download};

// TEMPORARY
#[deprecated(note = "use ImageError")]
#[allow(dead_code, missing_docs)]
pub type Error = ImageError;
#[deprecated(note = "use ImageFault")]
#[allow(dead_code, missing_docs)]
pub type Fault = ImageFault;
#[deprecated(note = "use ImageManifest")]
#[allow(dead_code, missing_docs)]
pub type Manifest = ImageManifest;
pub use BlobSource as Source;
#[cfg(feature = "cache")]
#[deprecated(note = "use UnpackedImage")]
#[allow(missing_docs)]
pub type Root = UnpackedImage;
#[cfg(feature = "cache")]
impl Cache {
    #[deprecated(note = "use cached_tag")]
    #[allow(missing_docs)]
    pub fn recall(&self, name: &str) -> Option<(Digest, std::time::Duration)> {
        self.cached_tag(name)
    }
}
