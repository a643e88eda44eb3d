//! Not built yet.
#![allow(missing_docs, unused)]
use crate::{Blob, Digest, Error, Manifest, Source};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;
#[derive(Clone, Debug)]
pub struct Library;
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub manifest: Manifest,
    pub imported_us: u64,
}
pub struct Upload;
impl Library {
    pub fn new(dir: impl Into<PathBuf>) -> Library {
        todo!()
    }
    pub fn list(&self) -> Result<Vec<Entry>, Error> {
        todo!()
    }
    pub fn get(&self, name: &str) -> Result<Entry, Error> {
        todo!()
    }
    pub fn has(&self, blob: &Blob) -> bool {
        todo!()
    }
    pub fn upload(&self, blob: Blob) -> Result<Upload, Error> {
        todo!()
    }
    pub fn put(&self, name: &str, manifest: &Manifest) -> Result<Entry, Error> {
        todo!()
    }
    pub fn remove(&self, name: &str) -> Result<Entry, Error> {
        todo!()
    }
    pub fn read(&self, digest: &Digest, offset: u64, most: usize) -> Result<Vec<u8>, Error> {
        todo!()
    }
    pub fn collect(&self) -> Result<(), Error> {
        todo!()
    }
}
impl Upload {
    pub fn append(&mut self, piece: &[u8]) -> Result<(), Error> {
        todo!()
    }
    pub fn blob(&self) -> &Blob {
        todo!()
    }
    pub fn written(&self) -> u64 {
        todo!()
    }
    pub fn finish(self) -> Result<(), Error> {
        todo!()
    }
}
