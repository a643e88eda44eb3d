//! The leader's thread that keeps etcd under its quota. It measures etcd, and compacts the history where it may.
//!
//! etcd has one history for all keys, so compacting it can break other programs' watches and reads.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use kaon_etcd::{Client, Error, Op, Patience, Range, Txn};
use kaon_runtime::StartError;

use super::board::{self, Board};
use super::gauge::{Gauge, Mark};
use super::space::{COMPACT, Space};
use super::{Compaction, EtcdConfig, TICK, keys};

/// History is kept for this long where there is room, for whoever watches or reads the cluster's keys.
const HISTORY: Duration = Duration::from_secs(300);
/// etcd may have much history to go through.
const SEARCH_PATIENCE: Patience =
    Patience { attempt: Duration::from_secs(20), total: Duration::from_secs(5) };

/// The thread ends when this is dropped.
pub(super) struct Compactor {
    _stop: mpsc::Sender<()>,
}

impl Compactor {
    pub fn start(etcd: &EtcdConfig, space: Space) -> Result<Self, StartError> {
        let mut worker = Worker {
            etcd: etcd.clone(),
            board: Board::new(etcd)?,
            searcher: Client::new(etcd.members.clone(), SEARCH_PATIENCE)?,
            gauge: Gauge::new(etcd),
            space,
            schedule: Schedule::new(etcd.quota_bytes),
            resting_until: None,
            last_obstacle: None,
        };
        let (_stop, stopped) = mpsc::channel();
        let work = move || {
            let mut written_bytes = worker.space.written_bytes();
            // etcd's figure lags behind its writes, by less than a tick.
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                // Whoever leads says what is wrong with etcd.
                let _ = worker.step(written_bytes);
                written_bytes = worker.space.written_bytes();
            }
        };
        kaon_runtime::spawn_pinned("etcd-janitor".into(), None, work)?;
        Ok(Self { _stop })
    }
}

struct Worker {
    etcd: EtcdConfig,
    board: Board,
    searcher: Client,
    gauge: Gauge,
    space: Space,
    schedule: Schedule,
    /// When it tries again, after it has found that it may not compact.
    resting_until: Option<Instant>,
    /// What was last logged of that.
    last_obstacle: Option<String>,
}

impl Worker {
    fn step(&mut self, written_bytes: u64) -> Result<(), Error> {
        let view = self.board.look()?;
        let newest = Mark { revision: view.revision, written_bytes };
        if let Some(used_bytes) = self.gauge.measure(&mut self.board.client, newest) {
            self.space.on_measured(used_bytes, written_bytes);
            self.schedule.used_bytes = used_bytes;
            crate::metrics::ElectionMeter::get().etcd_bytes.set(used_bytes as i64);
        }
        let now = Instant::now();
        let due = self.schedule.due(view.revision, self.space.is_full(), now);
        let is_resting = self.resting_until.is_some_and(|until| now < until);
        let Some(revision) = due.filter(|_| !view.has_backup && !is_resting) else { return Ok(()) };
        let obstacle = match self.compact(revision, view.revision) {
            Ok(obstacle) => obstacle,
            Err(Error::Refused(why)) => Some(format!("this user has no right to all of etcd ({why})")),
            Err(error) => return Err(error),
        };
        self.space.set_keeps_history(obstacle.is_some());
        self.resting_until = obstacle.is_some().then(|| now + HISTORY / 10);
        if let Some(why) = obstacle.as_ref().filter(|_| obstacle != self.last_obstacle) {
            tracing::warn!("{why}, so {COMPACT}");
        }
        self.last_obstacle = obstacle;
        Ok(())
    }

    /// Returns why it didn't, if it didn't.
    fn compact(&mut self, revision: i64, newest: i64) -> Result<Option<String>, Error> {
        let compaction = self.etcd.compaction;
        match compaction {
            Compaction::Never => return Ok(Some("--etcd-compact is never".into())),
            Compaction::Auto if self.is_shared(newest)? => {
                return Ok(Some("etcd has other keys than this cluster's".into()));
            }
            Compaction::Auto | Compaction::Always => {}
        }
        // A backup may have begun during the search.
        if !self.board.look()?.has_backup {
            self.searcher.compact(revision)?;
            self.schedule.on_compacted(revision);
        }
        Ok(None)
    }

    /// Whether any key that isn't the cluster's exists, or is in the history.
    fn is_shared(&mut self, newest: i64) -> Result<bool, Error> {
        let (board, rows) = (board::key(&self.etcd.prefix, ""), keys::rows_prefix(&self.etcd.prefix));
        let after = |key: &[u8]| [key, &[0]].concat();
        let last = [&rows[..], &[u8::MAX]].concat();
        // A watch doesn't say when it has caught up. So each range also has one unused key of the cluster's, which is
        // written now, and whose change ends the search. As an end, a zero stands for no end.
        let ranges = [
            (vec![0], after(&board), board.clone()),
            (keys::end_of(&board), after(&rows), rows.clone()),
            (last.clone(), vec![0], last),
        ];
        for (from, to, marker) in &ranges {
            let range =
                Range { from: from.clone(), to: to.clone(), limit: 2, keys_only: true, ..Range::default() };
            if self.searcher.range(&range)?.rows.iter().any(|row| row.key != *marker) {
                return Ok(true);
            }
        }
        let then = ranges.iter().map(|(.., marker)| Op::put(marker.clone(), Vec::new())).collect();
        self.searcher.txn(&Txn { then, ..Txn::default() })?;
        for (from, to, marker) in &ranges {
            if self.searcher.find_change(from, to, |row| row.key != *marker || row.revision > newest)?.key
                != *marker
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// When to compact.
struct Schedule {
    quota_bytes: u64,
    used_bytes: u64,
    /// The least that was used since the last compaction.
    least_bytes: u64,
    compacted: i64,
    compacted_at: Option<Instant>,
    /// A revision, and when it was the newest.
    mark: Option<(i64, Instant)>,
}

impl Schedule {
    fn new(quota_bytes: u64) -> Self {
        Self { quota_bytes, used_bytes: 0, least_bytes: 0, compacted: 0, compacted_at: None, mark: None }
    }

    fn on_compacted(&mut self, revision: i64) {
        (self.compacted, self.least_bytes) = (revision, self.used_bytes);
        self.compacted_at = Some(Instant::now());
    }

    /// The revision to compact to now, if any.
    fn due(&mut self, newest: i64, is_full: bool, now: Instant) -> Option<i64> {
        self.least_bytes = self.least_bytes.min(self.used_bytes);
        let aged = self.mark.take_if(|(_, since)| now >= *since + HISTORY).map(|(revision, _)| revision);
        self.mark.get_or_insert((newest, now));
        // An etcd that stays full isn't compacted without a pause.
        let is_pressed = is_full && self.compacted_at.is_none_or(|then| now >= then + 5 * TICK);
        let is_urgent = is_pressed || self.used_bytes - self.least_bytes > self.quota_bytes / 16;
        if is_urgent { Some(newest) } else { aged }.filter(|&revision| revision > self.compacted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_is_kept_for_a_while_unless_it_grows_fast() {
        let (mut schedule, start) = (Schedule::new(1600), Instant::now());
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
