//! What the report's formats share: times, sizes and places as text, and the axis of a histogram.

use bytesize::ByteSize;
use kaon_stats::SeriesSummary;

use super::CommandResult;
use crate::commands::bench::template::Parameters;

/// The kernel's counts of resident pages lag by about this much.
const MEMORY_SLACK_BYTES: u64 = 512 << 10;

pub fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.3} s"),
        1e-3.. => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{:.1} µs", seconds * 1e6),
    }
}

/// A command's peak memory. One that can't be told from the runner's own is shown as an upper bound.
pub fn memory(entry: &CommandResult) -> String {
    let is_bound =
        entry.max_rss_bytes <= entry.environment.memory_floor_bytes.saturating_add(MEMORY_SLACK_BYTES);
    format!("{}{}", if is_bound { "≤ " } else { "" }, ByteSize(entry.max_rss_bytes).display().iec())
}

/// Such as ` with size=10 on node-1`, to follow the name of a command.
pub fn place(agent: Option<&str>, parameters: &Parameters) -> String {
    let values = Vec::from_iter(parameters.iter().map(|(name, value)| format!("{name}={value}")));
    let mut text = String::new();
    if !values.is_empty() {
        text += &format!(" with {}", values.join(", "));
    }
    if let Some(agent) = agent {
        text += &format!(" on {agent}");
    }
    text
}

/// A logarithmic axis of seconds that a comparison's histograms share. Outliers fall in the bins at its ends.
pub struct Axis {
    pub low: f64,
    pub high: f64,
}

impl Axis {
    pub fn of(entries: &[CommandResult]) -> Self {
        let (mut low, mut high) = (f64::MAX, 0.0f64);
        for entry in entries {
            let (lower, upper) = SeriesSummary::of(&entry.series.wall_ns).fences();
            low = low.min(entry.min.max(lower / 1e9));
            high = high.max(entry.max.min(upper / 1e9));
        }
        let low = low.max(1e-9);
        Self { low, high: high.max(low * 1.001) }
    }

    /// A time's position on the axis, from 0 to 1.
    pub fn position(&self, seconds: f64) -> f64 {
        ((seconds / self.low).ln() / (self.high / self.low).ln()).clamp(0.0, 1.0)
    }

    pub fn seconds_at(&self, position: f64) -> f64 {
        self.low * (self.high / self.low).powf(position)
    }

    /// Each bin's count, as a fraction of the fullest bin's.
    pub fn heights(&self, times: &[f64], bins: usize) -> Vec<f64> {
        let mut counts = vec![0.0; bins];
        for &time in times {
            counts[((self.position(time) * bins as f64) as usize).min(bins - 1)] += 1.0;
        }
        let fullest = counts.iter().copied().fold(1.0, f64::max);
        counts.into_iter().map(|count| count / fullest).collect()
    }
}
