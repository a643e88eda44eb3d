//! Exact statistics of one series of measurements.

use super::Measurement;

/// A series, sorted. Every figure of an empty one is 0.
pub struct SeriesSummary(Vec<f64>);

impl SeriesSummary {
    /// Sorts a copy of the measurements.
    pub fn of(values: &[impl Measurement]) -> Self {
        let mut sorted: Vec<f64> = values.iter().map(|value| value.value()).collect();
        sorted.sort_by(f64::total_cmp);
        Self(sorted)
    }

    /// A percentile from 0 to 100, interpolated between neighbours.
    pub fn percentile(&self, percent: f64) -> f64 {
        let place = self.0.len().saturating_sub(1) as f64 * percent / 100.0;
        let [below, above] = [place.floor(), place.ceil()].map(|at| *self.0.get(at as usize).unwrap_or(&0.0));
        below + (above - below) * place.fract()
    }

    /// The 50th percentile.
    pub fn median(&self) -> f64 {
        self.percentile(50.0)
    }

    /// The arithmetic mean.
    pub fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len().max(1) as f64
    }

    /// The sample standard deviation. It needs at least two values.
    pub fn deviation(&self) -> Option<f64> {
        let mean = self.mean();
        let squares: f64 = self.0.iter().map(|value| (value - mean).powi(2)).sum();
        (self.0.len() > 1).then(|| (squares / (self.0.len() - 1) as f64).sqrt())
    }

    /// Beyond these, a value is an outlier: three interquartile ranges, and a tenth of the median, from the quartiles.
    pub fn fences(&self) -> (f64, f64) {
        let (lower, upper) = (self.percentile(25.0), self.percentile(75.0));
        let reach = (3.0 * (upper - lower)).max(self.median() / 10.0);
        (lower - reach, upper + reach)
    }

    /// How many values are beyond the fences.
    pub fn outliers(&self) -> usize {
        let (low, high) = self.fences();
        self.0.iter().filter(|value| !(low..=high).contains(value)).count()
    }
}
