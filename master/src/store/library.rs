//! What every one of several masters should have in its library: the images, and the bundles that the store has no room for.

use std::collections::BTreeMap;

use kaon_blobs::Blob;
use kaon_image::{ImageManifest, ImportedImage, Library};
use serde::{Deserialize, Serialize};

use super::bundle_copies::{digest_of, key};
use super::rows::RowKind;
use super::{Store, StoreError};
use crate::ids::hash_name;

/// The last change of an image's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoredImage {
    pub name: String,
    /// In Unix time, and later than the change before.
    pub changed_us: u64,
    /// Absent for a name that was removed. Its row stays, so that a master which was away doesn't bring it back.
    pub manifest: Option<ImageManifest>,
}

impl StoredImage {
    pub fn of(ImportedImage { name, manifest, imported_us }: ImportedImage) -> Self {
        Self { name, changed_us: imported_us, manifest: Some(manifest) }
    }
}

/// By name.
#[derive(Default)]
pub(crate) struct StoredImages(pub BTreeMap<String, StoredImage>);

impl StoredImages {
    pub fn read(store: &mut dyn Store) -> Result<Self, StoreError> {
        let mut images = BTreeMap::new();
        RowKind::Image.scan(store, &[], &[], |[_], image: StoredImage| {
            images.insert(image.name.clone(), image);
            true
        })?;
        Ok(Self(images))
    }

    /// Whether a library's image is later than what is stored. It is if it was imported under a single master, or by a
    /// release that stored no images.
    pub fn is_behind(&self, image: &ImportedImage) -> bool {
        self.0.get(&image.name).is_none_or(|stored| stored.changed_us < image.imported_us)
    }

    /// Gives a library these names, but keeps its later ones. Returns whether it has all the blobs for that.
    pub fn apply_to(&self, library: &Library) -> bool {
        let (mut has_all_blobs, mut outdated) = (true, Vec::new());
        for StoredImage { name, changed_us, manifest } in self.0.values() {
            let own = library.get(name).ok();
            if own.as_ref().is_some_and(|own| own.imported_us >= *changed_us) {
                continue;
            }
            let image = manifest.clone().map(|manifest| ImportedImage {
                name: name.clone(),
                manifest,
                imported_us: *changed_us,
            });
            let is_set = image.is_some_and(|image| library.blobs().set_name(name, &image).is_ok());
            has_all_blobs &= is_set || manifest.is_none();
            outdated.extend(own.filter(|_| !is_set));
        }
        // These go last, since another name may have needed their blobs.
        for image in outdated {
            has_all_blobs &= library.remove(&image.name).is_ok();
        }
        has_all_blobs
    }
}

pub(crate) fn write_images(store: &mut dyn Store, images: &[StoredImage]) -> Result<(), StoreError> {
    store.commit(&Vec::from_iter(
        images.iter().map(|image| RowKind::Image.put(&[hash_name(&image.name)], image)),
    ))
}

pub(crate) fn large_bundles(store: &mut dyn Store) -> Result<Vec<Blob>, StoreError> {
    let mut bundles = Vec::new();
    RowKind::LargeBundle.scan(store, &[], &[], |key, bytes| {
        bundles.extend(digest_of(key).map(|digest| Blob { digest, bytes }));
        true
    })?;
    Ok(bundles)
}

/// [`bundle_copies::delete`](super::bundle_copies::delete) removes it again.
pub(crate) fn add_large_bundle(store: &mut dyn Store, bundle: &Blob) -> Result<(), StoreError> {
    store.commit(&[RowKind::LargeBundle.put(&key(&bundle.digest), &bundle.bytes)])
}
