//! Pulls images from OCI registries.

mod credentials;
mod http;
mod repository;

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use credentials::Credentials;
pub use http::download;
use repository::Repository;

use crate::index::Search;
use crate::reference::Reference;
use crate::{Blob, Digest, Error, Fault, Manifest, Source};

const TIMEOUT: Duration = Duration::from_secs(30);
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// How registries are reached.
#[derive(Clone, Debug)]
pub struct Registry {
    auth_file: Option<PathBuf>,
    timeout: Duration,
}

/// An image that was found in a registry, and whose blobs can be fetched.
pub struct Pull {
    repository: Repository,
    manifest: Manifest,
}

impl Registry {
    /// Credentials are read at each pull, from `auth_file`, else `$REGISTRY_AUTH_FILE`, else
    /// `$DOCKER_CONFIG/config.json`, else `~/.docker/config.json`. Only `auth_file` has to exist.
    pub fn new(auth_file: Option<PathBuf>) -> Registry {
        Registry { auth_file, timeout: TIMEOUT }
    }

    /// Sets how long a registry may stay silent, in place of 30 seconds.
    pub fn with_timeout(self, timeout: Duration) -> Registry {
        Registry { timeout, ..self }
    }

    /// Finds the manifest that `name` has for this host. A name without a host is on Docker Hub.
    pub fn pull(&self, name: &str) -> Result<Pull, Error> {
        let reference = Reference::parse(name)?;
        let credentials = Credentials::load(self.auth_file.as_deref(), &reference)?;
        let mut repository = Repository::new(reference.clone(), credentials, self.timeout)?;
        let mut fetch = |name: &str| repository.get("manifest", name, MANIFEST_TYPES)?.document();
        let json =
            fetch(&reference.digest.as_ref().map(Digest::to_string).or(reference.tag).unwrap_or_default())?;
        let found = Digest::of(&json);
        if let Some(expected) = reference.digest.filter(|expected| *expected != found) {
            return Err(Fault::WrongDigest { expected, found }.at(format_args!("{name}: manifest")));
        }
        let manifest = Search::new(name, &mut |blob| Ok(fetch(&blob.digest.to_string())?)).enter(&json, 0);
        Ok(Pull { manifest: manifest.map_err(|stop| stop.at(name))?, repository })
    }
}

impl Pull {
    /// The image's blobs.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }
}

impl Source for Pull {
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>> {
        let answer =
            self.repository.get("blob", &blob.digest.to_string(), "*/*").map_err(io::Error::other)?;
        Ok(Box::new(answer.response.into_body().into_reader()))
    }
}

impl std::fmt::Debug for Pull {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Pull").field("manifest", &self.manifest).finish_non_exhaustive()
    }
}
