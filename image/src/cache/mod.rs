//! Not built yet.
#![allow(missing_docs, unused)]
use crate::{Blob, Digest, Error, Manifest, Source};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;
#[derive(Clone, Debug)]
pub struct Cache;
#[derive(Debug)]
pub struct Root {
    pub id: Digest,
    pub dir: PathBuf,
    pub config: RunConfig,
    _lock: std::fs::File,
}
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunConfig {
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    pub env: Vec<String>,
    pub directory: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}
impl Cache {
    pub fn new(dir: impl Into<PathBuf>) -> Cache {
        todo!()
    }
    pub fn roots_dir(&self) -> PathBuf {
        todo!()
    }
    pub fn get(&self, id: &Digest) -> Result<Option<Root>, Error> {
        todo!()
    }
    pub fn prepare(&self, manifest: &Manifest, source: &mut dyn Source) -> Result<Root, Error> {
        todo!()
    }
    pub fn collect(&self, unused_for: Duration) -> Result<(), Error> {
        todo!()
    }
    pub fn remember(&self, name: &str, id: &Digest) -> Result<(), Error> {
        todo!()
    }
    pub fn recall(&self, name: &str) -> Option<(Digest, Duration)> {
        todo!()
    }
}
