//! Finds one image's parts by an archive's `index.json` or `manifest.json`.

use serde::Deserialize;

use super::members::ArchiveMembers;
use crate::error::{PartError, listed};
use crate::index::{Descriptor, IndexDocument, Search, runnable};
use crate::reference::Reference;
use crate::{Blob, Digest, ImageError, ImageFault, limits};

/// A config or a layer, as the archive describes it. The description is not verified yet.
pub(super) struct ArchivePart {
    pub member: String,
    pub digest: Option<Digest>,
    pub bytes: Option<u64>,
}

pub(super) struct ArchiveListing {
    pub config: ArchivePart,
    pub layers: Vec<ArchivePart>,
}

/// An image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl ArchiveListing {
    pub fn find(members: &mut ArchiveMembers, name: &str) -> Result<ArchiveListing, ImageError> {
        let wanted = Reference::parse(name)?;
        let index = match members.document("index.json") {
            Err(PartError::Fault(ImageFault::Missing)) => None,
            json => {
                let index = json.and_then(|json| Ok(IndexDocument::parse(&json)?));
                Some(
                    index.map_err(|stop| stop.at(members.place("index.json")))?.manifests.unwrap_or_default(),
                )
            }
        };
        // Docker 25 leaves an image without a tag out of its index.
        if index.as_ref().is_none_or(Vec::is_empty) {
            match members.document("manifest.json") {
                Err(PartError::Fault(ImageFault::Missing)) => {}
                json => {
                    let listing = json.and_then(|json| Ok(pick_saved(&json, name, &wanted)?));
                    return listing.map_err(|stop| stop.at(members.place("manifest.json")));
                }
            }
        }
        let place = members.path.display().to_string();
        let index = index.ok_or_else(|| ImageFault::NotAnImage.at(&place))?;
        let top = pick_indexed(&index, name, &wanted).map_err(|fault| fault.at(&place))?;
        let manifest = Search::new(&place, &mut |blob| members.document(&ArchivePart::of(blob).member))
            .follow(&top, 1)?;
        Ok(ArchiveListing {
            config: ArchivePart::of(&manifest.config),
            layers: manifest.layers.iter().map(ArchivePart::of).collect(),
        })
    }
}

impl ArchivePart {
    fn of(blob: &Blob) -> ArchivePart {
        let member = format!("blobs/sha256/{}", blob.digest.hex());
        ArchivePart { member, digest: Some(blob.digest.clone()), bytes: Some(blob.bytes) }
    }
}

fn label(image: &Descriptor) -> Option<&str> {
    image.annotation("io.containerd.image.name").or(image.annotation("org.opencontainers.image.ref.name"))
}

fn is_named(label: &str, wanted: &Reference) -> bool {
    Reference::parse(label).is_ok_and(|label| label.names_the_same_as(wanted))
}

fn pick_indexed(index: &[Descriptor], name: &str, wanted: &Reference) -> Result<Blob, ImageFault> {
    let all = || index.iter().filter(|image| image.is_image());
    let tests: [&dyn Fn(&Descriptor) -> bool; 4] = [
        &|image| wanted.digest.as_ref() == Some(&image.digest),
        &|image| label(image).is_some_and(|label| is_named(label, wanted)),
        // Most layouts label an image with its tag alone.
        &|image| label(image).is_some_and(|label| wanted.tag.as_deref() == Some(label)),
        &|_| true,
    ];
    let mut matches = tests.iter().map(|test| all().filter(|image| test(image)).collect::<Vec<_>>());
    let images = runnable(matches.find(|images| !images.is_empty()).unwrap_or_default())?;
    let best = images[0];
    let is_rival = |image: &&Descriptor| image.rank() == best.rank() || label(image) != label(best);
    if images.iter().any(|image| image.digest != best.digest && is_rival(image)) {
        let stem = name.split('@').next().unwrap_or(name);
        let is_shared = |own: &str| images.iter().filter(|image| label(image) == Some(own)).nth(1).is_some();
        let held = all().take(100).map(|image| match label(image) {
            Some(label) if !is_shared(label) => label.to_owned(),
            _ => format!("{stem}@{}", image.digest),
        });
        return Err(ImageFault::Ambiguous { name: name.into(), held: listed(held) });
    }
    Ok(best.blob())
}

fn pick_saved(json: &[u8], name: &str, wanted: &Reference) -> Result<ArchiveListing, ImageFault> {
    let images: Vec<SavedImage> = serde_json::from_slice(json).map_err(ImageFault::malformed)?;
    // A config is named `HEX.json`, `sha256:HEX` or `blobs/sha256/HEX`, depending on the tool.
    let id = |image: &SavedImage| {
        Digest::from_hex(image.config.trim_end_matches(".json").rsplit(['/', ':']).next()?)
    };
    let is_wanted = |image: &&SavedImage| {
        image.repo_tags.iter().flatten().any(|tag| is_named(tag, wanted))
            || wanted.digest.is_some() && id(image) == wanted.digest
    };
    let first = images.first().ok_or_else(|| ImageFault::Unsupported("it lists no image".into()))?;
    let only = images.iter().all(|image| image.config == first.config).then_some(first);
    let Some(image) = images.iter().find(is_wanted).or(only) else {
        let stem = name.split('@').next().unwrap_or(name);
        let held = images.iter().flat_map(|image| match &image.repo_tags {
            Some(tags) if !tags.is_empty() => tags.clone(),
            _ => id(image).map(|id| format!("{stem}@{id}")).into_iter().collect(),
        });
        return Err(ImageFault::Ambiguous { name: name.into(), held: listed(held) });
    };
    let layers = image.layers.as_deref().unwrap_or_default();
    limits::LAYERS.check(layers.len())?;
    Ok(ArchiveListing {
        config: ArchivePart { member: image.config.clone(), digest: id(image), bytes: None },
        layers: layers
            .iter()
            .map(|member| ArchivePart { member: member.clone(), digest: None, bytes: None })
            .collect(),
    })
}
