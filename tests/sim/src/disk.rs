//! What outlasts a master: its own disk, or an etcd that several share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use fastrand::Rng;
use kaon_master::store::{
    FencedStore, MemoryKeys, MemorySegmentStore, MemoryStore, SegmentStore, Store, StoreChange, StoreError,
    Visitor,
};

type Opened = (Box<dyn Store>, Box<dyn SegmentStore>);

/// What a commit does.
#[derive(Clone, Copy)]
enum DiskHealth {
    Works,
    Fails,
    /// As when only its last sync does.
    FailsButLasts,
}

/// A write that the store worker has not made when the master dies is lost. Its output may have been written already.
#[derive(Clone, Default)]
pub struct SimDisk {
    rows: MemoryStore,
    output: MemorySegmentStore,
    health: Arc<AtomicU8>,
    /// With this, nothing is on the disk.
    pub etcd: Option<MemoryKeys>,
}

impl SimDisk {
    pub fn new(has_etcd: bool) -> Self {
        Self { etcd: has_etcd.then(MemoryKeys::default), ..Self::default() }
    }

    pub fn fail(&self, rng: &mut Rng) {
        self.set(if rng.bool() { DiskHealth::Fails } else { DiskHealth::FailsButLasts });
        self.etcd.iter().for_each(|etcd| etcd.fail_after(Some(rng.u32(..12))));
    }

    pub fn mend(&self) {
        self.set(DiskHealth::Works);
        self.etcd.iter().for_each(|etcd| etcd.fail_after(None));
    }

    pub fn works(&self) -> bool {
        self.health.load(Ordering::Relaxed) == DiskHealth::Works as u8
    }

    /// For the master of an epoch.
    pub fn open(&self, epoch: u32) -> Result<Opened, StoreError> {
        let Some(etcd) = &self.etcd else {
            return Ok((Box::new(self.clone()), Box::new(self.output.clone())));
        };
        let mut store = FencedStore::new(etcd.clone(), epoch);
        store.settle()?;
        let segment_store = store.segment_store(etcd.clone());
        Ok((Box::new(store), Box::new(segment_store)))
    }

    fn set(&self, health: DiskHealth) {
        self.health.store(health as u8, Ordering::Relaxed);
    }
}

impl Store for SimDisk {
    fn name(&self) -> String {
        "the disk".into()
    }

    fn commit(&mut self, changes: &[StoreChange]) -> Result<(), StoreError> {
        if self.health.load(Ordering::Relaxed) != DiskHealth::Fails as u8 {
            self.rows.commit(changes)?;
        }
        if self.works() { Ok(()) } else { Err(StoreError::new("the disk is full".into())) }
    }

    fn scan(&mut self, from: &[u8], to: &[u8], visit: Visitor<'_>) -> Result<(), StoreError> {
        self.rows.scan(from, to, visit)
    }
}
