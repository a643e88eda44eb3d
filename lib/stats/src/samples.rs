//! Many measurements in bounded memory.

use hdrhistogram::Histogram;

use super::Estimate;

/// Measurements of one thing, in whole units such as nanoseconds, taken over several rounds.
#[derive(Clone)]
pub struct Samples {
    all: Histogram<u64>,
    /// Each round's median.
    rounds: Vec<u64>,
    /// Each round's 99th percentile.
    tails: Vec<u64>,
}

impl Default for Samples {
    fn default() -> Self {
        Self {
            all: Histogram::new(4).expect("four digits are within its range"),
            rounds: Vec::new(),
            tails: Vec::new(),
        }
    }
}

impl Samples {
    /// Adds the measurements of one round.
    pub fn add_round(&mut self, mut values: Vec<u64>) {
        values.sort_unstable();
        self.rounds.extend(values.get(values.len() / 2));
        self.tails.extend(values.get(values.len() * 99 / 100));
        for value in values {
            self.all.record(value).expect("it grows to fit any measurement");
        }
    }

    /// How many measurements there are.
    pub fn count(&self) -> u64 {
        self.all.len()
    }

    /// The value that this percentage of the measurements don't exceed.
    pub fn percentile(&self, percent: f64) -> u64 {
        self.all.value_at_percentile(percent)
    }

    /// The median, with an interval as wide as the rounds' own medians give.
    pub fn median(&self) -> Estimate {
        estimate_around(self.percentile(50.0), &self.rounds)
    }

    /// The 99th percentile, with an interval as wide as the rounds' own give.
    pub fn p99(&self) -> Estimate {
        estimate_around(self.percentile(99.0), &self.tails)
    }

    /// The interquartile range, as a part of the median.
    pub fn spread(&self) -> f64 {
        (self.percentile(75.0) - self.percentile(25.0)) as f64 / self.percentile(50.0).max(1) as f64
    }

    /// This over `other`: the geometric mean of their rounds' ratios. Pairing by round cancels a machine's drift.
    pub fn ratio_to(&self, other: &Self) -> Estimate {
        let logs: Vec<f64> = self
            .rounds
            .iter()
            .zip(&other.rounds)
            .map(|(&ours, &theirs)| (ours as f64 / theirs as f64).ln())
            .collect();
        geometric_mean(&logs)
    }
}

/// From the logarithms of the values, with its 95% interval.
fn geometric_mean(logs: &[f64]) -> Estimate {
    let count = logs.len() as f64;
    let mean = logs.iter().sum::<f64>() / count;
    let variance = logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>() / (count - 1.0);
    let margin = (logs.len() > 1).then(|| student_t(logs.len() - 1) * (variance / count).sqrt());
    Estimate {
        value: mean.exp(),
        interval: margin.map(|margin| ((mean - margin).exp(), (mean + margin).exp())),
    }
}

/// Gives `value` the relative margin of the rounds' geometric mean.
fn estimate_around(value: u64, rounds: &[u64]) -> Estimate {
    let mean = geometric_mean(&Vec::from_iter(rounds.iter().map(|&round| (round.max(1) as f64).ln())));
    let scale = value as f64 / mean.value;
    Estimate { value: value as f64, interval: mean.interval.map(|(low, high)| (low * scale, high * scale)) }
}

/// The 97.5th percentile of Student's t. Beyond the table, a series that is right to two decimals.
pub(super) fn student_t(freedom: usize) -> f64 {
    let series = 1.96 + 2.372 / freedom as f64 + 2.823 / (freedom * freedom) as f64;
    [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365].get(freedom - 1).copied().unwrap_or(series)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounds(values: &[u64]) -> Samples {
        let mut samples = Samples::default();
        for &value in values {
            samples.add_round(vec![value]);
        }
        samples
    }

    #[test]
    fn drift_that_both_share_leaves_their_ratio_exact() {
        let ratio = rounds(&[200, 400, 2000]).ratio_to(&rounds(&[100, 200, 1000]));
        let (low, high) = ratio.interval.unwrap();
        assert!([ratio.value, low, high].iter().all(|value| (value - 2.0).abs() < 1e-9), "{ratio:?}");
    }

    #[test]
    fn a_medians_interval_follows_the_spread_between_rounds() {
        let (low, high) = rounds(&[100, 100, 100]).median().interval.unwrap();
        assert!((low - 100.0).abs() < 1e-6 && (high - 100.0).abs() < 1e-6);
        let (low, high) = rounds(&[50, 100, 200]).median().interval.unwrap();
        assert!(low < 50.0 && high > 200.0 && (low * high - 1e4).abs() < 1e-3);
    }

    #[test]
    fn the_interval_is_students() {
        // The logs are ln 2 and its negative, so the standard error is ln 2.
        let (low, high) = rounds(&[200, 50]).ratio_to(&rounds(&[100, 100])).interval.unwrap();
        assert!((high.log2() - 12.706).abs() < 1e-6 && (low * high - 1.0).abs() < 1e-6);
        assert!((student_t(10) - 2.228).abs() < 0.01);
    }
}
