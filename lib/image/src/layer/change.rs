//! One entry of a layer, checked.

use serde::{Deserialize, Serialize};
use tar::{EntryType, Header};

use super::pax::PaxRecords;
use crate::{ImageFault, limits};

const WHITEOUT: &[u8] = b".wh.";
/// The prefix of the names that aufs reserves.
const RESERVED: &[u8] = b".wh..wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const MOST_PART_BYTES: usize = 255;
const MOST_PATH_BYTES: usize = 4095;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LayerChange {
    /// As [`clean`] gives it.
    pub path: Vec<u8>,
    pub kind: ChangeKind,
    pub attributes: FileAttributes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ChangeKind {
    Directory,
    File {
        bytes: u64,
    },
    Symlink {
        target: Vec<u8>,
    },
    HardLink {
        target: Vec<u8>,
    },
    Fifo,
    /// Never created, but it still hides what a lower layer has at its path.
    Device,
    /// Deletes its path from the lower layers.
    Whiteout,
    /// Deletes what the lower layers have below its path.
    Opaque,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FileAttributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub mtime_s: i64,
    pub mtime_ns: u32,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl LayerChange {
    /// Returns `None` for an entry that has no effect on the root file system.
    pub(super) fn parse(
        header: &Header,
        name: &[u8],
        target: &[u8],
        bytes: u64,
        records: &PaxRecords,
    ) -> Result<Option<LayerChange>, ImageFault> {
        let bad = |why: &str| ImageFault::in_entry(name, why);
        let mut path = clean(name).map_err(bad)?;
        limits::PATH_DEPTH.check(path.split(|byte| *byte == b'/').count())?;
        let last = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let kind = if path[last..] == *OPAQUE {
            path.truncate(last.saturating_sub(1));
            ChangeKind::Opaque
        } else if path.split(|byte| *byte == b'/').any(|part| part.starts_with(RESERVED)) {
            return Ok(None);
        } else if let Some(hidden) = path[last..].strip_prefix(WHITEOUT) {
            if matches!(hidden, b"" | b"." | b"..") {
                return Err(bad("it is a whiteout that names no file"));
            }
            path.drain(last..last + WHITEOUT.len());
            ChangeKind::Whiteout
        } else {
            match header.entry_type() {
                EntryType::Directory => ChangeKind::Directory,
                // Pre-POSIX tars mark directories this way.
                EntryType::Regular if name.ends_with(b"/") => ChangeKind::Directory,
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    ChangeKind::File { bytes }
                }
                EntryType::Symlink
                    if !(1..=MOST_PATH_BYTES).contains(&target.len()) || target.contains(&0) =>
                {
                    return Err(bad("its target is empty, too long, or has a NUL byte"));
                }
                EntryType::Symlink => ChangeKind::Symlink { target: target.into() },
                EntryType::Link => {
                    let target = clean(target).map_err(|why| bad(&format!("as for its target, {why}")))?;
                    ChangeKind::HardLink { target }
                }
                EntryType::Fifo => ChangeKind::Fifo,
                EntryType::Char | EntryType::Block => ChangeKind::Device,
                _ => return Err(bad("it is of a type that a layer can't have")),
            }
        };
        let attributes = FileAttributes::parse(header, records);
        Ok(Some(LayerChange {
            path,
            kind,
            attributes: attributes.ok_or_else(|| bad("its attributes are not valid"))?,
        }))
    }
}

impl FileAttributes {
    fn parse(header: &Header, records: &PaxRecords) -> Option<FileAttributes> {
        let old = header.as_old();
        // Some writers leave a field blank for zero.
        let field = |raw: &[u8], parsed: std::io::Result<u64>| {
            parsed.ok().or(raw.iter().all(|byte| b"\0 ".contains(byte)).then_some(0))
        };
        let id = |key, in_header| {
            let id = records.get(key).map_or(in_header, super::pax::number)?;
            // To chown, the highest id means "leave it as it is".
            u32::try_from(id).ok().filter(|id| *id != u32::MAX)
        };
        let (mtime_s, mtime_ns) = match records.get("mtime") {
            Some(text) => super::pax::time(text)?,
            None => (field(&old.mtime, header.mtime())? as i64, 0),
        };
        let mut xattrs = Vec::new();
        for (name, value) in records.with_prefix("SCHILY.xattr.") {
            // The kernel reads overlay attributes, and the other namespaces belong to the host.
            let is_overlay = name.starts_with(b"user.overlay.") || name.starts_with(b"user.fuseoverlayfs.");
            if name == b"security.capability" || name.starts_with(b"user.") && !is_overlay {
                xattrs.push((name.into(), value.into()));
            }
        }
        Some(FileAttributes {
            uid: id("uid", field(&old.uid, header.uid()))?,
            gid: id("gid", field(&old.gid, header.gid()))?,
            mode: field(&old.mode, header.mode().map(u64::from))? as u32 & 0o7777,
            mtime_s,
            mtime_ns,
            xattrs,
        })
    }
}

/// A name as a path from the root: parts joined by `/`, none of them empty, `.` or `..`. The root is empty.
pub(crate) fn clean(name: &[u8]) -> Result<Vec<u8>, &'static str> {
    if name.len() > MOST_PATH_BYTES {
        return Err("its name is over 4095 bytes");
    }
    let mut parts = Vec::new();
    for part in name.split(|byte| *byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => _ = parts.pop().ok_or("it leads outside the root")?,
            _ if part.contains(&0) => return Err("its name has a NUL byte"),
            _ if part.len() > MOST_PART_BYTES => return Err("a part of its name is over 255 bytes"),
            _ => parts.push(part),
        }
    }
    Ok(parts.join(&b'/'))
}

/// How much of the limits some changes have used.
#[derive(Default)]
pub(crate) struct EntryBudget {
    entries: u64,
    file_bytes: u64,
    name_bytes: usize,
}

impl EntryBudget {
    pub fn charge(&mut self, change: &LayerChange) -> Result<(), ImageFault> {
        self.entries += 1;
        self.name_bytes += change.path.len();
        for xattr in &change.attributes.xattrs {
            self.name_bytes += size_of_val(xattr) + xattr.0.len() + xattr.1.len();
        }
        match &change.kind {
            ChangeKind::File { bytes } => self.file_bytes = self.file_bytes.saturating_add(*bytes),
            ChangeKind::Symlink { target } | ChangeKind::HardLink { target } => {
                self.name_bytes += target.len()
            }
            _ => {}
        }
        limits::ENTRIES.check(self.entries)?;
        limits::BYTES.check(self.file_bytes)?;
        limits::NAME_BYTES.check(self.name_bytes)
    }
}
