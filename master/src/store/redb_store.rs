//! The store of a single master: one redb file.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use redb::{CompactionMode, Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::{Store, StoreChange, StoreError, Visitor};

const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
const CACHE_BYTES: usize = 8 << 20;
const PAGE_BYTES: u64 = 4096;
/// The file is compacted once what was deleted is this much, and a quarter of its size.
const MIN_WASTE_BYTES: u64 = 8 << 20;

/// A [`Store`] in a file, which it locks.
pub struct RedbStore {
    path: PathBuf,
    /// Absent after an error, which redb never gets over, until it is next needed.
    database: Option<Database>,
    deleted_bytes: u64,
}

impl RedbStore {
    /// Opens the file, and checks every page of it. Makes it if there is none, and `may_be_new`.
    pub fn open(path: &Path, may_be_new: bool) -> Result<Self, StoreError> {
        let mut store = Self { path: path.to_owned(), database: None, deleted_bytes: 0 };
        if may_be_new && !path.exists() {
            store.create().map_err(|error| store.describe(error))?;
        }
        store.pad_truncated_file().map_err(|error| store.describe(error))?;
        store.with(|_| Ok(()))?;
        Ok(store)
    }

    /// It gets its name only once it is whole, so an empty file is never taken for a new one.
    fn create(&self) -> Result<(), redb::Error> {
        let draft = self.path.with_extension("new");
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let database = Database::create(&draft)?;
        let transaction = database.begin_write()?;
        transaction.open_table(ROWS)?;
        transaction.commit()?;
        database.close()?;
        fs::rename(&draft, &self.path)?;
        Ok(File::open(self.path.parent().unwrap_or(Path::new(".")))?.sync_all()?)
    }

    /// redb refuses a file that has lost its end, which is mostly spare room. Its check then shows whether it was.
    fn pad_truncated_file(&self) -> Result<(), redb::Error> {
        let (file, size) = (File::options().write(true).open(&self.path)?, fs::metadata(&self.path)?.len());
        let wanted = match Self::builder().open_read_only(&self.path) {
            _ if size < PAGE_BYTES => size,
            Err(error) => error
                .to_string()
                .split_once("layout_len=")
                .and_then(|(_, it)| it.parse().ok())
                .unwrap_or(size),
            Ok(_) => size,
        };
        if wanted.next_multiple_of(PAGE_BYTES) > size && size >= PAGE_BYTES {
            tracing::warn!(
                "{} has lost its end, and is padded to see whether that held anything",
                self.path.display()
            );
            file.set_len(wanted.next_multiple_of(PAGE_BYTES))?;
        }
        Ok(())
    }

    fn builder() -> redb::Builder {
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        builder
    }

    fn with<T>(
        &mut self,
        work: impl FnOnce(&mut Database) -> Result<T, redb::Error>,
    ) -> Result<T, StoreError> {
        let opened = self.database.take().map_or_else(|| Self::builder().open(&self.path), Ok);
        let outcome = opened.map_err(redb::Error::from).and_then(|mut database| {
            let done = work(&mut database)?;
            self.database = Some(database);
            Ok(done)
        });
        outcome.inspect_err(|_| self.forget_cached_pages()).map_err(|error| self.describe(error))
    }

    /// After a failed sync, Linux keeps the pages that it could not write, and takes them for written. The next open
    /// would find that commit whole, and later ones would build on what the disk never got.
    fn forget_cached_pages(&self) {
        if let Ok(file) = File::open(&self.path) {
            // Only pages that no write waits for are dropped.
            let _ = file.sync_data();
            let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed);
        }
    }

    fn describe(&self, error: redb::Error) -> StoreError {
        match error {
            redb::Error::Corrupted(why) => StoreError::new(format!("{} is damaged: {why}", self.name())),
            redb::Error::Io(error) => StoreError::new(format!("{}: {error}", self.name())),
            other => StoreError::new(format!("{}: {other}", self.name())),
        }
    }
}

impl Store for RedbStore {
    fn name(&self) -> String {
        self.path.display().to_string()
    }

    fn commit(&mut self, changes: &[StoreChange]) -> Result<(), StoreError> {
        self.deleted_bytes += self.with(|database| {
            let (transaction, mut deleted_bytes) = (database.begin_write()?, 0);
            let mut rows = transaction.open_table(ROWS)?;
            for change in changes {
                match change {
                    StoreChange::Put(key, value) => _ = rows.insert(&key[..], &value[..])?,
                    StoreChange::Delete(from, to) => rows.retain_in(&from[..]..&to[..], |key, value| {
                        deleted_bytes += (key.len() + value.len()) as u64;
                        false
                    })?,
                }
            }
            drop(rows);
            transaction.commit()?;
            Ok(deleted_bytes)
        })?;
        Ok(())
    }

    fn scan(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError> {
        self.with(|database| {
            for row in database.begin_read()?.open_table(ROWS)?.range(from..to)? {
                let (key, value) = row?;
                match visit(key.value(), value.value()) {
                    Ok(true) => {}
                    other => return Ok(other.map(drop)),
                }
            }
            Ok(Ok(()))
        })?
    }

    fn compact(&mut self) -> Result<(), StoreError> {
        let size = || fs::metadata(&self.path).map_or(0, |file| file.len());
        if self.deleted_bytes >= MIN_WASTE_BYTES && self.deleted_bytes >= size() / 4 {
            self.deleted_bytes = 0;
            self.with(|database| Ok(database.compact(CompactionMode::Balanced)?))?;
        }
        Ok(())
    }
}
