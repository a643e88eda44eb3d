//! The files of an archive, whether it is a directory, a tar or a stream.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Take, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use kaon_blobs::disk::if_present;

use crate::compression::{BUFFER_BYTES, decompress};
use crate::error::{OnDisk, PartError};
use crate::layer::{ByteMeter, Metered, clean};
use crate::{ImageError, ImageFault, limits};

const MOST_LINKS: usize = 8;

pub(super) struct ArchiveMembers {
    pub path: PathBuf,
    /// Absent for a directory.
    tar: Option<Tar>,
}

struct Tar {
    file: File,
    members: HashMap<Vec<u8>, ArchiveMember>,
    /// The prefix of all of the image's file names. It is empty or ends in a slash.
    folder: Vec<u8>,
}

enum ArchiveMember {
    File { offset: u64, bytes: u64 },
    Link(Vec<u8>),
}

impl ArchiveMembers {
    pub fn open(path: &Path) -> Result<ArchiveMembers, PartError> {
        let unreadable = |cause| ImageError::Unreadable { path: path.into(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let kind = file.metadata().map_err(unreadable)?.file_type();
        if kind.is_dir() {
            return Ok(ArchiveMembers { path: path.into(), tar: None });
        }
        let (plain, was_compressed) = decompress(&file).map_err(|error| read_failure(error, path))?;
        let spooled = if was_compressed || !kind.is_file() {
            Some(spool(plain, path)?)
        } else {
            drop(plain);
            None
        };
        let mut file = spooled.unwrap_or(file);
        let bytes =
            file.seek(SeekFrom::End(0)).and_then(|end| file.rewind().map(|()| end)).map_err(unreadable)?;
        let members = list(&file, bytes, path)?;
        Ok(ArchiveMembers { path: path.into(), tar: Some(Tar { file, folder: folder(&members), members }) })
    }

    /// Opens a member. The reader's limit is the member's length. Only one member can be read at a time.
    pub fn reader(&mut self, name: &str) -> Result<Take<File>, PartError> {
        let name = clean(name.as_bytes()).map_err(ImageFault::malformed)?;
        let Some(Tar { file, members, folder }) = &self.tar else {
            let path = self.path.join(OsStr::from_bytes(&name));
            let unreadable = |cause| ImageError::Unreadable { path: path.clone(), cause };
            // Opening a named pipe would wait for ever.
            let found = if_present(fs::metadata(&path)).map_err(unreadable)?.filter(fs::Metadata::is_file);
            let bytes = found.ok_or(ImageFault::Missing)?.len();
            return Ok(File::open(&path).map_err(unreadable)?.take(bytes));
        };
        let mut name = [&folder[..], &name].concat();
        for _ in 0..MOST_LINKS {
            match members.get(&name).ok_or(ImageFault::Missing)? {
                ArchiveMember::Link(target) => name.clone_from(target),
                ArchiveMember::File { offset, bytes } => {
                    let mut file = file.try_clone().map_err(|cause| self.unreadable(cause))?;
                    file.seek(SeekFrom::Start(*offset)).map_err(|cause| self.unreadable(cause))?;
                    return Ok(file.take(*bytes));
                }
            }
        }
        Err(ImageFault::malformed("its links form a loop").into())
    }

    pub fn document(&mut self, name: &str) -> Result<Vec<u8>, PartError> {
        let (mut reader, mut json) = (self.reader(name)?, Vec::new());
        limits::DOCUMENT_BYTES.check(reader.limit())?;
        reader.read_to_end(&mut json).map_err(|cause| self.unreadable(cause))?;
        Ok(json)
    }

    pub fn unreadable(&self, cause: io::Error) -> ImageError {
        ImageError::Unreadable { path: self.path.clone(), cause }
    }

    /// Names a part of the archive in an error.
    pub fn place(&self, part: impl std::fmt::Display) -> String {
        format!("{}: {}", self.path.display(), crate::error::printable(&part.to_string()))
    }
}

/// Copies a stream to a file without a name, since an index may come after what it lists.
fn spool(mut plain: impl Read, path: &Path) -> Result<File, PartError> {
    let dir = std::env::temp_dir();
    let mut file = tempfile::tempfile_in(&dir).on_disk(&dir)?;
    let (mut buffer, mut total) = (Vec::with_capacity(BUFFER_BYTES), 0u64);
    loop {
        buffer.clear();
        let piece = plain.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut buffer);
        if piece.map_err(|error| read_failure(error, path))? == 0 {
            return Ok(file);
        }
        // Reject input that isn't a tar, such as /dev/zero, before it fills the disk.
        if total == 0 && buffer.get(257..262) != Some(b"ustar") {
            return Err(ImageFault::NotAnImage.into());
        }
        total += buffer.len() as u64;
        limits::BYTES.check(total)?;
        file.write_all(&buffer).on_disk(&dir)?;
    }
}

fn list(file: &File, file_bytes: u64, path: &Path) -> Result<HashMap<Vec<u8>, ArchiveMember>, PartError> {
    let meter = ByteMeter::default();
    let mut archive = tar::Archive::new(Metered { source: file, meter: &meter });
    let mut entries = archive.entries_with_seek().map_err(|error| read_failure(error, path))?;
    let mut members = HashMap::new();
    for count in 1u64.. {
        let entry = match meter.record(|| entries.next()).0 {
            None => break,
            Some(Ok(entry)) => entry,
            Some(Err(error)) if count == 1 && error.raw_os_error().is_none() => {
                return Err(ImageFault::NotAnImage.into());
            }
            Some(Err(error)) => return Err(read_failure(error, path)),
        };
        limits::MEMBERS.check(count)?;
        let Ok(name) = clean(&entry.path_bytes()) else { continue };
        let (offset, bytes) = (entry.raw_file_position(), entry.size());
        let target = entry.link_name_bytes().unwrap_or_default();
        let target = match entry.header().entry_type() {
            tar::EntryType::Regular if offset.saturating_add(bytes) > file_bytes => {
                return Err(
                    ImageFault::in_entry(&name, "the archive ends inside it; save or copy it again").into()
                );
            }
            tar::EntryType::Regular => {
                members.insert(name, ArchiveMember::File { offset, bytes });
                continue;
            }
            tar::EntryType::Symlink if !target.starts_with(b"/") => {
                clean(&[&name, &b"/../"[..], &target].concat())
            }
            tar::EntryType::Symlink | tar::EntryType::Link => clean(&target),
            _ => continue,
        };
        members.extend(target.map(|target| (name, ArchiveMember::Link(target))));
    }
    Ok(members)
}

/// `tar cf app.tar app` puts a layout one level down.
fn folder(members: &HashMap<Vec<u8>, ArchiveMember>) -> Vec<u8> {
    let folders: BTreeSet<&[u8]> = (members.keys())
        .filter_map(|name| name.strip_suffix(b"index.json").or(name.strip_suffix(b"manifest.json")))
        .filter(|folder| folder.is_empty() || folder.ends_with(b"/"))
        .collect();
    folders.first().filter(|_| folders.len() == 1).map(|only| only.to_vec()).unwrap_or_default()
}

fn read_failure(error: io::Error, path: &Path) -> PartError {
    match error.raw_os_error() {
        Some(_) => ImageError::Unreadable { path: path.into(), cause: error }.into(),
        None => ImageFault::of_decoder(error).into(),
    }
}
