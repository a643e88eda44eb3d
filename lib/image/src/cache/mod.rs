//! An agent's unpacked images.
//!
//! `layers/DIFF_ID/` has a layer's inodes under their numbers, and its list of changes. `roots/ID/` is an
//! image's whole tree, of hard links to those inodes. `records/ID` says how that root runs and which layers it
//! has, and was modified when the root was last used. `tags/` has what names last meant. All else is made in
//! `work/` and renamed into place.

mod collect;
mod compose;
mod inode;
mod run_config;
mod unpack;
mod work;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use kaon_blobs::disk::{self, DataDir, Lock};
pub use run_config::RunConfig;
use serde::{Deserialize, Serialize};
use work::WorkDir;

use crate::config::ParsedConfig;
use crate::error::{OnDisk, PartError};
use crate::tree::FileTree;
use crate::{Blob, BlobSource, Digest, ImageError, ImageFault, ImageManifest, limits};

const LAYERS: &str = "layers";
const ROOTS: &str = "roots";
const RECORDS: &str = "records";
const TAGS: &str = "tags";
const WORK: &str = "work";
/// In a root's work directory: the layers that it will need.
const CLAIM: &str = "claim";

/// Unpacked images, in a directory that several threads and processes may share.
#[derive(Clone, Debug)]
pub struct Cache {
    dir: DataDir,
}

/// An image's files, which are not collected while this lives.
#[derive(Debug)]
pub struct UnpackedImage {
    /// The image's id.
    pub id: Digest,
    /// Its tree. Other images share the inodes, so nothing may write to it.
    pub dir: PathBuf,
    /// How it runs.
    pub config: RunConfig,
    _lock: Lock,
}

#[derive(Serialize, Deserialize)]
struct RootRecord {
    config: RunConfig,
    layers: Vec<Digest>,
}

#[derive(Serialize, Deserialize)]
struct TagRecord {
    id: Digest,
    seen_us: u64,
}

impl Cache {
    /// Touches nothing: the directory is made at the first write.
    pub fn new(dir: impl Into<PathBuf>) -> Cache {
        Cache { dir: DataDir { path: dir.into() } }
    }

    /// Holds each root, under its id's hexadecimal digits.
    pub fn roots_dir(&self) -> PathBuf {
        self.dir.path.join(ROOTS)
    }

    /// The image's root, if it is ready.
    pub fn get(&self, id: &Digest) -> Result<Option<UnpackedImage>, ImageError> {
        self.dir.exists()?;
        let dir = self.path(ROOTS, id);
        let Some(lock) = work::lock_dir(&dir, |file| file.lock_shared().map(|()| true))? else {
            return Ok(None);
        };
        let Some(RootRecord { config, .. }) = disk::read_json(&self.path(RECORDS, id))? else {
            return Ok(None);
        };
        self.mark_used(id);
        Ok(Some(UnpackedImage { id: id.clone(), dir, config, _lock: lock }))
    }

    /// Makes the image's root, taking from `source` only what is not here. Waits for whoever else is making
    /// the same root or one of its layers.
    pub fn prepare(
        &self,
        manifest: &ImageManifest,
        source: &mut dyn BlobSource,
    ) -> Result<UnpackedImage, ImageError> {
        let id = manifest.id();
        if let Some(root) = self.get(id)? {
            return Ok(root);
        }
        manifest.check_limits().map_err(|fault| fault.at(format_args!("image {id}")))?;
        self.create()?;
        let work = WorkDir::take(self.work_path(ROOTS, id))?;
        if let Some(root) = self.get(id)? {
            return Ok(root);
        }
        self.build(manifest, source, &work.dir).map_err(|stop| stop.at(format_args!("image {id}")))?;
        // No collection can have come between, since it would need `work`.
        self.get(id)?.ok_or(io::ErrorKind::NotFound).on_disk(&self.path(ROOTS, id))
    }

    /// Deletes the roots that nobody holds and that have not been used for `unused_for`, then the layers that
    /// no root needs, and what a crash left. A root that is held counts as used now.
    pub fn collect(&self, unused_for: Duration) -> Result<(), ImageError> {
        if self.dir.exists()? { collect::collect(self, unused_for) } else { Ok(()) }
    }

    /// Notes that a registry's `name` means the image `id` now.
    pub fn cache_tag(&self, name: &str, id: &Digest) -> Result<(), ImageError> {
        self.create()?;
        Ok(self
            .dir
            .write_json(&self.tag_path(name), &TagRecord { id: id.clone(), seen_us: disk::now_us() })?)
    }

