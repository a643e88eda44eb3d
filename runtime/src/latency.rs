//! How long tasks' stages take, in buckets that are narrow enough for percentiles. The dashboard's history reads them.
//! They would be thousands of series in `/metrics`, which has wide buckets instead.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use kaon_schema::{Durations, Report, SPANS, spans_us};

/// A histogram for each of the [`SPANS`].
pub type SpanDurations = [Durations; SPANS.len()];

static RECORDERS: Mutex<Vec<Weak<Mutex<SpanDurations>>>> = Mutex::new(Vec::new());

/// One shard's histograms. Another thread holds their lock only to swap them for empty ones.
pub struct LatencyRecorder(Arc<Mutex<SpanDurations>>);

impl Default for LatencyRecorder {
    fn default() -> Self {
        let (recorder, mut all) = (Self(Arc::default()), locked(&RECORDERS));
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&recorder.0));
        recorder
    }
}

impl LatencyRecorder {
    /// Counts those of these tasks that have stages.
    pub fn record(&self, reports: &[Report]) {
        let mut spans = locked(&self.0);
        for steps_us in reports.iter().filter_map(Report::steps_us) {
            for (span, us) in spans.iter_mut().zip(spans_us(steps_us)) {
                span.record(us.saturating_mul(1000), 1);
            }
        }
    }
}

/// What all of this process's recorders have counted since the last call.
pub fn take() -> SpanDurations {
    let mut sums = SpanDurations::default();
    for recorder in locked(&RECORDERS).iter().filter_map(Weak::upgrade) {
        let spans = std::mem::take(&mut *locked(&recorder));
        for (sum, span) in sums.iter_mut().zip(&spans) {
            sum.merge(span);
        }
    }
    sums
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
