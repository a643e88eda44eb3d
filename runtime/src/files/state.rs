//! State directories, and the small versioned TOML files in them.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of every file that this build writes.
const FORMAT: u32 = 1;
/// Enough for the largest allowed graph.
const MAX_FILE_BYTES: u64 = 8 << 20;

/// A file that can't be read or written.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct FileError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub cause: FileFault,
}

/// What is wrong with a file.
#[derive(Debug, thiserror::Error)]
pub enum FileFault {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Its lock is taken.
    #[error("another kaon process holds it")]
    Locked,
    /// It has this format version, which is too new.
    #[error("it has format version {0}, and this kaon reads version {FORMAT}; upgrade kaon")]
    Newer(u32),
    /// Its content is wrong, for this reason.
    #[error("{0}")]
    Invalid(String),
}

impl FileFault {
    /// Names the file that has this fault.
    pub fn at(self, path: &Path) -> FileError {
        FileError { path: path.to_owned(), cause: self }
    }
}

impl FileError {
    /// Whether the file doesn't exist.
    pub fn is_missing(&self) -> bool {
        matches!(&self.cause, FileFault::Io(error) if error.kind() == io::ErrorKind::NotFound)
    }
}

/// `$XDG_STATE_HOME/kaon` if that is set, else `/var/lib/kaon` for root and `~/.local/state/kaon` for others.
pub fn default_dir() -> Option<PathBuf> {
    // The XDG specification has relative paths ignored.
    match std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute()) {
        Some(dir) => Some(dir.join("kaon")),
        None if rustix::process::geteuid().is_root() => Some("/var/lib/kaon".into()),
        None => std::env::home_dir().map(|home| home.join(".local/state/kaon")),
    }
}

/// Makes the directory if need be, and locks the file `name` in it for as long as the result lives.
pub fn lock(dir: &Path, name: &str) -> Result<File, FileError> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .map_err(|error| FileFault::Io(error).at(dir))?;
    let path = dir.join(name);
    let file = File::create(&path).map_err(|error| FileFault::Io(error).at(&path))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(FileFault::Locked.at(&path)),
        Err(TryLockError::Error(error)) => Err(FileFault::Io(error).at(&path)),
    }
}

/// Reads a file that [`write`] made, and that a person may have edited since.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, FileError> {
    bytes_of(path).and_then(|bytes| parse(&bytes)).map_err(|fault| fault.at(path))
}

/// Reads a text file in UTF-8 or UTF-16, with any line endings.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    bytes_of(path).and_then(|bytes| decode(&bytes)).map_err(|fault| fault.at(path))
}

/// A key at the top of a file.
pub struct TomlEntry {
    /// The key's line, from 1.
    pub line: usize,
    /// The key.
    pub key: String,
    /// Its value.
    pub value: toml::Value,
}

/// Reads the top-level keys of a TOML file, in the order in which they are written.
pub fn read_entries(path: &Path) -> Result<Vec<TomlEntry>, FileError> {
    let text = read_text(path)?;
    let table: BTreeMap<toml::Spanned<String>, toml::Value> = from_toml(&text).map_err(|it| it.at(path))?;
    let mut entries = Vec::from_iter(table.into_iter().map(|(key, value)| TomlEntry {
        line: line_at(&text, key.span().start),
        key: key.into_inner(),
        value,
    }));
    entries.sort_by_key(|entry| entry.line);
    Ok(entries)
}

fn bytes_of(path: &Path) -> Result<Vec<u8>, FileFault> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(FileFault::Invalid(format!(
            "it is over the limit of {MAX_FILE_BYTES} bytes; check the path, or move large values into files of their own"
        )));
    }
    Ok(bytes)
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FileFault> {
    parse_text(&decode(bytes)?)
}

/// Parses text as [`read`] does.
pub fn parse_text<T: DeserializeOwned>(text: &str) -> Result<T, FileFault> {
    #[derive(Deserialize)]
    struct Header {
        version: Option<u32>,
    }

    match from_toml::<Header>(text)?.version {
        Some(version) if version > FORMAT => Err(FileFault::Newer(version)),
        _ => from_toml(text),
    }
}

fn decode(bytes: &[u8]) -> Result<String, FileFault> {
    let mut text = String::new();
    super::text::decoded(bytes)?
        .read_to_string(&mut text)
        .map_err(|_| FileFault::Invalid("it is not UTF-8 text; save it as UTF-8".into()))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, FileFault> {
    // toml's own message quotes the line, which may hold a secret.
    toml::from_str(text).map_err(|error| {
        let line = error.span().filter(|span| span.end > 0).map(|span| line_at(text, span.start));
        let place = line.map(|line| format!("line {line}: ")).unwrap_or_default();
        FileFault::Invalid(format!("{place}{}", error.message()))
    })
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// The text that [`write`] would write.
pub fn text<T: Serialize>(comment: &str, content: &T) -> String {
    format!(
        "# {comment}\nversion = {FORMAT}\n{}",
        toml::to_string(content).expect("it is a table of plain values")
    )
}

/// Replaces a file durably and in one step, with mode 0600.
pub fn write<T: Serialize>(path: &Path, comment: &str, content: &T) -> Result<(), FileError> {
    let replace = || {
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(text(comment, content).as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        fs::File::open(dir)?.sync_all()
    };
    replace().map_err(|error| FileFault::Io(error).at(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Deserialize)]
    struct Secret {
        token: String,
    }

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let text = "\u{feff}version = 1\r\ntoken = \"abc\"\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            assert_eq!(parse::<Secret>(bytes).unwrap().token, "abc");
        }
    }

    #[test]
    fn an_endless_file_is_refused_with_the_limit_and_a_hint() {
        let message = bytes_of(Path::new("/dev/zero")).unwrap_err().to_string();
        assert!(message.contains("limit of 8388608 bytes; check the path"), "{message}");
    }

    #[test]
    fn a_newer_format_is_named() {
        assert!(matches!(parse::<Secret>(b"version = 2\nother = 1"), Err(FileFault::Newer(2))));
    }

    #[test]
    fn a_syntax_error_gives_the_line_and_not_the_secret() {
        let message = parse::<Secret>(b"version = 1\ntoken = \"hunter2\n").unwrap_err().to_string();
        assert!(message.starts_with("line 2: ") && !message.contains("hunter2"), "{message}");
    }
}
