//! How full etcd is. The compactor measures that, the store adds what it has written since, and both the store and the
//! leader hold back by it. A full etcd raises an alarm that stops every program that uses it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// New jobs are refused beyond this part of the quota. The rest is for the results of those that run.
const FULL_PERCENT: u64 = 75;
/// Nothing more is stored beyond this.
const BRIMFUL_PERCENT: u64 = 90;
/// How long a write waits there for a compaction to make room.
const PATIENCE: Duration = Duration::from_secs(5);
/// About what etcd needs for a change, beside its key and its value.
pub(super) const CHANGE_BYTES: u64 = 64;

const FORGET: &str = "`kaon forget` the jobs that are done with, or raise etcd's --quota-backend-bytes and the masters' --etcd-quota";
const RAISE: &str = "raise etcd's --quota-backend-bytes and the masters' --etcd-quota";
pub(super) const COMPACT: &str = "kaon doesn't compact this etcd; give etcd --auto-compaction-retention 5m or run \
                                  `etcdctl compact`, or give the masters a root user and --etcd-compact always";

#[derive(Clone)]
pub(super) struct Space {
    quota_bytes: u64,
    shared: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Default)]
struct State {
    /// Absent until the compactor has measured. A new leader can start however full etcd is.
    used_bytes: Option<u64>,
    /// All that this leader has written, and how much of that the measurement is sure to include.
    written_bytes: u64,
    counted_bytes: u64,
    keeps_history: bool,
    /// Whether the last write found no room.
    has_refused: bool,
}

impl Space {
    pub fn new(quota_bytes: u64) -> Self {
        Self { quota_bytes, shared: Arc::default() }
    }

    pub fn written_bytes(&self) -> u64 {
        self.state().written_bytes
    }

    pub fn on_measured(&self, used_bytes: u64, counted_bytes: u64) {
        let mut state = self.state();
        (state.used_bytes, state.counted_bytes) = (Some(used_bytes), counted_bytes);
        self.shared.1.notify_all();
    }

    /// Hears whether the compactor leaves etcd's history alone.
    pub fn set_keeps_history(&self, keeps_history: bool) {
        self.state().keeps_history = keeps_history;
    }

    /// Counts a write, unless there is no room for it. The error is the cause and the cure.
    pub fn take(&self, bytes: u64) -> Result<(), (String, &'static str)> {
        let lacks_room = |state: &mut State| {
            let estimate =
                state.used_bytes.map(|used| used + state.written_bytes - state.counted_bytes + bytes);
            estimate > Some(self.part(BRIMFUL_PERCENT))
        };
        // Writes that only outrun the compactor are slowed down, and don't fail.
        let state = self.state();
        let patience = if state.has_refused || state.keeps_history { Duration::ZERO } else { PATIENCE };
        let waited = self.shared.1.wait_timeout_while(state, patience, lacks_room);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.has_refused = lacks_room(&mut state);
        if state.has_refused {
            return Err((self.cause(BRIMFUL_PERCENT), if state.keeps_history { COMPACT } else { RAISE }));
        }
        state.written_bytes += bytes;
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.state().used_bytes > Some(self.part(FULL_PERCENT))
    }

    /// Why no more jobs are taken, with the cure.
    pub fn shortage(&self) -> Option<String> {
        let compact = if self.state().keeps_history { format!("{COMPACT}. Then ") } else { String::new() };
        self.is_full().then(|| format!("etcd {}\n  hint: {compact}{FORGET}", self.cause(FULL_PERCENT)))
    }

    fn cause(&self, percent: u64) -> String {
        format!("has used over {percent}% of its quota of {} MiB", self.quota_bytes >> 20)
    }

    fn part(&self, percent: u64) -> u64 {
        self.quota_bytes / 100 * percent
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.shared.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_count_until_a_measurement_includes_them() {
        let space = Space::new(1000);
        space.set_keeps_history(true);
        space.on_measured(700, 0);
        assert!(space.take(150).is_ok() && space.take(100).is_err() && space.shortage().is_none());
        space.on_measured(800, 150);
        assert!(space.take(100).is_ok() && space.take(1).is_err() && space.shortage().is_some());
    }
}
