//! What can go wrong with an image.

use std::io;
use std::path::{Path, PathBuf};

use kaon_blobs::{BlobError, Digest, Mismatch};

/// Why an image can't be read, kept or unpacked.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ImageError {
    #[error(transparent)]
    Blob(#[from] BlobError),
    #[error("{name} is not an image name: {why}; write it as [HOST[:PORT]/]PATH[:TAG][@DIGEST]")]
    BadName { name: String, why: &'static str },
    /// `place` names the file or image, and the part of it.
    #[error("{place}: {fault}")]
    BadImage { place: String, fault: ImageFault },
    #[error("{}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("can't send {}: {why}", path.display())]
    Unsendable { path: PathBuf, why: String },
    #[error("no imported image is named {0}")]
    NoSuchImage(String),
    #[error("can't fetch {place}: {cause}")]
    Fetch { place: String, cause: io::Error },
    #[error("can't reach {host}: {cause}")]
    Unreachable { host: String, cause: String },
    #[error("{host} has no {what}; check the name and the tag")]
    NotInRegistry { host: String, what: String },
    #[error("{host} denies access to {repository}: {hint}")]
    Denied { host: String, repository: String, hint: String },
    #[error("{host} {what}")]
    BadAnswer { host: String, what: String },
    #[error("{}: {why}", path.display())]
    BadAuthFile { path: PathBuf, why: String },
}

/// What is wrong with a part of an image.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ImageFault {
    #[error(
        "it is neither an OCI layout nor an archive from `docker save`: it has no index.json or manifest.json"
    )]
    NotAnImage,
    #[error("it is missing; save the image again")]
    Missing,
    #[error("{0}; save or push the image again")]
    Mismatch(#[from] Mismatch),
    #[error("it unpacks to {found}, and the config's diff_id is {expected}; build the image again")]
    WrongDiffId { expected: Digest, found: Digest },
    #[error("it is damaged ({0}); save or push the image again")]
    Malformed(String),
    #[error("it is over the limit of {max} {what}; {hint}")]
    TooLarge { max: u64, what: &'static str, hint: &'static str },
    #[error("{0}")]
    Unsupported(String),
    #[error("it has no image for {wanted}, only for: {offered}")]
    NoPlatform { wanted: String, offered: String },
    #[error("it holds several images, and {name} doesn't pick one; use one of these names: {held}")]
    Ambiguous { name: String, held: String },
    #[error("entry {name}: {why}")]
    Entry { name: String, why: String },
    #[error("its {kind} {name} is not in its {file}; add it there, or give a number")]
    NoSuchAccount { kind: &'static str, name: String, file: &'static str },
}

impl ImageError {
    /// Whether the image, blob or archive that was asked for doesn't exist.
    pub fn is_not_found(&self) -> bool {
        match self {
            ImageError::Blob(error) => error.is_not_found(),
            ImageError::NoSuchImage(_) | ImageError::NotInRegistry { .. } => true,
            ImageError::Unreadable { cause, .. } | ImageError::Fetch { cause, .. } => {
                cause.kind() == io::ErrorKind::NotFound
            }
            _ => false,
        }
    }

    /// Whether the fault lies in what was asked for or handed over, and not in a disk or the network, so that
    /// another try would end the same way. What is not found counts, and so do wrong credentials.
    pub fn is_bad_input(&self) -> bool {
        match self {
            ImageError::Blob(error) => error.is_bad_input(),
            ImageError::BadName { .. } | ImageError::BadImage { .. } => true,
            ImageError::Denied { .. } | ImageError::BadAuthFile { .. } => true,
            ImageError::Unreadable { cause, .. } if cause.kind() == io::ErrorKind::PermissionDenied => true,
            _ => self.is_not_found(),
        }
    }
}

impl ImageFault {
    pub(crate) fn at(self, place: impl ToString) -> ImageError {
        ImageError::BadImage { place: place.to_string(), fault: self }
    }

    pub(crate) fn malformed(why: impl ToString) -> ImageFault {
        ImageFault::Malformed(printable(&why.to_string()))
    }

    /// What an error from a decoder means. The readers below a decoder pass their faults up through it.
    pub(crate) fn of_decoder(error: io::Error) -> ImageFault {
        error.downcast().unwrap_or_else(ImageFault::malformed)
    }

    pub(crate) fn in_entry(name: &[u8], why: impl ToString) -> ImageFault {
        ImageFault::Entry { name: quoted(name), why: why.to_string() }
    }
}

/// Ends work on a part of an image, in code that doesn't know what the part is called.
#[derive(Debug)]
pub(crate) enum PartError {
    Fault(ImageFault),
    Failed(ImageError),
}

impl PartError {
    pub fn at(self, place: impl ToString) -> ImageError {
        match self {
            PartError::Fault(fault) => fault.at(place),
            PartError::Failed(error) => error,
        }
    }
}

impl From<ImageFault> for PartError {
    fn from(fault: ImageFault) -> PartError {
        PartError::Fault(fault)
    }
}

impl From<Mismatch> for PartError {
    fn from(mismatch: Mismatch) -> PartError {
        PartError::Fault(mismatch.into())
    }
}

impl From<BlobError> for PartError {
    fn from(error: BlobError) -> PartError {
        PartError::Failed(error.into())
    }
}

impl From<ImageError> for PartError {
    fn from(error: ImageError) -> PartError {
        PartError::Failed(error)
    }
}

/// Names the file in a failure of kaon's own disk.
pub(crate) trait OnDisk<T> {
    fn on_disk(self, path: &Path) -> Result<T, ImageError>;
}

impl<T, E: Into<io::Error>> OnDisk<T> for Result<T, E> {
    fn on_disk(self, path: &Path) -> Result<T, ImageError> {
        self.map_err(|cause| BlobError::Disk { path: path.to_owned(), cause: cause.into() }.into())
    }
}

/// Outside text made fit for a terminal: short, and without control characters.
pub(crate) fn printable(text: &str) -> String {
    let mut letters = text.chars().map(|letter| if letter.is_control() { '?' } else { letter });
    let start: String = letters.by_ref().take(300).collect();
    if letters.next().is_some() { start + "…" } else { start }
}

/// The first few of `items`, each once.
pub(crate) fn listed(items: impl IntoIterator<Item = String>) -> String {
    let items: std::collections::BTreeSet<_> = items.into_iter().collect();
    let shown: Vec<_> = items.iter().take(20).map(|item| printable(item)).collect();
    shown.join(", ") + if items.len() > shown.len() { ", …" } else { "" }
}

pub(crate) fn quoted(text: impl AsRef<[u8]>) -> String {
    format!("\"{}\"", printable(&String::from_utf8_lossy(text.as_ref())))
}
