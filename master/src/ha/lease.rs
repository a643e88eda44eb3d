//! A lease in etcd. A thread of its own renews it, so that the master can't lose it by waiting for something else.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kaon_etcd::EtcdError;
use kaon_runtime::StartError;

use super::registry::MasterRegistry;
use super::{EtcdConfig, POLL_INTERVAL};

/// Its thread ends with it. One that has run out is replaced by another.
pub(super) struct EtcdLease {
    /// Its id, and until when it lasts for sure.
    held: Arc<Mutex<Option<(i64, Instant)>>>,
    began: Instant,
}

impl EtcdLease {
    pub fn keep(etcd: &EtcdConfig, time: Duration) -> Result<Self, StartError> {
        let (held, began) = (Arc::default(), Instant::now());
        let (mut registry, kept) = (MasterRegistry::new(etcd)?, Arc::downgrade(&held));
        let keep = move || {
            while let Some(pause) = kept.upgrade().map(|held| Self { held, began }.renew(&mut registry, time))
            {
                std::thread::sleep(pause);
            }
        };
        kaon_runtime::spawn_pinned("etcd-lease".into(), None, keep)?;
        Ok(Self { held, began })
    }

    pub fn id(&self) -> Option<i64> {
        self.held().map(|(id, _)| id)
    }

    /// For any lease but its own, a time that is past.
    pub fn sure_until(&self, lease: Option<i64>) -> Instant {
        self.held().filter(|&(id, _)| Some(id) == lease).map_or(self.began, |(_, until)| until)
    }

    /// If etcd is unreachable, the lease expires by itself.
    pub fn revoke(&self, registry: &mut MasterRegistry) {
        if let Some(id) = self.id() {
            let _ = registry.client.revoke(id);
        }
    }

    /// Returns the time until the next renewal.
    fn renew(&self, registry: &mut MasterRegistry, time: Duration) -> Duration {
        // etcd counts from when the request arrives, which is later.
        let asked_at = Instant::now();
        let renewed = match self.id() {
            Some(id) => registry.client.renew(id).map(|lasts| lasts.then_some(id)),
            None => registry.client.grant(time).map(Some),
        };
        // The lease's owner logs that etcd is unreachable.
        let renewed = if matches!(renewed, Err(EtcdError::Unreachable { .. })) {
            None
        } else {
            registry.log_outcome(renewed)
        };
        let Some(id) = renewed else { return POLL_INTERVAL };
        *self.held() = id.map(|id| (id, asked_at + time));
        id.map_or(Duration::ZERO, |_| time / 3)
    }

    fn held(&self) -> MutexGuard<'_, Option<(i64, Instant)>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
