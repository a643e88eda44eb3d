//! Manifests and indexes, in OCI's form or Docker's, and the way through them to this host's image.

use std::collections::BTreeMap;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::error::PartError;
use crate::platform::{Platform, PlatformChoice};
use crate::{Blob, Digest, ImageError, ImageFault, ImageManifest, limits};

/// How the media types of manifests and indexes start.
const DOCUMENT_TYPES: [&str; 3] = [
    "application/vnd.oci.image.manifest.",
    "application/vnd.oci.image.index.",
    "application/vnd.docker.distribution.manifest.",
];

/// A manifest or an index. Its fields tell which, since its media type is optional.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct IndexDocument {
    schema_version: Option<u32>,
    #[serde(default, deserialize_with = "entries")]
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    pub digest: Digest,
    size: u64,
    media_type: Option<String>,
    artifact_type: Option<String>,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

/// An index's entries. One whose digest is of another algorithm must not spoil the rest.
fn entries<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<Descriptor>>, D::Error> {
    let Some(mut entries) = Option::<Vec<Value>>::deserialize(from)? else { return Ok(None) };
    let is_foreign = |entry: &Value| entry["digest"].as_str().is_some_and(|it| !it.starts_with("sha256:"));
    if !entries.iter().all(is_foreign) {
        entries.retain(|entry| !is_foreign(entry));
    }
    serde_json::from_value(entries.into()).map_err(D::Error::custom)
}

impl Descriptor {
    pub fn blob(&self) -> Blob {
        Blob { digest: self.digest.clone(), bytes: self.size }
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// Whether it leads to an image, and not to an attestation, a signature or the like.
    pub fn is_image(&self) -> bool {
        let is_config =
            |kind: &str| kind.ends_with("image.config.v1+json") || kind.ends_with("image.v1+json");
        let is_document =
            |kind: &str| kind.is_empty() || DOCUMENT_TYPES.iter().any(|start| kind.starts_with(start));
        self.media_type.as_deref().is_none_or(is_document)
            && !self.platform.as_ref().is_some_and(Platform::is_unknown)
            && self.annotation("vnd.docker.reference.type").is_none()
            && self.annotation("io.containerd.manifest.subject").is_none()
            && self.artifact_type.as_deref().is_none_or(is_config)
    }

    /// Lower is better.
    pub fn rank(&self) -> (PlatformChoice, bool) {
        (self.platform.as_ref().map(Platform::demand).unwrap_or_default(), self.platform.is_none())
    }
}

impl IndexDocument {
    pub fn parse(json: &[u8]) -> Result<IndexDocument, ImageFault> {
        serde_json::from_slice(json).map_err(ImageFault::malformed)
    }

    fn into_manifest(self) -> Result<ImageManifest, ImageFault> {
        if self.schema_version == Some(1) {
            return Err(ImageFault::Unsupported(
                "it has the obsolete schema 1; push it with a newer tool".into(),
            ));
        }
        let config =
            self.config.ok_or_else(|| ImageFault::malformed("it has neither config nor manifests"))?;
        let layers = self.layers.unwrap_or_default();
        if layers
            .iter()
            .filter_map(|layer| layer.media_type.as_ref())
            .any(|kind| kind.ends_with("+encrypted"))
        {
            return Err(ImageFault::Unsupported("its layers are encrypted; decrypt the image first".into()));
        }
        let manifest =
            ImageManifest { config: config.blob(), layers: layers.iter().map(Descriptor::blob).collect() };
        manifest.check_limits()?;
        Ok(manifest)
    }
}

/// Those of an index's images that may run on this host, the best first. There is at least one.
pub(crate) fn runnable(mut images: Vec<&Descriptor>) -> Result<Vec<&Descriptor>, ImageFault> {
    images.retain(|image| image.is_image());
    let offered: Vec<_> = images.iter().filter_map(|image| image.platform.as_ref()).collect();
    images.retain(|image| image.platform.as_ref().is_none_or(Platform::runs_here));
    images.sort_by_key(|image| image.rank());
    match (images.is_empty(), offered.is_empty()) {
        (false, _) => Ok(images),
        (true, false) => Err(Platform::lacking(offered)),
        (true, true) => Err(ImageFault::Unsupported("its index lists no container image".into())),
    }
}

/// A search for this host's manifest, below one image's top document.
pub(crate) struct Search<'a> {
    place: &'a str,
    fetch: &'a mut dyn FnMut(&Blob) -> Result<Vec<u8>, PartError>,
    fetched: u64,
}

