//! The leader's thread that keeps etcd under its quota. It measures etcd, and compacts the history where it may.
//!
//! etcd has one history for all keys, so compacting it can break other programs' watches and reads.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use kaon_etcd::{EtcdClient, EtcdError, EtcdTimeouts, RangeRequest, RequestOp, TxnRequest};
use kaon_runtime::StartError;

use super::quota::{COMPACT_HINT, EtcdQuota};
use super::registry::MasterRegistry;
use super::size_probe::{SizeProbe, WritePoint};
use super::{Compaction, EtcdConfig, POLL_INTERVAL, layout};

/// History is kept for this long where there is room, for whoever watches or reads the cluster's keys.
const HISTORY: Duration = Duration::from_secs(300);
/// etcd may have much history to go through.
const SEARCH_TIMEOUTS: EtcdTimeouts =
    EtcdTimeouts { attempt: Duration::from_secs(20), total: Duration::from_secs(5) };

/// The thread ends when this is dropped.
pub(super) struct Compactor {
    _stop: mpsc::Sender<()>,
}

impl Compactor {
    pub fn start(etcd: &EtcdConfig, quota: EtcdQuota) -> Result<Self, StartError> {
        let mut worker = CompactorThread {
            etcd: etcd.clone(),
            registry: MasterRegistry::new(etcd)?,
            searcher: EtcdClient::new(etcd.members.clone(), SEARCH_TIMEOUTS)?,
            size_probe: SizeProbe::new(etcd),
            quota,
            schedule: CompactionSchedule::new(etcd.quota_bytes),
            retry_at: None,
            last_obstacle: None,
        };
        let (_stop, stopped) = mpsc::channel();
        let work = move || {
            let mut written_bytes = worker.quota.written_bytes();
            // etcd's figure lags behind its writes, by less than a tick.
            while stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // The leader's own loop logs what is wrong with etcd.
                let _ = worker.step(written_bytes);
                written_bytes = worker.quota.written_bytes();
            }
        };
        kaon_runtime::spawn_pinned("etcd-compactor".into(), None, work)?;
        Ok(Self { _stop })
    }
}

struct CompactorThread {
    etcd: EtcdConfig,
    registry: MasterRegistry,
    searcher: EtcdClient,
    size_probe: SizeProbe,
    quota: EtcdQuota,
    schedule: CompactionSchedule,
    /// When it tries again, after it has found that it may not compact.
    retry_at: Option<Instant>,
    /// The reason for that which was last logged.
    last_obstacle: Option<String>,
}

impl CompactorThread {
    fn step(&mut self, written_bytes: u64) -> Result<(), EtcdError> {
        let view = self.registry.read_snapshot()?;
        let newest = WritePoint { revision: view.revision, written_bytes };
        if let Some(used_bytes) = self.size_probe.measure(&mut self.registry.client, newest) {
            self.quota.on_measured(used_bytes, written_bytes);
            self.schedule.used_bytes = used_bytes;
            crate::metrics::ElectionMeter::get().etcd_bytes.set(used_bytes as i64);
        }
        let now = Instant::now();
        let due = self.schedule.due(view.revision, self.quota.is_full(), now);
        let is_backing_off = self.retry_at.is_some_and(|until| now < until);
        let Some(revision) = due.filter(|_| !view.has_backup && !is_backing_off) else { return Ok(()) };
        let obstacle = match self.compact(revision, view.revision) {
            Ok(obstacle) => obstacle,
            Err(EtcdError::Refused(why)) => Some(format!("this user has no right to all of etcd ({why})")),
            Err(error) => return Err(error),
        };
        self.quota.set_keeps_history(obstacle.is_some());
        self.retry_at = obstacle.is_some().then(|| now + HISTORY / 10);
        if let Some(why) = obstacle.as_ref().filter(|_| obstacle != self.last_obstacle) {
            tracing::warn!("{why}, so {COMPACT_HINT}");
        }
        self.last_obstacle = obstacle;
        Ok(())
    }

