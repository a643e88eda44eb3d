//! Reads a blob, and goes on from the same byte when its connection breaks.

use std::io::{self, Read};

use ureq::BodyReader;

use super::repository::{RegistryRequest, Repository};
use super::retry::{Backoff, RequestFailure};
use crate::{Blob, ImageError};

/// After this many bytes, earlier breaks count no more.
const PROGRESS_BYTES: u64 = 1 << 20;

pub(super) struct Download<'a> {
    repository: &'a mut Repository,
    blob: Blob,
    /// How much has been handed on, and how much had been when the backoff began.
    offset: u64,
    backoff_offset: u64,
    backoff: Backoff,
    body: Option<OpenBody>,
}

struct OpenBody {
    reader: BodyReader<'static>,
    /// Where in the blob its next byte is.
    offset: u64,
    /// Without this, a connection that breaks looks like its end.
    has_length: bool,
}

impl<'a> Download<'a> {
    pub fn start(repository: &'a mut Repository, blob: &Blob) -> Result<Download<'a>, ImageError> {
        let backoff = repository.backoff();
        let mut download =
            Download { repository, blob: blob.clone(), offset: 0, backoff_offset: 0, backoff, body: None };
        // Reading nothing makes the request.
        download.read_with_retries(&mut [])?;
        Ok(download)
    }

    fn read_with_retries(&mut self, buffer: &mut [u8]) -> Result<usize, ImageError> {
        loop {
            let failure = match self.try_read(buffer) {
                Ok(count) => return Ok(count),
                Err(failure) => failure,
            };
            if self.offset >= self.backoff_offset + PROGRESS_BYTES {
                self.backoff = self.repository.backoff();
                self.backoff_offset = self.offset;
            }
            self.body = None;
            self.backoff.wait(failure, true)?;
        }
    }

    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize, RequestFailure> {
        let body = self.body.take().map_or_else(|| self.request(), Ok)?;
        let body = self.body.insert(body);
        if buffer.is_empty() {
            return Ok(0);
        }
        // A registry may ignore the range.
        let skipped = io::copy(&mut (&mut body.reader).take(self.offset - body.offset), &mut io::sink());
        let cause = match skipped.and_then(|_| body.reader.read(buffer)) {
            Ok(0) if !body.has_length && self.offset < self.blob.bytes => io::ErrorKind::UnexpectedEof.into(),
            Ok(count) => {
                self.offset += count as u64;
                body.offset = self.offset;
                return Ok(count);
            }
            Err(_) if self.offset >= self.blob.bytes => return Ok(0),
            Err(cause) => cause,
        };
        Err(RequestFailure::Transient(
            ImageError::Fetch { place: format!("blob {}", self.blob.digest), cause },
            None,
        ))
    }

    fn request(&mut self) -> Result<OpenBody, RequestFailure> {
        let answer =
            self.repository.ask(&RegistryRequest::blob(&self.blob.digest.to_string(), self.offset))?;
        let start =
            answer.header("content-range").and_then(|it| it.strip_prefix("bytes ")?.split('-').next());
        let offset = match answer.status() {
            206 => start.and_then(|it| it.parse().ok()).filter(|&it| it <= self.offset),
            _ => Some(0),
        };
        let offset = offset.ok_or_else(|| answer.bad("answers with another range than was asked for"))?;
        let has_length = answer.header("content-length").is_some();
        Ok(OpenBody { reader: answer.response.into_body().into_reader(), offset, has_length })
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with_retries(buffer).map_err(io::Error::other)
    }
}
