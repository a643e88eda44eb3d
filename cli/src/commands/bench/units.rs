//! Figures for a person, and the bins of histograms.

use bytesize::ByteSize;
use kaon_stats::Summary;

use super::report::Entry;

/// The kernel's counts of resident pages lag by about this much.
const MEMORY_SLACK_BYTES: u64 = 512 << 10;

pub fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.3} s"),
        1e-3.. => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{:.1} µs", seconds * 1e6),
    }
}

/// A peak that can't be told from the runner's own is only a bound.
pub fn memory(entry: &Entry) -> String {
    let is_bound =
        entry.max_rss_bytes <= entry.environment.memory_floor_bytes.saturating_add(MEMORY_SLACK_BYTES);
    format!("{}{}", if is_bound { "≤ " } else { "" }, ByteSize(entry.max_rss_bytes).display().iec())
}

/// A logarithmic axis of seconds that a comparison's histograms share. Outliers fall in the bins at its ends.
pub struct Axis {
    pub low: f64,
    pub high: f64,
}

impl Axis {
    pub fn of(entries: &[Entry]) -> Self {
        let (mut low, mut high) = (f64::MAX, 0.0f64);
        for entry in entries {
            let (lower, upper) = Summary::of(&entry.series.wall_ns).fences();
            (low, high) = (low.min(entry.min.max(lower / 1e9)), high.max(entry.max.min(upper / 1e9)));
        }
        let low = low.max(1e-9);
        Self { low, high: high.max(low * 1.001) }
    }

    /// From 0 to 1.
    pub fn place(&self, seconds: f64) -> f64 {
        ((seconds / self.low).ln() / (self.high / self.low).ln()).clamp(0.0, 1.0)
    }

    pub fn seconds_at(&self, place: f64) -> f64 {
        self.low * (self.high / self.low).powf(place)
    }

    /// Each bin's count, as a part of the fullest one's.
    pub fn heights(&self, times: &[f64], bins: usize) -> Vec<f64> {
        let mut counts = vec![0.0; bins];
        for &time in times {
            counts[((self.place(time) * bins as f64) as usize).min(bins - 1)] += 1.0;
        }
        let fullest = counts.iter().copied().fold(1.0, f64::max);
        counts.into_iter().map(|count| count / fullest).collect()
    }
}
