//! When a comparison has run enough rounds, if no number was given.

use std::time::Duration;

use super::{Estimate, drift, paired_ratio};

/// Even a slow command gets this many rounds.
const MIN_ROUNDS: usize = 10;
/// With fewer rounds, the width of an interval says little.
const MIN_ROUNDS_TO_CHECK: usize = 30;
const MAX_ROUNDS: usize = 10_000;
/// The time limits are per command.
const MIN_TIME: Duration = Duration::from_millis(500);
const MAX_TIME: Duration = Duration::from_secs(5);
/// An interval's upper end over its lower: about 1% each way, which puts 3% six standard errors out.
const NARROW: f64 = 1.02;

/// Stops once every interval is narrow, or time is up. It looks at widths alone: stopping as soon as a difference
/// showed would find one in any noise.
#[derive(Default)]
pub struct StoppingRule {
    next_check: usize,
}

impl StoppingRule {
    /// Call this after each round, with each command's times so far.
    pub fn is_done(&mut self, times: &[&[u64]], elapsed: Duration) -> bool {
        let Some((first, others)) = times.split_first() else { return true };
        let (rounds, each) = (first.len(), elapsed.div_f64(times.len() as f64));
        if rounds >= MAX_ROUNDS || (rounds >= MIN_ROUNDS && each >= MAX_TIME) {
            return true;
        }
        if rounds < MIN_ROUNDS_TO_CHECK.max(self.next_check) || each < MIN_TIME {
            return false;
        }
        self.next_check = rounds + rounds / 2;
        let is_narrow = |ratio: Estimate| ratio.interval.is_some_and(|(low, high)| high / low <= NARROW);
        match others {
            [] => is_narrow(drift(first)),
            _ => others.iter().all(|other| is_narrow(paired_ratio(other, first))),
        }
    }
}
