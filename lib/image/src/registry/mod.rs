//! Pulls images from OCI registries.

#[cfg(feature = "cache")]
mod cached;
mod credentials;
mod download;
mod http;
mod repository;
mod retry;

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

#[cfg(feature = "cache")]
pub use cached::Fetched;
use credentials::RegistryCredentials;
use download::Download;
pub use http::download;
use repository::Repository;

use crate::index::Search;
use crate::reference::Reference;
use crate::{Blob, BlobSource, Digest, ImageError, ImageFault, ImageManifest};

const TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_TIME: Duration = Duration::from_secs(300);

/// How registries are reached.
#[derive(Clone, Debug)]
pub struct Registry {
    auth_file: Option<PathBuf>,
    timeout: Duration,
    retry_time: Duration,
}

/// An image that was found in a registry, and whose blobs can be fetched.
pub struct Pull {
    repository: Repository,
    manifest: ImageManifest,
    /// Of the manifest or the index that the name led to.
    digest: Digest,
}

impl Registry {
    /// Credentials are read at each pull, from `auth_file`, else `$REGISTRY_AUTH_FILE`, else
    /// `$DOCKER_CONFIG/config.json`, else `~/.docker/config.json`. Only `auth_file` has to exist.
    pub fn new(auth_file: Option<PathBuf>) -> Registry {
        Registry { auth_file, timeout: TIMEOUT, retry_time: RETRY_TIME }
    }

    /// Sets how long a registry may stay silent, in place of 30 seconds.
    pub fn with_timeout(self, timeout: Duration) -> Registry {
        Registry { timeout, ..self }
    }

    /// Sets how long after a request's first failure it may be tried again, in place of 5 minutes.
    pub fn with_retry_time(self, retry_time: Duration) -> Registry {
        Registry { retry_time, ..self }
    }

    /// Finds the manifest that `name` has for this host. A name without a host is on Docker Hub.
    pub fn pull(&self, name: &str) -> Result<Pull, ImageError> {
        let reference = Reference::parse(name)?;
        Pull::start(self.repository(&reference)?, name, &reference)
    }

    fn repository(&self, reference: &Reference) -> Result<Repository, ImageError> {
        let credentials = RegistryCredentials::load(self.auth_file.as_deref(), reference)?;
        Repository::new(reference.clone(), credentials, self.timeout, self.retry_time)
    }
}

impl Pull {
    fn start(mut repository: Repository, name: &str, reference: &Reference) -> Result<Pull, ImageError> {
        let Reference { tag, digest, .. } = reference.clone();
        let json =
            repository.manifest(&digest.as_ref().map(Digest::to_string).or(tag).unwrap_or_default())?;
        let found = Digest::of(&json);
        if let Some(expected) = digest.filter(|expected| *expected != found) {
            let mismatch =
                kaon_blobs::Mismatch::Digest { expected: expected.to_string(), found: found.to_string() };
            return Err(ImageFault::from(mismatch).at(format_args!("{name}: manifest")));
        }
        let manifest =
            Search::new(name, &mut |blob| Ok(repository.manifest(&blob.digest.to_string())?)).enter(&json, 0);
        Ok(Pull { manifest: manifest.map_err(|stop| stop.at(name))?, digest: found, repository })
    }

    /// The image's blobs.
    pub fn manifest(&self) -> &ImageManifest {
        &self.manifest
    }
}

impl BlobSource for Pull {
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(Download::start(&mut self.repository, blob).map_err(io::Error::other)?))
    }
}

impl std::fmt::Debug for Pull {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Pull")
            .field("manifest", &self.manifest)
            .field("digest", &self.digest)
            .finish_non_exhaustive()
    }
}
