//! Names. A name holds a record, such as an image's manifest, and keeps the blobs that the record refers to.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::blob::Blob;
use crate::digest::Digest;
use crate::disk;
use crate::error::BlobError;
use crate::store::{BlobStore, NAMES};

/// What a name holds. It is stored as JSON, and all names of one store hold the same type.
pub trait NamedRecord: Serialize + DeserializeOwned {
    /// The blobs that it keeps, each once.
    fn blobs(&self) -> impl Iterator<Item = &Blob>;
}

impl BlobStore {
    /// A store whose names hold an `R`. The directory is made at the first write.
    pub fn with_names<R: NamedRecord>(dir: impl Into<PathBuf>) -> Self {
        Self { named_blobs: Self::blobs_of_records::<R>, ..Self::new(dir) }
    }

    /// Every name's record, in no order.
    pub fn records<R: NamedRecord>(&self) -> Result<Vec<R>, BlobError> {
        self.dir.exists()?;
        let mut records = Vec::new();
        for path in self.dir.list(NAMES)? {
            if disk::digest_of(&path).is_some()
                && let Some(record) = disk::read_json(&path)?
            {
                records.push(record);
            }
        }
        Ok(records)
    }

    /// The record of this name.
    pub fn record<R: NamedRecord>(&self, name: &str) -> Result<Option<R>, BlobError> {
        self.dir.exists()?;
        disk::read_json(&self.name_path(name))
    }

    /// Sets a name durably and atomically, and releases one pin of each of its blobs. Fails if a blob is missing.
    pub fn set_name(&self, name: &str, record: &impl NamedRecord) -> Result<(), BlobError> {
        let _lock = self.dir.lock_if_exists()?;
        if let Some(missing) = record.blobs().find(|blob| !self.contains(blob)) {
            return Err(BlobError::NotFound(missing.digest.to_string()));
        }
        self.dir.write_json(&self.name_path(name), record)?;
        // The name is set. The next collection reports a failure to clean up.
        for blob in record.blobs() {
            let _ = self.unpin(&blob.digest);
        }
        let _ = self.collect_locked();
        Ok(())
    }

    /// Removes a name, and deletes the blobs that only it kept. Returns its record, if it existed.
    pub fn remove_name<R: NamedRecord>(&self, name: &str) -> Result<Option<R>, BlobError> {
        let _lock = self.dir.lock_if_exists()?;
        let Some(record) = self.record(name)? else { return Ok(None) };
        disk::delete(&self.name_path(name))?;
        // Otherwise a crash could bring the name back without its blobs.
        disk::sync(&self.dir.path.join(NAMES))?;
        let _ = self.collect_locked();
        Ok(Some(record))
    }

    fn blobs_of_records<R: NamedRecord>(&self) -> Result<HashSet<Digest>, BlobError> {
        Ok(self.records::<R>()?.iter().flat_map(R::blobs).map(|blob| blob.digest.clone()).collect())
    }

    fn name_path(&self, name: &str) -> PathBuf {
        self.path(NAMES, &Digest::of(name.as_bytes()))
    }
}