    /// What `name` last meant, and how long ago that was.
    pub fn cached_tag(&self, name: &str) -> Option<(Digest, Duration)> {
        self.dir.exists().ok()?;
        let tag: TagRecord = disk::read_json(&self.tag_path(name)).ok()??;
        // After the clock was set back, a tag must not look fresh until the clock has caught up.
        Some((tag.id, Duration::from_micros(disk::now_us().abs_diff(tag.seen_us))))
    }

    fn build(
        &self,
        manifest: &ImageManifest,
        source: &mut dyn BlobSource,
        work: &Path,
    ) -> Result<(), PartError> {
        let id = manifest.id();
        let ParsedConfig { diff_ids, process } = fetch_config(manifest, source)?;
        {
            let (_lock, claim) = (self.dir.lock()?, work.join(CLAIM));
            fs::write(&claim, serde_json::to_vec(&diff_ids).on_disk(&claim)?).on_disk(&claim)?;
        }
        let layers: Vec<_> = diff_ids.iter().map(|diff_id| self.path(LAYERS, diff_id)).collect();
        let mut tree = FileTree::default();
        for (place, (blob, diff_id)) in manifest.layers.iter().zip(&diff_ids).enumerate() {
            let mut apply = || -> Result<(), PartError> {
                self.fetch_layer(blob, diff_id, source)?;
                Ok(tree.apply(&unpack::changes(&layers[place])?)?)
            };
            apply()
                .map_err(|stop| stop.at(format_args!("image {id}: layer {} ({})", place + 1, blob.digest)))?;
        }
        let read = |path| -> Result<String, PartError> {
            let Some(origin) = tree.file(path) else { return Ok(String::new()) };
            let path = unpack::inode_path(&layers[origin.layer], origin.change);
            limits::DOCUMENT_BYTES.check(fs::metadata(&path).on_disk(&path)?.len())?;
            Ok(String::from_utf8_lossy(&fs::read(&path).on_disk(&path)?).into_owned())
        };
        let config = RunConfig::resolve(process, &read("/etc/passwd")?, &read("/etc/group")?)?;
        tree.make_working_dir(&config.directory)?;
        let (draft, dir) = (work.join("root"), self.path(ROOTS, id));
        compose::write(&tree, &layers, &draft)?;
        self.dir.write_json(&self.path(RECORDS, id), &RootRecord { config, layers: diff_ids })?;
        // If only the record was lost, the root may be in use, and is the same anyway.
        if !dir.exists() {
            work::publish(&draft, &dir)?;
        }
        Ok(())
    }

    fn fetch_layer(
        &self,
        blob: &Blob,
        diff_id: &Digest,
        source: &mut dyn BlobSource,
    ) -> Result<(), PartError> {
        let dir = self.path(LAYERS, diff_id);
        if dir.exists() {
            return Ok(());
        }
        let work = WorkDir::take(self.work_path(LAYERS, diff_id))?;
        if !dir.exists() {
            let draft = work.dir.join("layer");
            unpack::unpack(source, blob, diff_id, &draft)?;
            work::publish(&draft, &dir)?;
        }
        Ok(())
    }

    fn create(&self) -> Result<(), ImageError> {
        self.dir.create(&[LAYERS, ROOTS, RECORDS, TAGS, WORK])?;
        // Images hold setuid files, and someone else may have made the directory.
        fs::set_permissions(&self.dir.path, fs::Permissions::from_mode(0o700)).on_disk(&self.dir.path)
    }

    fn mark_used(&self, id: &Digest) {
        // At worst the root is collected early, which is no reason to fail a job.
        let _ = File::open(self.path(RECORDS, id)).and_then(|record| record.set_modified(SystemTime::now()));
    }

    fn tag_path(&self, name: &str) -> PathBuf {
        self.path(TAGS, &Digest::of(name.as_bytes()))
    }

    fn work_path(&self, part: &str, digest: &Digest) -> PathBuf {
        self.dir.path.join(WORK).join(format!("{part}-{}", digest.hex()))
    }

    fn path(&self, part: &str, digest: &Digest) -> PathBuf {
        self.dir.path.join(part).join(digest.hex())
    }
}

fn fetch_config(manifest: &ImageManifest, source: &mut dyn BlobSource) -> Result<ParsedConfig, ImageError> {
    let (blob, mut json) = (&manifest.config, Vec::new());
    let read = source.open(blob).and_then(|reader| reader.take(blob.bytes + 1).read_to_end(&mut json));
    read.map_err(|cause| unpack::fetch_failure(blob, cause))?;
    let config = blob
        .check(Blob::of(&json))
        .map_err(ImageFault::from)
        .and_then(|()| ParsedConfig::parse(&json, manifest.layers.len()));
    config.map_err(|fault| fault.at(format_args!("image {}: config", blob.digest)))
}
