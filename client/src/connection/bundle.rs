//! Packs the files of `--send` into a bundle, and uploads it.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kaon_image::{Blob, BlobSource};
use kaon_schema::Template;
use kaon_schema::message::ImageBlob;

use super::upload::{BlobUse, to_wire, upload};
use crate::{BadJob, Error, RetryingConnection};

/// Files that the master has. It keeps them while the connection that brought them is open, or a stored job or service has them.
pub(crate) struct Bundle(pub ImageBlob);

impl Bundle {
    /// Packs and uploads these paths, for a detached job or a service. With no paths, there is no bundle.
    pub fn send(paths: &[PathBuf], connection: &mut RetryingConnection) -> Result<Option<Self>, Error> {
        Self::send_from(Path::new(""), paths, BlobUse::Lasting, connection)
    }

    /// The same, for paths that are relative to `dir`.
    pub fn send_from(
        dir: &Path,
        paths: &[PathBuf],
        purpose: BlobUse,
        connection: &mut RetryingConnection,
    ) -> Result<Option<Self>, Error> {
        let Some(first) = paths.first() else { return Ok(None) };
        let (file, blob) =
            kaon_image::bundle::pack(dir, paths, &connection.connector().token).map_err(BadJob::image)?;
        Self::upload((file, blob), first, purpose, connection).map(Some)
    }

    /// Uploads what is packed already. `name` stands for it in an error.
    pub fn upload(
        (file, blob): (File, Blob),
        name: &Path,
        purpose: BlobUse,
        connection: &mut RetryingConnection,
    ) -> Result<Self, Error> {
        let mut packed = PackedBundle(file);
        connection.with_retries(|connection, _| upload(connection, &blob, &mut packed, name, purpose))?;
        Ok(Self(to_wire(&blob)))
    }

    /// Makes the template's tasks start in a folder with these files.
    pub fn attach_to(&self, template: &mut Arc<Template>) {
        Arc::make_mut(template).bundle = Some(self.0.clone());
    }
}

struct PackedBundle(File);

impl BlobSource for PackedBundle {
    fn open(&mut self, _: &Blob) -> io::Result<Box<dyn Read + '_>> {
        self.0.rewind()?;
        Ok(Box::new(&self.0))
    }
}
