//! Not built yet.
#![allow(missing_docs, unused)]
use crate::{Blob, Digest, Error, Manifest, Source};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;
pub struct Archive;
impl Archive {
    pub fn open(path: &Path, name: &str) -> Result<Archive, Error> {
        todo!()
    }
    pub fn manifest(&self) -> &Manifest {
        todo!()
    }
}
impl Source for Archive {
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>> {
        todo!()
    }
}
