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
pub use kaon_blobs::disk::uninterrupted;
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

#[cfg(feature = "cache")]
impl Cache {}
