//! Lists, adds and removes the names of imported images, without taking an image from a service that uses it.

use std::collections::BTreeMap;

use kaon_blobs::Blob;
use kaon_image::{ImageManifest, ImportedImage, Library};
use kaon_schema::message::{AskImages, Denial, Denied, ImageBlob, ImageInfo, ImageList};
use kaon_schema::{InvalidJob, Template};

use super::denials::denied;

const IMAGES_PER_LIST: usize = 128;

/// The id of each image that a service uses, and the name of one such service. It has none if only a rollback needs it.
pub(crate) type ImagesInUse = BTreeMap<String, Option<String>>;

/// Checks that a template's image has a name that a library or a registry could know.
pub(crate) fn check_image(template: &Template) -> Result<(), InvalidJob> {
    let is_valid = template.container.as_ref().is_none_or(|it| kaon_image::canonical_name(&it.image).is_ok());
    if is_valid { Ok(()) } else { Err(InvalidJob::Image) }
}

/// Finds images by id or by name, or else lists one page of them.
pub(super) fn list(
    library: &Library,
    AskImages { name, id, after, .. }: AskImages,
) -> Result<ImageList, Denied> {
    if id.is_empty() && !name.is_empty() {
        return library.get(&name).map(list_of_one).map_err(denied);
    }
    let is_wanted = |image: &ImportedImage| {
        if id.is_empty() { image.name > after } else { image.manifest.id().to_string() == id }
    };
    let wanted = library.list().map_err(denied)?.into_iter().filter(is_wanted);
    let images = Vec::from_iter(wanted.take(IMAGES_PER_LIST).map(image_info));
    Ok(ImageList { last: images.len() < IMAGES_PER_LIST, images, copies_version: 0 })
}

/// If the name stood for another image that a service uses, that image stays as `NAME@ID`.
pub(super) fn add(library: &Library, image: &ImageInfo, in_use: &ImagesInUse) -> Result<ImageList, Denied> {
    let layers = image.layers.iter().map(parse_blob).collect::<Result<_, _>>()?;
    let manifest = ImageManifest { config: parse_blob(&image.config)?, layers };
    if let Ok(old) = library.get(&image.name)
        && let old_id = old.manifest.id()
        && old_id != manifest.id()
        && in_use.contains_key(&old_id.to_string())
    {
        let without_digest = old.name.split('@').next().unwrap_or_default();
        library.put(&format!("{without_digest}@{old_id}"), &old.manifest).map_err(denied)?;
    }
    library.put(&image.name, &manifest).map(list_of_one).map_err(denied)
}

pub(super) fn remove(library: &Library, name: &str, in_use: &ImagesInUse) -> Result<ImageList, Denied> {
    if let Ok(image) = library.get(name)
        && let Some(Some(service)) = in_use.get(&image.manifest.id().to_string())
    {
        let message = format!("service {service} has the image {name}; update or remove that first");
        return Err(Denied::new(Denial::Conflict, message));
    }
    library.remove(name).map(list_of_one).map_err(denied)
}

/// Removes the `NAME@ID` images that no service uses any more.
pub(super) fn remove_replaced(library: &Library, in_use: &ImagesInUse) {
    for ImportedImage { name, manifest, .. } in library.list().unwrap_or_default() {
        let id = manifest.id().to_string();
        if name.ends_with(&id) && !in_use.contains_key(&id) {
            let _ = library.remove(&name);
        }
    }
}

pub(super) fn parse_blob(blob: &ImageBlob) -> Result<Blob, Denied> {
    Ok(Blob { digest: blob.digest.parse().map_err(denied)?, bytes: blob.bytes })
}

fn list_of_one(image: ImportedImage) -> ImageList {
    ImageList { images: vec![image_info(image)], last: true, copies_version: 0 }
}

pub(crate) fn image_info(ImportedImage { name, manifest, imported_us }: ImportedImage) -> ImageInfo {
    let to_wire = |blob: &Blob| ImageBlob { digest: blob.digest.to_string(), bytes: blob.bytes };
    let layers = manifest.layers.iter().map(to_wire).collect();
    ImageInfo { name, config: to_wire(&manifest.config), layers, imported_us }
}
