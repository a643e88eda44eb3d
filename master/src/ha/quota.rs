//! How full etcd is. The compactor measures that, the store adds what it has written since, and both the store and the
//! leader hold back by it. A full etcd raises an alarm that stops every program that uses it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// New jobs are refused beyond this part of the quota. The rest is for the results of those that run.
const JOB_LIMIT_PERCENT: u64 = 75;
/// Nothing more is stored beyond this.
const WRITE_LIMIT_PERCENT: u64 = 90;
/// How long a write waits there for a compaction to make room.
const COMPACTION_WAIT: Duration = Duration::from_secs(5);
/// About what etcd needs for a change, beside its key and its value.
pub(super) const CHANGE_BYTES: u64 = 64;

const FORGET_HINT: &str = "`kaon forget` the jobs that are done with, or raise etcd's --quota-backend-bytes and the masters' --etcd-quota";
const RAISE_HINT: &str = "raise etcd's --quota-backend-bytes and the masters' --etcd-quota";
pub(super) const COMPACT_HINT: &str = "kaon doesn't compact this etcd; give etcd --auto-compaction-retention 5m or run \
                                  `etcdctl compact`, or give the masters a root user and --etcd-compact always";

#[derive(Clone)]
pub(super) struct EtcdQuota {
    quota_bytes: u64,
    shared: Arc<(Mutex<QuotaState>, Condvar)>,
}

#[derive(Default)]
struct QuotaState {
    /// Absent until the compactor has measured. A new leader can start however full etcd is.
    used_bytes: Option<u64>,
    /// All that this leader has written, and how much of that the measurement is sure to include.
    written_bytes: u64,
    counted_bytes: u64,
    keeps_history: bool,
    /// Whether the last write found no room.
    has_refused: bool,
}

impl EtcdQuota {
    pub fn new(quota_bytes: u64) -> Self {
        Self { quota_bytes, shared: Arc::default() }
    }

    pub fn written_bytes(&self) -> u64 {
        self.state().written_bytes
    }

    pub fn on_measured(&self, used_bytes: u64, counted_bytes: u64) {
        let mut state = self.state();
        state.used_bytes = Some(used_bytes);
        state.counted_bytes = counted_bytes;
        self.shared.1.notify_all();
    }

    /// Records whether the compactor leaves etcd's history alone.
    pub fn set_keeps_history(&self, keeps_history: bool) {
        self.state().keeps_history = keeps_history;
    }

    /// Counts a write, unless there is no room for it. The error is the cause and the hint.
    pub fn take(&self, bytes: u64) -> Result<(), (String, &'static str)> {
        let is_over_limit = |state: &mut QuotaState| {
            let estimate =
                state.used_bytes.map(|used| used + state.written_bytes - state.counted_bytes + bytes);
            estimate > Some(self.percent_of_quota(WRITE_LIMIT_PERCENT))
        };
        // Writes that only outrun the compactor are slowed down, and don't fail.
        let state = self.state();
        let wait = if state.has_refused || state.keeps_history { Duration::ZERO } else { COMPACTION_WAIT };
        let waited = self.shared.1.wait_timeout_while(state, wait, is_over_limit);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.has_refused = is_over_limit(&mut state);
        if state.has_refused {
            return Err((
                self.cause(WRITE_LIMIT_PERCENT),
                if state.keeps_history { COMPACT_HINT } else { RAISE_HINT },
            ));
        }
        state.written_bytes += bytes;
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.state().used_bytes > Some(self.percent_of_quota(JOB_LIMIT_PERCENT))
    }

    /// Why no more jobs are taken, with the hint.
    pub fn shortage(&self) -> Option<String> {
        let compact =
            if self.state().keeps_history { format!("{COMPACT_HINT}. Then ") } else { String::new() };
        self.is_full()
            .then(|| format!("etcd {}\n  hint: {compact}{FORGET_HINT}", self.cause(JOB_LIMIT_PERCENT)))
    }

    fn cause(&self, percent: u64) -> String {
        format!("has used over {percent}% of its quota of {} MiB", self.quota_bytes >> 20)
    }

    fn percent_of_quota(&self, percent: u64) -> u64 {
        self.quota_bytes / 100 * percent
    }

    fn state(&self) -> MutexGuard<'_, QuotaState> {
        self.shared.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_count_until_a_measurement_includes_them() {
        let quota = EtcdQuota::new(1000);
        quota.set_keeps_history(true);
        quota.on_measured(700, 0);
        assert!(quota.take(150).is_ok() && quota.take(100).is_err() && quota.shortage().is_none());
        quota.on_measured(800, 150);
        assert!(quota.take(100).is_ok() && quota.take(1).is_err() && quota.shortage().is_some());
    }
}
