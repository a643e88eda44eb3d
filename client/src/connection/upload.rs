//! Uploads one blob, of an image or a bundle, to the master. An interrupted upload resumes where it stopped.

use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use kaon_image::{Blob, BlobSource};
use kaon_runtime::LinkError;
use kaon_schema::message::{Denial, ImageBlob, PutBlob};

use crate::connection::answer;
use crate::{Error, RetryingConnection};

const PIECE_BYTES: u64 = 1 << 20;

/// What a blob is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlobUse {
    Image,
    /// The files of an attached job that the master schedules.
    Run,
    /// The files of anything that outlasts a master.
    Lasting,
}

/// Sends the part of a blob that the master lacks. `path` names its source in an error.
pub(crate) fn upload(
    connection: &mut RetryingConnection,
    blob: &Blob,
    source: &mut dyn BlobSource,
    path: &Path,
    purpose: BlobUse,
) -> Result<(), Error> {
    let (is_bundle, is_transient) = (purpose != BlobUse::Image, purpose == BlobUse::Run);
    let put = |connection: &mut RetryingConnection, offset, bytes| {
        let request = PutBlob { blob: to_wire(blob), offset, bytes, is_bundle, is_transient };
        let piece = answer!(connection.exchange(request)?, BlobPiece)?;
        if !piece.warning.is_empty() {
            connection.warning = Some(piece.warning);
        }
        connection.wait_for_copies(piece.copies_version)?;
        Ok::<_, Error>(piece.offset)
    };
    let mut stored = put(connection, 0, Vec::new())?;
    if stored >= blob.bytes {
        return Ok(());
    }
    let path = path.display();
    let unreadable = |cause: io::Error| {
        Error::Input(io::Error::new(cause.kind(), format!("{path}: {}: {cause}", blob.digest)))
    };
    let (mut content, mut read) = (source.open(blob).map_err(unreadable)?, 0);
    while stored < blob.bytes {
        let skipped = stored.checked_sub(read).ok_or(LinkError::Unexpected("BlobPiece"))?;
        io::copy(&mut content.by_ref().take(skipped), &mut io::sink()).map_err(unreadable)?;
        let mut bytes = vec![0; PIECE_BYTES.min(blob.bytes - stored) as usize];
        content.read_exact(&mut bytes).map_err(unreadable)?;
        read = stored + bytes.len() as u64;
        stored = put(connection, stored, bytes).map_err(|error| match error {
            Error::Denied { kind: Denial::Invalid, message } => {
                Error::Denied { kind: Denial::Invalid, message: format!("{path}: {message}") }
            }
            other => other,
        })?;
        connection.pause(Duration::ZERO)?;
    }
    Ok(())
}

pub(crate) fn to_wire(blob: &Blob) -> ImageBlob {
    ImageBlob { digest: blob.digest.to_string(), bytes: blob.bytes }
}
