//! When a comparison has run enough rounds.

use std::time::Duration;

use super::{Estimate, MIN_RUNS, Measurement, drift, paired_ratio};

/// Even a slow command gets this many rounds.
const MIN_ROUNDS: usize = 10;
/// With fewer rounds, the width of an interval of times says little.
const MIN_ROUNDS_TO_CHECK: usize = 30;
const MAX_ROUNDS: usize = 10_000;
/// The time limits are per command.
const MIN_TIME: Duration = Duration::from_millis(500);
const MAX_TIME: Duration = Duration::from_secs(5);
/// An interval's upper end over its lower: about 1% each way, which puts 3% six standard errors out.
const NARROW: f64 = 1.02;
/// The same for counts, in which 0.5% must stand out.
const NARROW_COUNTS: f64 = 1.001;

/// What the user asks for. A limit that is absent has its default.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoundLimits {
    /// The fewest rounds.
    pub least: Option<usize>,
    /// The most rounds. It overrides the other two.
    pub most: Option<usize>,
    /// The least time for each command.
    pub least_time: Option<Duration>,
}

/// What one round yields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RoundKind {
    /// One noisy reading of each command.
    #[default]
    Timed,
    /// Many readings, from suites that repeat their benchmarks themselves.
    Suite,
    /// A count that hardly varies.
    Counted,
}

/// Stops once every interval is narrow, or time is up. It looks at widths alone: stopping as soon as a difference
/// showed would find one in any noise.
#[derive(Default)]
pub struct StoppingRule {
    limits: RoundLimits,
    kind: RoundKind,
    next_check: usize,
}

impl StoppingRule {
    /// A rule for one comparison.
    pub fn new(limits: RoundLimits, kind: RoundKind) -> Self {
        Self { limits, kind, next_check: 0 }
    }

    /// Call this after each round, with each command's values so far.
    pub fn is_done<T: Measurement>(&mut self, values: &[&[T]], elapsed: Duration) -> bool {
        let Some((first, others)) = values.split_first() else { return true };
        let (rounds, each) = (first.len(), elapsed.div_f64(values.len() as f64));
        let (fewest, first_check, min_time, narrow) = match self.kind {
            RoundKind::Timed => (MIN_ROUNDS, MIN_ROUNDS_TO_CHECK, MIN_TIME, Some(NARROW)),
            RoundKind::Suite => (MIN_RUNS, MIN_ROUNDS_TO_CHECK, Duration::ZERO, None),
            RoundKind::Counted => (MIN_RUNS, MIN_RUNS, Duration::ZERO, Some(NARROW_COUNTS)),
        };
        let least = self.limits.least.unwrap_or(fewest);
        if rounds >= self.limits.most.unwrap_or(MAX_ROUNDS.max(least)) {
            return true;
        }
        if rounds < least || each < self.limits.least_time.unwrap_or(min_time) {
            return false;
        }
        if each >= MAX_TIME {
            return true;
        }
        if rounds < first_check.max(self.next_check) {
            return false;
        }
        self.next_check = rounds + rounds / 2;
        let Some(narrow) = narrow else { return true };
        let is_narrow = |ratio: Estimate| ratio.interval.is_some_and(|(low, high)| high / low <= narrow);
        match others {
            [] => is_narrow(drift(first)),
            _ => others.iter().all(|other| is_narrow(paired_ratio(other, first))),
        }
    }
}