    /// Returns why it may not compact, if so.
    fn compact(&mut self, revision: i64, newest: i64) -> Result<Option<String>, EtcdError> {
        let compaction = self.etcd.compaction;
        match compaction {
            Compaction::Never => return Ok(Some("--etcd-compact is never".into())),
            Compaction::Auto if self.is_shared(newest)? => {
                return Ok(Some("etcd has other keys than this cluster's".into()));
            }
            Compaction::Auto | Compaction::Always => {}
        }
        // A backup may have begun during the search.
        if !self.registry.read_snapshot()?.has_backup {
            self.searcher.compact(revision)?;
            self.schedule.on_compacted(revision);
        }
        Ok(None)
    }

    /// Whether any key that isn't the cluster's exists, or is in the history.
    fn is_shared(&mut self, newest: i64) -> Result<bool, EtcdError> {
        let (registry, rows) =
            (layout::registry_key(&self.etcd.prefix, ""), layout::rows_prefix(&self.etcd.prefix));
        let after = |key: &[u8]| [key, &[0]].concat();
        let last = [&rows[..], &[u8::MAX]].concat();
        // A watch doesn't say when it has caught up. So each range also has one unused key of the cluster's, which is
        // written now, and whose change ends the search. As an end, a zero stands for no end.
        let ranges = [
            (vec![0], after(&registry), registry.clone()),
            (layout::end_of(&registry), after(&rows), rows.clone()),
            (last.clone(), vec![0], last),
        ];
        for (from, to, marker) in &ranges {
            let range = RangeRequest {
                key: from.clone(),
                range_end: to.clone(),
                limit: 2,
                keys_only: true,
                ..RangeRequest::default()
            };
            if self.searcher.range(&range)?.kvs.iter().any(|row| row.key != *marker) {
                return Ok(true);
            }
        }
        let success = ranges.iter().map(|(.., marker)| RequestOp::put(marker.clone(), Vec::new())).collect();
        self.searcher.txn(&TxnRequest { success, ..TxnRequest::default() })?;
        for (from, to, marker) in &ranges {
            if self.searcher.find_change(from, to, |row| row.key != *marker || row.mod_revision > newest)?.key
                != *marker
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// When to compact.
struct CompactionSchedule {
    quota_bytes: u64,
    used_bytes: u64,
    /// The least that was used since the last compaction.
    least_bytes: u64,
    compacted: i64,
    compacted_at: Option<Instant>,
    /// A revision, and when it was the newest.
    mark: Option<(i64, Instant)>,
}

impl CompactionSchedule {
    fn new(quota_bytes: u64) -> Self {
        Self { quota_bytes, used_bytes: 0, least_bytes: 0, compacted: 0, compacted_at: None, mark: None }
    }

    fn on_compacted(&mut self, revision: i64) {
        self.compacted = revision;
        self.least_bytes = self.used_bytes;
        self.compacted_at = Some(Instant::now());
    }

    /// The revision to compact to now, if any.
    fn due(&mut self, newest: i64, is_full: bool, now: Instant) -> Option<i64> {
        self.least_bytes = self.least_bytes.min(self.used_bytes);
        let aged = self.mark.take_if(|(_, since)| now >= *since + HISTORY).map(|(revision, _)| revision);
        self.mark.get_or_insert((newest, now));
        // An etcd that stays full isn't compacted without a pause.
        let is_overdue = is_full && self.compacted_at.is_none_or(|then| now >= then + 5 * POLL_INTERVAL);
        let is_urgent = is_overdue || self.used_bytes - self.least_bytes > self.quota_bytes / 16;
        if is_urgent { Some(newest) } else { aged }.filter(|&revision| revision > self.compacted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_is_kept_for_a_while_unless_it_grows_fast() {
        let (mut schedule, start) = (CompactionSchedule::new(1600), Instant::now());
        assert_eq!(schedule.due(10, false, start), None);
        schedule.used_bytes = 100;
        assert_eq!(schedule.due(20, false, start + HISTORY / 2), None);
        assert_eq!(schedule.due(30, false, start + HISTORY), Some(10));
        schedule.used_bytes = 101;
        assert_eq!(schedule.due(40, false, start + HISTORY), Some(40));
        schedule.on_compacted(40);
        assert_eq!([false, true].map(|is_full| schedule.due(50, is_full, start + HISTORY)), [None, Some(50)]);
    }
}
