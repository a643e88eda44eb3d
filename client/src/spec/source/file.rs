//! Opens a file of inputs, whatever its format.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::Path;

use super::{BadJob, InputKind, Inputs};

pub(super) type Bytes = Box<dyn Read + Send>;
pub(super) type InputStream = Box<dyn Iterator<Item = io::Result<Vec<u8>>> + Send>;

/// Why a file is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    /// Its records are only counted, so they may be left empty.
    Check,
    Use,
}

/// `format` takes the bytes and the file's name. A regular file is read twice, so that a fault anywhere in it is found
/// before any task runs, and none of it is held in memory.
pub(super) fn read(
    path: &Path,
    format: impl Fn(Bytes, &str, Pass) -> io::Result<(InputStream, InputKind)>,
) -> Result<Inputs, BadJob> {
    let (mut file, name) = open(path)?;
    let unreadable = |error| unreadable(&name, error);
    let mut total = None;
    if file.metadata().map_err(unreadable)?.is_file() {
        let start = file.stream_position().map_err(unreadable)?;
        let (mut checked, _) = format(Box::new(file.try_clone().map_err(unreadable)?), &name, Pass::Check)
            .map_err(BadJob::Input)?;
        total = Some(checked.try_fold(0, |total, record| record.map(|_| total + 1)).map_err(BadJob::Input)?);
        file.seek(SeekFrom::Start(start)).map_err(unreadable)?;
    }
    let (source, input_kind) = format(Box::new(file), &name, Pass::Use).map_err(BadJob::Input)?;
    Ok(Inputs { source, is_finite: total.is_some(), total, input_kind, ..Inputs::stream(std::iter::empty()) })
}

/// Also returns what to call it.
pub(super) fn open(path: &Path) -> Result<(File, String), BadJob> {
    let is_stdin = path == "-";
    let name = if is_stdin { "stdin".into() } else { path.display().to_string() };
    let opened =
        if is_stdin { io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(path) };
    match opened.and_then(|file| Ok((file.metadata()?.is_dir(), file))) {
        Ok((false, file)) => Ok((file, name)),
        Ok((true, _)) => Err(unreadable(&name, io::ErrorKind::IsADirectory.into())),
        Err(error) => Err(unreadable(&name, error)),
    }
}

fn unreadable(name: &str, error: io::Error) -> BadJob {
    let hint = "name a readable file, or - for stdin";
    BadJob::Input(io::Error::new(error.kind(), format!("can't read {name}: {error}\n  hint: {hint}")))
}

/// An error that names its place.
pub(super) fn error_at(name: &str, line: u64, cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{name}, line {line}: {cause}"))
}
