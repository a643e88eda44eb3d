//! Makes a bundle.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use kaon_blobs::Hasher;
use tar::{Builder, EntryType, Header};

use crate::error::OnDisk;
use crate::{Blob, Digest, ImageError, limits};

/// By their names in the bundle. A folder that only leads to something has no source.
type BundleMembers = BTreeMap<PathBuf, Option<(PathBuf, Metadata)>>;

/// Packs files and folders into a temporary file. One below `dir` keeps its relative path, and any other its last
/// name. Without the `secret`, nobody can tell the blob's digest from its files, and so nobody can ask for it.
pub fn pack(dir: &Path, paths: &[PathBuf], secret: &str) -> Result<(File, Blob), ImageError> {
    let members = list(dir, paths)?;
    let temp_dir = std::env::temp_dir();
    let file = tempfile::tempfile_in(&temp_dir).on_disk(&temp_dir)?;
    let mut tar = Builder::new(Hashing(BufWriter::new(file), Hasher::default()));
    let (mut root, salt) =
        (header(EntryType::Directory, 0), Digest::of(format!("parcel {secret}").as_bytes()));
    root.set_username(&salt.hex()[..32]).on_disk(&temp_dir)?;
    tar.append_data(&mut root, ".", io::empty()).on_disk(&temp_dir)?;
    for (name, source) in &members {
        let path = source.as_ref().map_or(name, |(path, _)| path);
        append(&mut tar, name, source.as_ref()).map_err(|cause| unsendable(path, cause))?;
    }
    let Hashing(file, hasher) = tar.into_inner().on_disk(&temp_dir)?;
    limits::BUNDLE_BYTES.check(hasher.bytes).map_err(|fault| too_much(&paths[0], fault))?;
    Ok((file.into_inner().on_disk(&temp_dir)?, hasher.blob()))
}

fn list(dir: &Path, paths: &[PathBuf]) -> Result<BundleMembers, ImageError> {
    let (mut members, mut waiting, mut bytes) = (BundleMembers::new(), Vec::new(), 0u64);
    for given in paths {
        let path = dir.join(given);
        let found = fs::metadata(&path).map_err(|cause| unsendable(&path, cause))?;
        waiting.push((name_of(dir, given).map_err(|cause| unsendable(&path, cause))?, path, found));
    }
    while let Some((name, path, found)) = waiting.pop() {
        let unreadable = |cause| unsendable(&path, cause);
        if !(found.is_dir() || found.is_file() || found.is_symlink()) {
            return Err(unsendable(&path, "it is no file, folder or link; name the others one by one"));
        }
        if name.iter().any(|part| part.as_bytes().starts_with(b".wh.")) {
            return Err(unsendable(&path, "a name that starts with .wh. is reserved; rename it"));
        }
        limits::PATH_DEPTH.check(name.iter().count()).map_err(|fault| unsendable(&path, fault))?;
        if let Some(Some((other, earlier))) = members.get(&name) {
            if (earlier.dev(), earlier.ino()) == (found.dev(), found.ino()) {
                continue;
            }
            let why = format!("{} would have the same name there; rename one", other.display());
            return Err(unsendable(&path, why));
        }
        if found.is_dir() {
            for child in fs::read_dir(&path).map_err(unreadable)? {
                let child = child.map_err(unreadable)?;
                waiting.push((
                    name.join(child.file_name()),
                    child.path(),
                    child.metadata().map_err(unreadable)?,
                ));
            }
        }
        bytes = bytes.saturating_add(if found.is_file() { found.len() } else { 0 });
        for folder in name.ancestors().skip(1) {
            members.entry(folder.into()).or_default();
        }
        let within = limits::BUNDLE_BYTES.check(bytes).and(limits::BUNDLE_ENTRIES.check(members.len()));
        within.map_err(|fault| too_much(&path, fault))?;
        members.insert(name, Some((path, found)));
    }
    members.remove(Path::new(""));
    for name in members.keys() {
        if let Some(Some((path, found))) = name.parent().and_then(|parent| members.get(parent))
            && !found.is_dir()
        {
            return Err(unsendable(path, format!("{} needs a folder of that name there", name.display())));
        }
    }
    Ok(members)
}

fn name_of(dir: &Path, path: &Path) -> io::Result<PathBuf> {
    if path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Ok(path.components().filter(|part| *part != Component::CurDir).collect());
    }
    match path.file_name() {
        Some(name) => Ok(name.into()),
        None => Ok(dir.join(path).canonicalize()?.file_name().unwrap_or_default().into()),
    }
}

fn append(
    tar: &mut Builder<impl Write>,
    name: &Path,
    source: Option<&(PathBuf, Metadata)>,
) -> io::Result<()> {
    match source {
        Some((path, found)) if found.is_symlink() => {
            tar.append_link(&mut header(EntryType::Symlink, 0), name, fs::read_link(path)?)
        }
        Some((path, found)) if found.is_file() => {
            let (mut header, mut content) =
                (header(EntryType::Regular, found.len()), File::open(path)?.take(found.len()));
            header.set_mode(if found.mode() & 0o100 == 0 { 0o644 } else { 0o755 });
            tar.append_data(&mut header, name, &mut content)?;
            if content.limit() == 0 { Ok(()) } else { Err(io::Error::other("it shrank while it was read")) }
        }
        _ => tar.append_data(&mut header(EntryType::Directory, 0), name, io::empty()),
    }
}

fn header(kind: EntryType, bytes: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(bytes);
    header.set_mode(0o755);
    header
}

fn unsendable(path: &Path, why: impl ToString) -> ImageError {
    ImageError::Unsendable { path: path.into(), why: why.to_string() }
}

fn too_much(path: &Path, fault: crate::ImageFault) -> ImageError {
    unsendable(path, format!("with the rest, {fault}"))
}

struct Hashing<W>(W, Hasher);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.0.write(bytes)?;
        self.1.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