impl<'a> Search<'a> {
    pub fn new(place: &'a str, fetch: &'a mut dyn FnMut(&Blob) -> Result<Vec<u8>, PartError>) -> Search<'a> {
        Search { place, fetch, fetched: 0 }
    }

    /// Fetches and checks a document that lies under `depth` indexes, and goes on from there.
    pub fn follow(&mut self, blob: &Blob, depth: u64) -> Result<ImageManifest, ImageError> {
        let place = format!("{}: manifest {}", self.place, blob.digest);
        let mut fetch = || -> Result<Vec<u8>, PartError> {
            self.fetched += 1;
            limits::DOCUMENTS.check(self.fetched)?;
            limits::DOCUMENT_BYTES.check(blob.bytes)?;
            let json = (self.fetch)(blob)?;
            blob.check(Blob::of(&json))?;
            Ok(json)
        };
        let json = fetch().map_err(|stop| stop.at(&place))?;
        self.enter(&json, depth).map_err(|stop| stop.at(&place))
    }

    pub fn enter(&mut self, json: &[u8], depth: u64) -> Result<ImageManifest, PartError> {
        let document = IndexDocument::parse(json)?;
        let Some(images) = &document.manifests else { return Ok(document.into_manifest()?) };
        limits::INDEX_DEPTH.check(depth + 1)?;
        let mut lack = None;
        for image in runnable(images.iter().collect())? {
            match self.follow(&image.blob(), depth + 1) {
                // An inner index need not say which platforms it has.
                Err(error @ ImageError::BadImage { fault: ImageFault::NoPlatform { .. }, .. }) => {
                    lack = Some(error)
                }
                outcome => return Ok(outcome?),
            }
        }
        Err(lack.expect("an index with nothing runnable was refused").into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::platform::ARCHITECTURE;

    fn entry(size: u64, variant: &str) -> Value {
        json!({
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "digest": Digest::of(b""),
            "size": size,
            "platform": {"os": "linux", "architecture": ARCHITECTURE, "variant": variant},
        })
    }

    fn runnable_sizes(entries: &[Value]) -> Result<Vec<u64>, ImageFault> {
        let index =
            IndexDocument::parse(json!({"manifests": entries}).to_string().as_bytes())?.manifests.unwrap();
        Ok(runnable(index.iter().collect())?.iter().map(|image| image.size).collect())
    }

    #[test]
    fn an_entry_of_an_unknown_type_or_algorithm_is_passed_over() {
        let (mut text, mut hashed_otherwise) = (entry(1, ""), entry(2, ""));
        text["mediaType"] = json!("application/xml");
        hashed_otherwise["digest"] = json!(format!("sha512:{}", "0".repeat(128)));
        assert_eq!(runnable_sizes(&[text, hashed_otherwise.clone(), entry(3, "")]).unwrap(), [3]);
        assert!(runnable_sizes(&[hashed_otherwise]).unwrap_err().to_string().contains("sha512"));
    }

    #[test]
    fn the_variant_that_most_processors_run_comes_first() {
        let entries = [entry(5, "other"), entry(4, "v4"), entry(3, "v3"), entry(2, "v2"), entry(1, "")];
        assert_eq!(runnable_sizes(&entries).unwrap(), [1, 2, 3, 4, 5]);
    }
}
