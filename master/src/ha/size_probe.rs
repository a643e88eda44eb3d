//! Measures etcd's database in the best way that this user is allowed: by etcd's status call, else from its page of
//! metrics, else by an estimate from the cluster's own rows.

use std::time::{Duration, Instant};

use kaon_etcd::{EtcdClient, EtcdError, MetricsReader};

use super::keyspace::EtcdKeyspace;
use super::quota::CHANGE_BYTES;
use super::{EtcdConfig, layout};
use crate::store::{FencedStore, Store};

/// Between two measurements in the costlier ways.
const SLOW_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after etcd has refused a status call.
const STATUS_RETRY: Duration = Duration::from_secs(300);
const MAX_POINTS: usize = 4096;

/// A revision, and how much the leader had written by then.
#[derive(Clone, Copy)]
pub(super) struct WritePoint {
    pub revision: i64,
    pub written_bytes: u64,
}

pub(super) struct SizeProbe {
    etcd: EtcdConfig,
    status_due: Instant,
    slow_due: Instant,
    metrics: Option<MetricsReader>,
    /// The oldest first. The history before the first is gone, as far as is known.
    points: Vec<WritePoint>,
    /// The size of the rows at the first mark.
    rows_bytes: Option<u64>,
}

impl SizeProbe {
    pub fn new(etcd: &EtcdConfig) -> Self {
        let now = Instant::now();
        Self {
            etcd: etcd.clone(),
            status_due: now,
            slow_due: now,
            metrics: None,
            points: Vec::new(),
            rows_bytes: None,
        }
    }

    /// How many bytes are in use, unless it is too soon to say again, or etcd is unreachable.
    pub fn measure(&mut self, client: &mut EtcdClient, newest: WritePoint) -> Option<u64> {
        let now = Instant::now();
        if self.status_due <= now {
            match client.used_bytes() {
                Err(EtcdError::Refused(_)) => self.status_due = now + STATUS_RETRY,
                other => return other.ok(),
            }
        }
        if now < self.slow_due {
            return None;
        }
        self.slow_due = now + SLOW_INTERVAL;
        let metrics = self.metrics.get_or_insert_with(|| MetricsReader::new(&self.etcd.members));
        metrics.used_bytes().or_else(|| self.estimate(client, newest))
    }

    /// The cluster's rows as of the last compaction, and all that was written since.
    fn estimate(&mut self, client: &mut EtcdClient, newest: WritePoint) -> Option<u64> {
        if self.points.is_empty() {
            tracing::warn!(
                "{} tells its size neither to this user nor at /metrics, so only this cluster's data counts toward \
                 --etcd-quota",
                self.etcd.name()
            );
        }
        if self.points.len() >= MAX_POINTS {
            self.points = self.points.iter().step_by(2).copied().collect();
        }
        if self.points.last().is_none_or(|last| last.revision < newest.revision) {
            self.points.push(newest);
        }
        let key = layout::registry_key(&self.etcd.prefix, "fence");
        let mut is_gone = |mark: &WritePoint| client.has_revision(&key, mark.revision) == Ok(false);
        if is_gone(&self.points[0]) {
            let gone = self.points.partition_point(is_gone).min(self.points.len() - 1);
            self.points.drain(..gone);
            self.rows_bytes = None;
        }
        let oldest = self.points[0];
        self.rows_bytes = self.rows_bytes.or_else(|| self.size_of_rows(oldest.revision));
        Some(self.rows_bytes? + newest.written_bytes - oldest.written_bytes)
    }

    fn size_of_rows(&self, revision: i64) -> Option<u64> {
        let (mut keys, mut bytes) = (EtcdKeyspace::new(&self.etcd).ok()?, 0);
        keys.revision = revision;
        let scanned = FencedStore::new(keys, 0).scan(&[], &[u8::MAX], &mut |key, row| {
            bytes += (self.etcd.prefix.len() + key.len() + row.len()) as u64 + CHANGE_BYTES;
            Ok(true)
        });
        scanned.ok().map(|()| bytes)
    }
}
