//! Tells the master how a direct client's work stands, for its listings and its metrics.
//!
//! A call only adds to two histograms here. A report follows a moment after a change, so no call waits for one, and an idle
//! client sends none.

use std::time::{Duration, Instant};

use kaon_runtime::Link;
use kaon_schema::message::{CallStats, Progress};

use super::HeldClaim;

const REPORT_DELAY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct ProgressReports {
    /// Whether the present master takes them.
    pub(super) is_wanted: bool,
    pub(super) due: Option<Instant>,
    /// The calls that the master hasn't heard of.
    pub calls: CallStats,
    /// For a pool: the calls that wait, and that no dispatcher knows of.
    pub more_waiting: u64,
    /// The last that was sent, without its calls.
    told: Progress,
}

impl ProgressReports {
    #[inline]
    pub(super) fn on_change(&mut self, now: Instant) {
        if self.due.is_none() {
            self.due = Some(now + REPORT_DELAY);
        }
    }

    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        self.due.is_some_and(|due| due <= now)
    }

    /// A new master knows nothing of what the last was told.
    pub(super) fn on_master(&mut self, takes_progress: bool) {
        if !std::mem::replace(&mut self.is_wanted, takes_progress) {
            self.told = Progress::default();
        }
    }

    /// Sends a report, if there is anything new.
    #[cold]
    pub(super) fn send(&mut self, claims: &mut [HeldClaim], master: &mut Link) {
        self.due = None;
        let mut progress = Progress { waiting: self.more_waiting, ..Progress::default() };
        for claim in claims {
            self.calls.latency.merge(&std::mem::take(&mut claim.dispatcher.latencies));
            if claim.is_closed {
                continue;
            }
            let used = claim.dispatcher.slot_use(None);
            progress.running += used.running;
            progress.waiting += used.waiting;
            if claim.has_former_lease {
                progress.former_milli_cpus.0 += claim.dispatcher.slot().milli_cpus.0;
            }
        }
        if self.is_wanted && (progress != self.told || self.calls != CallStats::default()) {
            self.told = progress.clone();
            master.send(Progress { calls: std::mem::take(&mut self.calls), ..progress });
        }
    }
}
