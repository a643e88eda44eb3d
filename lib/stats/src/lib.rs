//! Statistics and flame graphs, for `kaon bench` and for the benchmarks in `perf/`.

pub mod flame;
mod ranks;
mod samples;
mod stopping;
mod summary;
#[cfg(test)]
mod tests;

pub use self::ranks::{MIN_RUNS, drift, paired_ratio, unpaired_ratio};
pub use self::samples::Samples;
pub use self::stopping::StoppingRule;
pub use self::summary::SeriesSummary;

/// A figure, and its 95% confidence interval where there were enough rounds for one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Estimate {
    pub value: f64,
    pub interval: Option<(f64, f64)>,
}

impl Estimate {
    /// Whether its whole interval is above this.
    pub fn is_above(&self, limit: f64) -> bool {
        self.interval.is_some_and(|(low, _)| low > limit)
    }

    /// Whether its whole interval is below this.
    pub fn is_below(&self, limit: f64) -> bool {
        self.interval.is_some_and(|(_, high)| high < limit)
    }
}
