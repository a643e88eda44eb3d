//! Finds the files that a task returns. No link is followed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, OsStr};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Files and empty folders, each with its inode and the time of its last change.
pub(super) type FileStamps = BTreeMap<PathBuf, (u64, i64, i64)>;

/// All that the globs match.
pub(super) fn stamps(dir: &Path, globs: &[Vec<u8>]) -> Result<FileStamps, String> {
    let mut stamps = FileStamps::new();
    for glob in globs {
        stamps.append(&mut matches(dir, glob)?);
    }
    Ok(stamps)
}

/// What the globs match, less what is as it was `earlier` and isn't named outright. It is an error if a glob gives nothing.
pub(super) fn made(dir: &Path, globs: &[Vec<u8>], earlier: &FileStamps) -> Result<BTreeSet<PathBuf>, String> {
    let mut made = BTreeSet::new();
    for glob in globs {
        let literal = literal(glob).map(|path| {
            PathBuf::from_iter(Path::new(OsStr::from_bytes(&path)).iter().filter(|it| *it != "."))
        });
        let mut found = matches(dir, glob)?;
        let exists = literal.is_some() && !found.is_empty();
        found.retain(|name, stamp| earlier.get(name) != Some(stamp) || literal.as_ref() == Some(name));
        if found.is_empty() && !exists {
            let shown = literal
                .map_or_else(|| String::from_utf8_lossy(glob).into_owned(), |it| it.display().to_string());
            return Err(format!("it made no file for --return {shown:.300}"));
        }
        made.extend(found.into_keys());
    }
    Ok(made)
}

/// The parts of a path, if it stays below its folder.
pub(super) fn names_of(path: &[u8]) -> Result<Vec<&[u8]>, String> {
    let names = Vec::from_iter(path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")));
    if path.starts_with(b"/") || names.iter().any(|name| literal(name).is_some_and(|name| name == b"..")) {
        let path = String::from_utf8_lossy(path);
        return Err(format!(
            "--return {path:.300} is outside the task's folder; give a relative path with no `..`"
        ));
    }
    Ok(names)
}

fn matches(dir: &Path, glob: &[u8]) -> Result<FileStamps, String> {
    let (names, mut stamps) = (names_of(glob)?, FileStamps::new());
    // Each is a path, and how many of the glob's names it has matched.
    let (mut waiting, mut seen) = (vec![(PathBuf::new(), 0)], BTreeSet::new());
    while let Some((path, matched)) = waiting.pop() {
        let unreadable =
            |error: io::Error| format!("can't read {:.300}: {error}", path.display().to_string());
        let found = match fs::symlink_metadata(dir.join(&path)) {
            _ if !seen.insert((path.clone(), matched)) => continue,
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            found => found.map_err(unreadable)?,
        };
        let children = || -> io::Result<Vec<_>> {
            fs::read_dir(dir.join(&path))?.map(|it| Ok(it?.file_name())).collect()
        };
        let Some(&name) = names.get(matched) else {
            let children = if found.is_dir() { children().map_err(unreadable)? } else { Vec::new() };
            waiting.extend(children.iter().map(|child| (path.join(child), matched)));
            if children.is_empty() && path.file_name().is_some() {
                stamps.insert(path, stamp(&found));
            }
            continue;
        };
        if !found.is_dir() {
            continue;
        }
        if let Some(name) = literal(name) {
            waiting.push((path.join(OsStr::from_bytes(&name)), matched + 1));
            continue;
        }
        let is_any_depth = name == b"**";
        let children = children().map_err(unreadable)?;
        let fitting = children.iter().filter(|child| is_match(name, child.as_bytes()));
        waiting.extend(fitting.map(|child| (path.join(child), matched + usize::from(!is_any_depth))));
        if is_any_depth {
            waiting.push((path, matched + 1));
        }
    }
    Ok(stamps)
}

fn stamp(found: &Metadata) -> (u64, i64, i64) {
    (found.ino(), found.mtime(), found.mtime_nsec())
}

/// The text that a glob stands for, if it has no wildcard.
fn literal(glob: &[u8]) -> Option<Vec<u8>> {
    let (mut bytes, mut text) = (glob.iter().copied(), Vec::new());
    while let Some(byte) = bytes.next() {
        match byte {
            b'*' | b'?' | b'[' => return None,
            b'\\' => text.push(bytes.next().unwrap_or(byte)),
            _ => text.push(byte),
        }
    }
    Some(text)
}

/// As in a shell, only a dot matches a leading dot.
#[allow(unsafe_code)]
fn is_match(glob: &[u8], name: &[u8]) -> bool {
    let (Ok(glob), Ok(name)) = (CString::new(glob), CString::new(name)) else { return false };
    // SAFETY: both end with a NUL.
    unsafe { libc::fnmatch(glob.as_ptr(), name.as_ptr(), libc::FNM_PERIOD) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_gives_what_is_new_and_follows_no_link() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str| fs::write(dir.path().join(name), "").unwrap();
        fs::create_dir_all(dir.path().join("d/e")).unwrap();
        std::os::unix::fs::symlink("d", dir.path().join("link")).unwrap();
        write("sent.txt");
        let earlier = stamps(dir.path(), &[b"*".into()]).unwrap();
        ["a.txt", ".b.txt", "*", "d/c.txt", "d/e/f.txt"].into_iter().for_each(write);
        for (glob, wanted) in [
            ("*.txt", Some("a.txt")),
            ("./sent.txt", Some("sent.txt")),
            ("\\*", Some("*")),
            ("d/", Some("d/c.txt d/e/f.txt")),
            ("**/*.txt", Some("a.txt d/c.txt d/e/f.txt")),
            ("sent.*", None),
            ("link/c.txt", None),
            ("d/../a.txt", None),
            ("d/\\.\\./a.txt", None),
            ("/etc/passwd", None),
        ] {
            let names = made(dir.path(), &[glob.into()], &earlier).ok();
            let names =
                names.map(|names| Vec::from_iter(names.iter().map(|it| it.to_str().unwrap())).join(" "));
            assert_eq!(names.as_deref(), wanted, "{glob}");
        }
    }
}
