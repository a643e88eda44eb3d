//! Statistics and flame graphs, for `kaon bench` and for the benchmarks in `perf/`.

mod bisection;
mod change_points;
pub mod flame;
mod ranks;
mod samples;
mod stopping;
mod summary;
#[cfg(test)]
mod tests;

pub use self::bisection::{Bisection, BisectionOutcome, Step};
pub use self::change_points::{ChangePoint, Observation, Sensitivity, change_points};
pub use self::ranks::{MIN_RUNS, drift, paired_ratio, unpaired_ratio};
pub use self::samples::Samples;
pub use self::stopping::{RoundKind, RoundLimits, StoppingRule};
pub use self::summary::SeriesSummary;

/// A number that was measured: a count, such as of nanoseconds, or any other size.
pub trait Measurement: Copy {
    /// The number itself.
    fn value(self) -> f64;
}

impl Measurement for u64 {
    fn value(self) -> f64 {
        self as f64
    }
}

impl Measurement for f64 {
    fn value(self) -> f64 {
        self
    }
}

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
