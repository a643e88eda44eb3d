//! Puts a bundle's files in a folder. Each entry is new, and lies in a folder that an earlier one made, so no link is
//! ever followed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use crate::error::{OnDisk, PartError};
use crate::layer::{self, ChangeKind, ExpectedLayer, FileContent, LayerChange};
use crate::{Blob, ImageError, ImageFault, limits};

/// Fills `dir`, which must be empty and out of everyone else's reach. `owner` is a user and a group.
pub fn unpack(
    source: impl Read,
    blob: &Blob,
    dir: &Path,
    owner: Option<(u32, u32)>,
) -> Result<(), ImageError> {
    let (mut folders, mut entries, mut total_bytes) = (HashSet::from([PathBuf::new()]), 0u64, 0u64);
    let mut visit = |change: LayerChange, content: FileContent<'_>| -> Result<(), PartError> {
        let name = Path::new(OsStr::from_bytes(&change.path));
        let (Some(parent), path) = (name.parent(), dir.join(name)) else { return Ok(()) };
        entries += 1;
        limits::BUNDLE_ENTRIES.check(entries)?;
        if !folders.contains(parent) {
            return Err(ImageFault::in_entry(&change.path, "it is in no folder of the archive").into());
        }
        let mode = Permissions::from_mode(if change.attributes.mode & 0o100 == 0 { 0o644 } else { 0o755 });
        match &change.kind {
            ChangeKind::Directory => {
                fs::create_dir(&path).and_then(|()| fs::set_permissions(&path, mode)).on_disk(&path)?;
                folders.insert(name.into());
            }
            &ChangeKind::File { bytes } => {
                total_bytes = total_bytes.saturating_add(bytes);
                limits::BUNDLE_BYTES.check(total_bytes)?;
                let file = File::create_new(&path).on_disk(&path)?;
                content.copy(|offset, piece| Ok(file.write_all_at(piece, offset).on_disk(&path)?))?;
                file.set_len(bytes).and_then(|()| file.set_permissions(mode)).on_disk(&path)?;
            }
            ChangeKind::Symlink { target } => symlink(OsStr::from_bytes(target), &path).on_disk(&path)?,
            _ => {
                return Err(
                    ImageFault::in_entry(&change.path, "it is no file, folder or symbolic link").into()
                );
            }
        }
        Ok(owner.map_or(Ok(()), |(uid, gid)| lchown(&path, Some(uid), Some(gid))).on_disk(&path)?)
    };
    let expected = ExpectedLayer { bytes: blob.bytes, digest: Some(&blob.digest), diff_id: &blob.digest };
    let failed = |cause| ImageError::Fetch { place: "the archive".into(), cause };
    layer::read(source, expected, failed, &mut visit).map(drop).map_err(|stop| stop.at("the archive"))
}

#[cfg(test)]
mod tests {
    use tar::{Builder, EntryType, Header};

    use super::*;

    #[test]
    fn an_entry_behind_a_link_is_refused() {
        let [inside, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let header = |kind| {
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_size(0);
            header
        };
        let mut tar = Builder::new(Vec::new());
        tar.append_link(&mut header(EntryType::Symlink), "way", outside.path()).unwrap();
        tar.append_data(&mut header(EntryType::Regular), "way/file", std::io::empty()).unwrap();
        let tar = tar.into_inner().unwrap();
        let error = unpack(&tar[..], &Blob::of(&tar), inside.path(), None).unwrap_err();
        assert!(error.to_string().contains("in no folder of the archive"), "{error}");
        assert!(!outside.path().join("file").exists());
    }
}
