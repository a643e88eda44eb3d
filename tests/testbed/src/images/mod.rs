//! Makes container images, and starts registries.
#![allow(clippy::unwrap_used)]

mod image;
mod layer;
mod server;

pub use image::{Compression, Image, Packed};
pub use layer::Layer;
pub use server::Server;
