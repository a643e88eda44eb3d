//! Rewrites `lib/etcd/src/generated` from `lib/etcd/etcd.proto`.

use std::error::Error;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    let crate_dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let descriptors = protox::compile(["etcd.proto"], [&crate_dir])?;
    prost_build::Config::new().out_dir(crate_dir.join("src/generated")).compile_fds(descriptors)?;
    Ok(())
}
