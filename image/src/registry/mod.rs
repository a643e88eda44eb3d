//! Not built yet.
#![allow(missing_docs, unused)]
use crate::{Blob, Digest, Error, Manifest, Source};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;
#[derive(Clone, Debug)]
pub struct Registry;
pub struct Pull;
impl Registry {
    pub fn new(auth_file: Option<PathBuf>) -> Registry {
        todo!()
    }
    pub fn pull(&self, reference: &str) -> Result<Pull, Error> {
        todo!()
    }
}
impl Pull {
    pub fn manifest(&self) -> &Manifest {
        todo!()
    }
}
impl Source for Pull {
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>> {
        todo!()
    }
}
