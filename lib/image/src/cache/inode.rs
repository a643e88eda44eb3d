//! Gives an inode its owner, mode, time and extended attributes.
//!
//! A user other than root can't give files away. They stay that user's, without setuid bits or capabilities,
//! and with the permissions that it takes to read and delete them.

use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use crate::error::PartError;
use crate::layer::FileAttributes;
use crate::{ImageError, ImageFault};

pub(super) fn set_on_open(file: impl AsFd, attributes: &FileAttributes, is_dir: bool) -> Result<()> {
    let owner = owner(attributes);
    // First, because a change of owner clears setuid bits and capabilities.
    if let Some((uid, gid)) = owner {
        fs::fchown(&file, Some(uid), Some(gid))?;
    }
    for (name, value) in &attributes.xattrs {
        let is_user = name.starts_with(b"user.");
        if is_user || owner.is_some() {
            match fs::fsetxattr(&file, &name[..], value, XattrFlags::empty()) {
                // Some file systems have none, and images run without them.
                Err(Errno::NOTSUP) if is_user => {}
                outcome => outcome?,
            }
        }
    }
    let own = if is_dir { 0o700 } else { 0o400 };
    let mode = if owner.is_some() { attributes.mode } else { attributes.mode & 0o1777 | own };
    fs::fchmod(&file, Mode::from_raw_mode(mode))?;
    fs::futimens(&file, &times(attributes))
}

/// For a symbolic link or a named pipe, which can't be opened.
pub(super) fn set_by_path(path: &Path, attributes: &FileAttributes, is_symlink: bool) -> Result<()> {
    if let Some((uid, gid)) = owner(attributes) {
        fs::chownat(CWD, path, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    if !is_symlink {
        fs::chmod(path, Mode::from_raw_mode(attributes.mode))?;
    }
    fs::utimensat(CWD, path, &times(attributes), AtFlags::SYMLINK_NOFOLLOW)
}

/// Blames the entry `name` for what the kernel won't have, and the disk for the rest.
pub(super) fn failure(errno: Errno, name: &[u8], path: &Path) -> PartError {
    match errno {
        Errno::INVAL | Errno::RANGE | Errno::TOOBIG => {
            ImageFault::in_entry(name, format!("this host can't give it its owner or attributes: {errno}"))
                .into()
        }
        _ => ImageError::Blob(kaon_blobs::BlobError::Disk { path: path.into(), cause: errno.into() }).into(),
    }
}

fn owner(attributes: &FileAttributes) -> Option<(Uid, Gid)> {
    rustix::process::geteuid()
        .is_root()
        .then(|| (Uid::from_raw(attributes.uid), Gid::from_raw(attributes.gid)))
}

fn times(attributes: &FileAttributes) -> Timestamps {
    let time = Timespec { tv_sec: attributes.mtime_s, tv_nsec: attributes.mtime_ns.into() };
    Timestamps { last_access: time, last_modification: time }
}
