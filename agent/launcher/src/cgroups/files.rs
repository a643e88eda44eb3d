//! Reads and writes the files of cgroups.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Where every init system mounts them.
pub(crate) const MOUNT: &str = "/sys/fs/cgroup";

/// Lets the children of a version 2 cgroup have limits.
pub(super) fn enable_controllers(dir: &Path) -> io::Result<()> {
    write(dir, "cgroup.subtree_control", "+memory +pids")?;
    match write(dir, "cgroup.subtree_control", "+cpu") {
        // Some kernels withhold it while a realtime process is in a cgroup below. The limits work without it.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        outcome => if_present(outcome),
    }
}

/// A file's text, trimmed.
pub fn read(dir: &Path, file: &str) -> Option<String> {
    Some(fs::read_to_string(dir.join(file)).ok()?.trim().to_owned())
}

pub(super) fn write(dir: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = dir.join(file);
    let written =
        File::options().write(true).open(&path).and_then(|mut it| it.write_all(value.to_string().as_bytes()));
    written.map_err(|error| with_path(&path, error))
}

pub(super) fn make_dir(dir: &Path) -> io::Result<()> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(with_path(dir, error)),
        _ => Ok(()),
    }
}

pub(super) fn remove_dir(dir: &Path) -> io::Result<()> {
    if_present(fs::remove_dir(dir))
}

pub(super) fn subdirectories(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_type().is_ok_and(|it| it.is_dir()))
        .filter_map(|it| it.file_name().into_string().ok())
}

pub(super) fn if_present(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn with_path(path: &Path, error: io::Error) -> io::Error {
    if is_shortage(&error) {
        error
    } else {
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    }
}

/// Whether an error is a lack of resources, which the end of a task may relieve.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE))
}

/// Reads an open file from its start. The kernel makes such a file a page at a time, so one that is well short of a page is whole after one read.
pub fn text<'a>(file: &File, buffer: &'a mut Vec<u8>) -> io::Result<&'a str> {
    const PAGE: usize = 4096;
    let mut length = 0;
    loop {
        if buffer.len() < length + PAGE {
            buffer.resize(length + PAGE, 0);
        }
        let count = file.read_at(&mut buffer[length..], length as u64)?;
        length += count;
        if count < PAGE - 128 {
            return str::from_utf8(&buffer[..length]).map_err(io::Error::other);
        }
    }
}

pub(super) fn number(text: &str) -> u64 {
    text.trim().parse().unwrap_or(0)
}

/// The number in the line `NAME NUMBER`, or 0.
pub fn field(text: &str, name: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).map_or(0, number)
}
