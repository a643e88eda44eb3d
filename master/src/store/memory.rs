//! A store and a shelf in memory, for an embedded cluster and for the simulator. Clones share their content.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Change, Shelf, Store, StoreError, Visitor};

type Shared<K> = Arc<Mutex<BTreeMap<K, Vec<u8>>>>;

/// A [`Store`] that lasts as long as its clones.
#[derive(Clone, Default)]
pub struct MemoryStore(Shared<Vec<u8>>);

/// A [`Shelf`] that lasts as long as its clones.
#[derive(Clone, Default)]
pub struct MemoryShelf(Shared<u64>);

fn locked<K>(shared: &Shared<K>) -> MutexGuard<'_, BTreeMap<K, Vec<u8>>> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Store for MemoryStore {
    fn name(&self) -> String {
        "the store in memory".into()
    }

    fn commit(&mut self, changes: &[Change]) -> Result<(), StoreError> {
        let mut rows = locked(&self.0);
        for change in changes {
            match change.clone() {
                Change::Put(key, value) => _ = rows.insert(key, value),
                Change::Delete(from, to) => rows.extract_if(from..to, |_, _| true).for_each(drop),
            }
        }
        Ok(())
    }

    fn scan(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError> {
        for (key, value) in locked(&self.0).range(from.to_vec()..).take_while(|(key, _)| key[..] < *to) {
            if !visit(key, value)? {
                break;
            }
        }
        Ok(())
    }
}

impl Shelf for MemoryShelf {
    fn name(&self, segment: u64) -> String {
        format!("segment {segment} in memory")
    }

    fn list(&mut self) -> Result<Vec<(u64, u64)>, StoreError> {
        Ok(locked(&self.0).iter().map(|(&segment, bytes)| (segment, bytes.len() as u64)).collect())
    }

    fn write(&mut self, segment: u64, offset: u64, bytes: &[u8]) -> Result<(), StoreError> {
        let mut segments = locked(&self.0);
        let whole = segments.entry(segment).or_default();
        whole.resize(offset as usize, 0);
        whole.extend_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, segment: u64, offset: u64, bytes: usize) -> Result<Vec<u8>, StoreError> {
        let found = locked(&self.0)
            .get(&segment)
            .and_then(|whole| Some(whole.get(offset as usize..)?.get(..bytes)?.to_vec()));
        found.ok_or_else(|| StoreError(format!("{} is cut short", self.name(segment))))
    }

    fn remove(&mut self, segment: u64) {
        locked(&self.0).remove(&segment);
    }
}
