//! Puts a layer on disk. Each inode is named by its number, so no name from the tar reaches the kernel here.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode};

use super::inode;
use crate::error::{OnDisk, PartError};
use crate::layer::{self, ChangeKind, ExpectedLayer, LayerChange};
use crate::{Blob, BlobSource, Digest, ImageError};

const CHANGES: &str = "changes";

pub(super) fn unpack(
    source: &mut dyn BlobSource,
    blob: &Blob,
    diff_id: &Digest,
    dir: &Path,
) -> Result<(), PartError> {
    fs::create_dir(dir).on_disk(dir)?;
    let reader = source.open(blob).map_err(|cause| fetch_failure(blob, cause))?;
    let expected = ExpectedLayer { bytes: blob.bytes, digest: Some(&blob.digest), diff_id };
    let mut changes = Vec::new();
    layer::read(reader, expected, |cause| fetch_failure(blob, cause), &mut |change, content| {
        let path = inode_path(dir, changes.len());
        make(&change, &path, |file| {
            let mut end = 0;
            content.copy(|offset, piece| {
                end = offset + piece.len() as u64;
                Ok(file.write_all_at(piece, offset).on_disk(&path)?)
            })?;
            Ok(end)
        })?;
        changes.push(change);
        Ok(())
    })?;
    let path = dir.join(CHANGES);
    Ok(postcard::to_stdvec(&changes)
        .map_err(io::Error::other)
        .and_then(|list| fs::write(&path, list))
        .on_disk(&path)?)
}

/// The changes of the layer in `dir`.
pub(super) fn changes(dir: &Path) -> Result<Vec<LayerChange>, ImageError> {
    let path = dir.join(CHANGES);
    postcard::from_bytes(&fs::read(&path).on_disk(&path)?).map_err(|error| {
        ImageError::Blob(kaon_blobs::BlobError::BadRecord { path: dir.into(), why: error.to_string() })
    })
}

pub(super) fn inode_path(dir: &Path, change: usize) -> PathBuf {
    dir.join(change.to_string())
}

/// This crate's own sources wrap errors that say more.
pub(super) fn fetch_failure(blob: &Blob, cause: io::Error) -> ImageError {
    cause
        .downcast()
        .unwrap_or_else(|cause| ImageError::Fetch { place: format!("blob {}", blob.digest), cause })
}

/// Makes another inode at `path`, like that of a change of the layer in `dir`.
pub(super) fn duplicate(dir: &Path, change: usize, path: &Path) -> Result<(), PartError> {
    let changes = changes(dir)?;
    make(changes.get(change).ok_or(io::ErrorKind::NotFound).on_disk(dir)?, path, |mut file| {
        let original = File::open(inode_path(dir, change));
        Ok(original.and_then(|mut original| io::copy(&mut original, &mut file)).on_disk(path)?)
    })
}

/// `fill` writes a file's content, and says where that ended.
fn make(
    change: &LayerChange,
    path: &Path,
    fill: impl FnOnce(&File) -> Result<u64, PartError>,
) -> Result<(), PartError> {
    match &change.kind {
        ChangeKind::File { bytes } => {
            let file = File::create_new(path).on_disk(path)?;
            if fill(&file)? < *bytes {
                file.set_len(*bytes).on_disk(path)?;
            }
            inode::set_on_open(&file, &change.attributes, false)
                .map_err(|errno| inode::failure(errno, &change.path, path))
        }
        ChangeKind::Symlink { target } => {
            symlink(OsStr::from_bytes(target), path).on_disk(path)?;
            inode::set_by_path(path, &change.attributes, true)
                .map_err(|errno| inode::failure(errno, &change.path, path))
        }
        ChangeKind::Fifo => {
            rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0).on_disk(path)?;
            inode::set_by_path(path, &change.attributes, false)
                .map_err(|errno| inode::failure(errno, &change.path, path))
        }
        ChangeKind::Directory
        | ChangeKind::HardLink { .. }
        | ChangeKind::Device
        | ChangeKind::Whiteout
        | ChangeKind::Opaque => Ok(()),
    }
}
