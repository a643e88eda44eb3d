//! Images in files: OCI layouts, and what `docker save` writes.

mod listing;
mod members;

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;

use listing::{ArchiveListing, ArchivePart};
use members::ArchiveMembers;

use crate::config::ParsedConfig;
use crate::error::PartError;
use crate::layer::{self, ExpectedLayer};
use crate::tree::FileTree;
use crate::{Blob, BlobSource, Digest, ImageError, ImageManifest};

/// One fully verified image in an archive.
pub struct Archive {
    members: ArchiveMembers,
    manifest: ImageManifest,
    names: HashMap<Digest, String>,
}

impl Archive {
    /// Opens a directory, a tar or a pipe, and reads all of the image that is for this host. `name` picks one
    /// if there are several. A pipe or a compressed tar is first copied to a nameless file in `$TMPDIR`.
    pub fn open(path: &Path, name: &str) -> Result<Archive, ImageError> {
        crate::canonical_name(name)?;
        let mut members = ArchiveMembers::open(path).map_err(|stop| stop.at(path.display()))?;
        let listing = ArchiveListing::find(&mut members, name)?;
        let config_place = members.place(format_args!("config {}", listing.config.member));
        let (config_blob, config) =
            read_config(&mut members, &listing).map_err(|stop| stop.at(&config_place))?;
        let mut names = HashMap::from([(config_blob.digest.clone(), listing.config.member)]);
        // Composing the layers here refuses now what an agent would refuse later.
        let (mut tree, mut layers) = (FileTree::default(), Vec::new());
        for (part, diff_id) in listing.layers.into_iter().zip(&config.diff_ids) {
            let place = members.place(format_args!("layer {} ({})", layers.len() + 1, part.member));
            let blob = read_layer(&mut members, &part, diff_id, &mut tree).map_err(|stop| stop.at(place))?;
            names.insert(blob.digest.clone(), part.member);
            layers.push(blob);
        }
        tree.make_working_dir(&config.process.directory()).map_err(|fault| fault.at(config_place))?;
        Ok(Archive { members, manifest: ImageManifest { config: config_blob, layers }, names })
    }

    /// The image's blobs.
    pub fn manifest(&self) -> &ImageManifest {
        &self.manifest
    }
}

impl BlobSource for Archive {
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>> {
        let name = self.names.get(&blob.digest).ok_or(io::ErrorKind::NotFound)?;
        match self.members.reader(name) {
            Ok(reader) => Ok(Box::new(reader)),
            Err(stop) => Err(io::Error::other(stop.at(self.members.place(name)))),
        }
    }
}

impl std::fmt::Debug for Archive {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Archive").field("path", &self.members.path).finish_non_exhaustive()
    }
}

fn read_config(
    members: &mut ArchiveMembers,
    listing: &ArchiveListing,
) -> Result<(Blob, ParsedConfig), PartError> {
    let ArchivePart { member, digest, bytes } = &listing.config;
    let json = members.document(member)?;
    let found = Blob::of(&json);
    let digest = digest.as_ref().unwrap_or(&found.digest).clone();
    Blob { digest, bytes: bytes.unwrap_or(found.bytes) }.check(found.clone())?;
    Ok((found, ParsedConfig::parse(&json, listing.layers.len())?))
}

fn read_layer(
    members: &mut ArchiveMembers,
    part: &ArchivePart,
    diff_id: &Digest,
    tree: &mut FileTree,
) -> Result<Blob, PartError> {
    let reader = members.reader(&part.member)?;
    let expected =
        ExpectedLayer { bytes: part.bytes.unwrap_or(reader.limit()), digest: part.digest.as_ref(), diff_id };
    let mut changes = Vec::new();
    let blob = layer::read(reader, expected, |cause| members.unreadable(cause), &mut |change, content| {
        changes.push(change);
        content.copy(|_, _| Ok(()))
    })?;
    tree.apply(&changes)?;
    Ok(blob)
}
