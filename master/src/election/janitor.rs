//! Keeps etcd under its quota: compacts its history, and says when no more jobs fit.

use std::time::{Duration, Instant};

use super::board::{Board, View};

/// History is kept for this long where there is room, for whoever else watches keys in the same etcd.
const HISTORY: Duration = Duration::from_secs(300);
/// New jobs are refused beyond this part of the quota. The rest is for the results of those that run.
const FULL_PERCENT: u64 = 75;

pub(super) struct Janitor {
    quota_bytes: u64,
    used_bytes: u64,
    /// The least that was used since the last compaction.
    least_bytes: u64,
    compacted: i64,
    /// A revision, and when it was the newest.
    mark: Option<(i64, Instant)>,
    /// When it tries again, after etcd has refused.
    resting_until: Option<Instant>,
}

impl Janitor {
    pub fn new(quota_bytes: u64) -> Self {
        Self { quota_bytes, used_bytes: 0, least_bytes: 0, compacted: 0, mark: None, resting_until: None }
    }

    pub fn step(&mut self, board: &mut Board, view: &View) {
        if self.resting_until.is_some_and(|until| Instant::now() < until) {
            return;
        }
        let status = board.client.status().map(|status| self.used_bytes = status.used_bytes.max(0) as u64);
        crate::metrics::ElectionMeter::get().etcd_bytes.set(self.used_bytes as i64);
        let due = self.due(view.revision, Instant::now()).filter(|_| !view.has_backup);
        let compacted = due.map_or(Ok(()), |revision| {
            (self.compacted, self.least_bytes) = (revision, self.used_bytes);
            board.client.compact(revision)
        });
        if let Err(error @ kaon_etcd::Error::Refused(_)) = status.and(compacted) {
            self.resting_until = Some(Instant::now() + HISTORY);
            tracing::error!(
                "can't measure or compact etcd, which will fill up: {error}; give --etcd-user the root role"
            );
        }
    }

    /// Why no more jobs are taken, with the cure.
    pub fn shortage(&self) -> Option<String> {
        self.is_full().then(|| {
            format!(
                "etcd has used over {FULL_PERCENT}% of its quota of {} MiB\n  hint: `kaon forget` the jobs that are done \
                 with, or raise etcd's --quota-backend-bytes and the masters' --etcd-quota",
                self.quota_bytes >> 20
            )
        })
    }

    fn is_full(&self) -> bool {
        self.used_bytes > self.quota_bytes / 100 * FULL_PERCENT
    }

    /// The revision to compact to now, if any.
    fn due(&mut self, newest: i64, now: Instant) -> Option<i64> {
        self.least_bytes = self.least_bytes.min(self.used_bytes);
        let aged = self.mark.take_if(|(_, since)| now >= *since + HISTORY).map(|(revision, _)| revision);
        self.mark.get_or_insert((newest, now));
        let is_urgent = self.is_full() || self.used_bytes - self.least_bytes > self.quota_bytes / 16;
        if is_urgent { Some(newest) } else { aged }.filter(|&revision| revision > self.compacted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_is_kept_for_a_while_unless_it_grows_fast() {
        let (mut janitor, start) = (Janitor::new(1600), Instant::now());
        assert_eq!(janitor.due(10, start), None);
        janitor.used_bytes = 100;
        assert_eq!(janitor.due(20, start + HISTORY / 2), None);
        assert_eq!(janitor.due(30, start + HISTORY), Some(10));
        janitor.used_bytes = 101;
        assert_eq!((janitor.due(40, start + HISTORY), janitor.shortage()), (Some(40), None));
        janitor.used_bytes = 1201;
        assert!(janitor.shortage().is_some());
    }
}
