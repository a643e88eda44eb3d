//! A store, a segment store and a keyspace in memory, for an embedded cluster and for the simulator. Clones share their content.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Fence, KeyPage, Keyspace, SegmentStore, Store, StoreChange, StoreError, TxnLimits, Visitor};

type SharedMap<K> = Arc<Mutex<BTreeMap<K, Vec<u8>>>>;

/// A [`Store`] that lasts as long as its clones.
#[derive(Clone, Default)]
pub struct MemoryStore(SharedMap<Vec<u8>>);

/// A [`SegmentStore`] that lasts as long as its clones.
#[derive(Clone, Default)]
pub struct MemorySegmentStore(SharedMap<u64>);

fn locked<K>(shared: &SharedMap<K>) -> MutexGuard<'_, BTreeMap<K, Vec<u8>>> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Store for MemoryStore {
    fn name(&self) -> String {
        "the store in memory".into()
    }

    fn commit(&mut self, changes: &[StoreChange]) -> Result<(), StoreError> {
        let mut rows = locked(&self.0);
        for change in changes {
            match change.clone() {
                StoreChange::Put(key, value) => _ = rows.insert(key, value),
                StoreChange::Delete(from, to) => rows.extract_if(from..to, |_, _| true).for_each(drop),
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

impl SegmentStore for MemorySegmentStore {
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
        found.ok_or_else(|| StoreError::new(format!("{} is cut short", self.name(segment))))
    }

    fn remove(&mut self, segment: u64) {
        locked(&self.0).remove(&segment);
    }
}

/// A [`Keyspace`] with tiny limits, which it asserts as etcd would. It can be made to fail.
#[derive(Clone, Default)]
pub struct MemoryKeys(Arc<Mutex<MemoryKeysState>>);

#[derive(Default)]
struct MemoryKeysState {
    rows: MemoryStore,
    fence: Fence,
    writes_left: Option<u32>,
    /// The writes that failed, and may still arrive.
    late: Vec<(Range<Fence>, Vec<StoreChange>)>,
}

impl MemoryKeys {
    /// Makes every call fail after this many more writes.
    pub fn fail_after(&self, writes: Option<u32>) {
        self.keys().writes_left = writes;
    }

    /// Lets the writes that failed arrive after all.
    pub fn deliver_late_writes(&self) {
        let mut keys = self.keys();
        for (fence, changes) in std::mem::take(&mut keys.late) {
            keys.write(fence, &changes);
        }
    }

    fn keys(&self) -> MutexGuard<'_, MemoryKeysState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl MemoryKeysState {
    fn write(&mut self, fence: Range<Fence>, changes: &[StoreChange]) -> bool {
        let is_due = fence.contains(&self.fence);
        if is_due {
            self.fence = fence.end;
        }
        is_due && self.rows.commit(changes).is_ok()
    }

    fn check(&self) -> Result<(), StoreError> {
        let away = || StoreError::transient("the keyspace does not answer".into(), "wait");
        if self.writes_left == Some(0) { Err(away()) } else { Ok(()) }
    }
}

impl Keyspace for MemoryKeys {
    fn name(&self) -> String {
        "the keyspace in memory".into()
    }

    fn limits(&self) -> TxnLimits {
        TxnLimits { changes: 4, bytes: 1024 }
    }

    fn write(&mut self, fence: Range<Fence>, changes: &[StoreChange]) -> Result<bool, StoreError> {
        let touches = |change: &StoreChange, key: &Vec<u8>| match change {
            StoreChange::Put(other, _) => other == key,
            StoreChange::Delete(from, to) => (from..to).contains(&key),
        };
        let mut bytes = 0;
        for change @ (StoreChange::Put(one, other) | StoreChange::Delete(one, other)) in changes {
            let is_alone = changes.iter().filter(|it| touches(it, one)).count() == 1;
            assert!(
                is_alone || matches!(change, StoreChange::Delete(..)),
                "a key that is put is touched once"
            );
            bytes += one.len() + other.len();
        }
        assert!(changes.len() <= self.limits().changes && bytes <= self.limits().bytes + 64, "it fits");
        let mut keys = self.keys();
        if let Err(error) = keys.check() {
            keys.late.push((fence, changes.to_vec()));
            return Err(error);
        }
        if let Some(left) = &mut keys.writes_left {
            *left -= 1;
        }
        Ok(keys.write(fence, changes))
    }

    fn read(&mut self, from: &[u8], to: &[u8], limit: usize, _: bool) -> Result<KeyPage, StoreError> {
        self.keys().check()?;
        let mut page = KeyPage::new();
        self.keys().rows.scan(from, to, &mut |key, value| {
            page.push((key.to_vec(), value.to_vec()));
            Ok(page.len() < limit)
        })?;
        Ok(page)
    }
}
