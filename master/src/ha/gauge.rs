//! Measures etcd's database in the best way that is open to this user.

use std::time::{Duration, Instant};

use kaon_etcd::{Client, Error, Metrics};

use super::EtcdConfig;
use super::keys::EtcdKeys;
use super::space::CHANGE_BYTES;
use crate::store::{FencedStore, Store};

/// Between two measurements in the costlier ways.
const SLOW_INTERVAL: Duration = Duration::from_secs(1);
/// After etcd has refused to tell.
const REST: Duration = Duration::from_secs(300);
const MOST_MARKS: usize = 4096;

/// A revision, and how much the leader had written by then.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub revision: i64,
    pub written_bytes: u64,
}

pub(super) struct Gauge {
    etcd: EtcdConfig,
    status_due: Instant,
    slow_due: Instant,
    metrics: Option<Metrics>,
    /// The oldest first. The history before the first is gone, as far as is known.
    marks: Vec<Mark>,
    /// The size of the rows at the first mark.
    rows_bytes: Option<u64>,
}

impl Gauge {
    pub fn new(etcd: &EtcdConfig) -> Self {
        let now = Instant::now();
        Self {
            etcd: etcd.clone(),
            status_due: now,
            slow_due: now,
            metrics: None,
            marks: Vec::new(),
            rows_bytes: None,
        }
    }

    /// How many bytes are in use, unless it is too soon to say again, or etcd is away.
    pub fn measure(&mut self, client: &mut Client, newest: Mark) -> Option<u64> {
        let now = Instant::now();
        if self.status_due <= now {
            match client.status() {
                Err(Error::Refused(_)) => self.status_due = now + REST,
                other => return other.ok().map(|status| status.used_bytes.max(0) as u64),
            }
        }
        if now < self.slow_due {
            return None;
        }
        self.slow_due = now + SLOW_INTERVAL;
        let metrics = self.metrics.get_or_insert_with(|| Metrics::new(&self.etcd.members));
        metrics.used_bytes().or_else(|| self.estimate(client, newest))
    }

    /// The cluster's rows as of the last compaction, and all that was written since.
    fn estimate(&mut self, client: &mut Client, newest: Mark) -> Option<u64> {
        if self.marks.is_empty() {
            tracing::warn!(
                "{} tells its size neither to this user nor at /metrics, so only this cluster's data counts toward \
                 --etcd-quota",
                self.etcd.name()
            );
        }
        if self.marks.len() >= MOST_MARKS {
            self.marks = self.marks.iter().step_by(2).copied().collect();
        }
        if self.marks.last().is_none_or(|last| last.revision < newest.revision) {
            self.marks.push(newest);
        }
        let key = super::board::key(&self.etcd.prefix, "fence");
        let mut is_gone = |mark: &Mark| client.has_revision(&key, mark.revision) == Ok(false);
        if is_gone(&self.marks[0]) {
            let gone = self.marks.partition_point(is_gone).min(self.marks.len() - 1);
            self.marks.drain(..gone);
            self.rows_bytes = None;
        }
        let oldest = self.marks[0];
        self.rows_bytes = self.rows_bytes.or_else(|| self.size_of_rows(oldest.revision));
        Some(self.rows_bytes? + newest.written_bytes - oldest.written_bytes)
    }

    fn size_of_rows(&self, revision: i64) -> Option<u64> {
        let (mut keys, mut bytes) = (EtcdKeys::new(&self.etcd).ok()?, 0);
        keys.revision = revision;
        let scanned = FencedStore::new(keys, 0).scan(&[], &[u8::MAX], &mut |key, row| {
            bytes += (self.etcd.prefix.len() + key.len() + row.len()) as u64 + CHANGE_BYTES;
            Ok(true)
        });
        scanned.ok().map(|()| bytes)
    }
}
