//! Turns the errors of blobs, quotas and images into refusals for a client.

use bytesize::ByteSize;
use kaon_blobs::{Blob, QuotaError};
use kaon_schema::message::{Denial, Denied};

pub(super) fn denied(error: impl Into<kaon_image::ImageError>) -> Denied {
    let error = error.into();
    let kind = if error.is_not_found() {
        Denial::NotFound
    } else if error.is_bad_input() {
        Denial::Invalid
    } else {
        Denial::Store
    };
    Denied::new(kind, error.to_string())
}

pub(super) fn no_space(error: QuotaError, blob: &Blob) -> Denied {
    match error {
        QuotaError::DiskFull => Denied::new(
            Denial::Store,
            "the master's disk has no room for this upload, beside what it keeps free for its store\n  \
             hint: send less, `kaon forget` jobs that were sent with files, or have an admin make room there",
        ),
        QuotaError::OverLimit { owned_bytes, limit_bytes } => {
            let [more, owned, limit] =
                [blob.bytes, owned_bytes, limit_bytes].map(|it| ByteSize(it).display().iec());
            let message = format!(
                "the master keeps {owned} of your uploads, and {more} more would pass your limit of {limit}\n  \
                 hint: send less, `kaon forget` jobs or remove services that were sent with files, or have an admin raise \
                 --max-uploads or make room on the master's disk"
            );
            Denied::new(Denial::Forbidden, message)
        }
    }
}
