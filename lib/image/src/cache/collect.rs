//! Deletes what is no longer used.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::Path;
use std::time::Duration;

use kaon_blobs::disk::{self, ABANDONED_AFTER};

use super::work::{self, WorkDir};
use super::{CLAIM, Cache, LAYERS, RECORDS, ROOTS, RootRecord, TAGS, TagRecord, WORK};
use crate::error::OnDisk;
use crate::{Digest, ImageError};

pub(super) fn collect(cache: &Cache, unused_for: Duration) -> Result<(), ImageError> {
    let list = |part| cache.dir.list(part);
    // Things are moved here in one step under their locks, and deleted at leisure.
    let trash = WorkDir::take(cache.dir.path.join(WORK).join("trash"))?;
    for left in list(WORK)?.iter().filter(|left| left.is_dir()) {
        WorkDir::try_take(left)?;
    }
    let ids: BTreeSet<_> =
        list(ROOTS)?.iter().chain(&list(RECORDS)?).filter_map(|path| disk::digest_of(path)).collect();
    for id in ids {
        collect_root(cache, &id, unused_for, &trash.dir)?;
    }
    collect_layers(cache, &trash.dir)?;
    for path in list(TAGS)? {
        let is_ready = disk::read_json(&path)
            .ok()
            .flatten()
            .is_some_and(|tag: TagRecord| cache.path(ROOTS, &tag.id).exists());
        // A tag may be noted before its root is made.
        if !is_ready && disk::age(&path).is_some_and(|age| age >= unused_for.max(ABANDONED_AFTER)) {
            disk::delete(&path)?;
        }
    }
    cache.dir.sweep_scratch()?;
    Ok(())
}

fn collect_root(cache: &Cache, id: &Digest, unused_for: Duration, trash: &Path) -> Result<(), ImageError> {
    let Some(_work) = WorkDir::try_take(&cache.work_path(ROOTS, id))? else { return Ok(()) };
    let (dir, record) = (cache.path(ROOTS, id), cache.path(RECORDS, id));
    if dir.exists() {
        let Some(_lock) = work::lock_dir(&dir, work::try_exclusive)? else {
            cache.mark_used(id);
            return Ok(());
        };
        if disk::age(&record).is_some_and(|age| age < unused_for) {
            return Ok(());
        }
        fs::rename(&dir, trash.join(format!("{ROOTS}-{}", id.hex()))).on_disk(&dir)?;
    }
    Ok(disk::delete(&record)?)
}

fn collect_layers(cache: &Cache, trash: &Path) -> Result<(), ImageError> {
    let list = |part| cache.dir.list(part);
    // No claim is made meanwhile. Claims are read first, because each ends only after its record is written.
    let _lock = cache.dir.lock()?;
    let mut needed: HashSet<Digest> = HashSet::new();
    for work in list(WORK)? {
        needed.extend(disk::read_json::<Vec<Digest>>(&work.join(CLAIM)).ok().flatten().unwrap_or_default());
    }
    // A root has its own links to its files, so a damaged record costs at most another fetch.
    for path in list(RECORDS)? {
        if let Ok(Some(RootRecord { layers, .. })) = disk::read_json(&path) {
            needed.extend(layers);
        }
    }
    for dir in list(LAYERS)? {
        if let Some(diff_id) = disk::digest_of(&dir).filter(|diff_id| !needed.contains(diff_id)) {
            fs::rename(&dir, trash.join(format!("{LAYERS}-{}", diff_id.hex()))).on_disk(&dir)?;
        }
    }
    Ok(())
}
