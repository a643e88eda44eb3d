//! Makes images and starts registries, for tests and benchmarks. Whatever fails here panics.
#![allow(clippy::unwrap_used)]

mod image;
mod layer;
mod server;

use std::io::Write;

pub use image::{Compression, Image, Packed};
pub use layer::Layer;
pub use server::Server;

/// Says that a test is skipped for lack of `what`. In CI it fails instead.
pub fn skip(what: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test needs {what}, and CI skips nothing");
    // Unlike eprintln, this gets past the test runner's capture.
    let _ =
        writeln!(std::io::stderr(), "SKIPPED, needs {what}: {}", std::thread::current().name().unwrap_or(""));
}
