//! The files that a job is sent with.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kaon_image::{Blob, Source};
use kaon_schema::Template;
use kaon_schema::message::ImageBlob;

use super::upload::{on_the_wire, upload};
use crate::{BadJob, Error, Line};

/// Files that the master has. It keeps them while the line that brought them is open, or a stored job or service has them.
pub(crate) struct Bundle(pub ImageBlob);

impl Bundle {
    /// There is none without paths.
    pub fn send(paths: &[PathBuf], line: &mut Line) -> Result<Option<Self>, Error> {
        Self::send_from(Path::new(""), paths, line)
    }

    /// The same, for paths that are relative to `dir`.
    pub fn send_from(dir: &Path, paths: &[PathBuf], line: &mut Line) -> Result<Option<Self>, Error> {
        let Some(first) = paths.first() else { return Ok(None) };
        let (file, blob) = kaon_image::bundle::pack(dir, paths, &line.door().token).map_err(BadJob::image)?;
        let mut packed = Packed(file);
        line.converse(|line, _| upload(line, &blob, &mut packed, first, true))?;
        Ok(Some(Self(on_the_wire(&blob))))
    }

    /// Has a job's tasks start among them.
    pub fn enclose_in(&self, template: &mut Arc<Template>) {
        Arc::make_mut(template).bundle = Some(self.0.clone());
    }
}

struct Packed(File);

impl Source for Packed {
    fn open(&mut self, _: &Blob) -> io::Result<Box<dyn Read + '_>> {
        self.0.rewind()?;
        Ok(Box::new(&self.0))
    }
}
