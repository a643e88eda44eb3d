//! The indexes of a job's tasks.

use super::InvalidJob;
use crate::limits;
use crate::pack::table;

table! {
    /// The indexes `first`, `first + step` and so on: `count` of them.
    #[derive(Copy)]
    Range, RangeArgs {
        first: u64,
        step: u64,
        count: u64,
    }
}

impl Range {
    /// The indexes from 0 to below `count`.
    pub fn upto(count: u64) -> Self {
        Self { first: 0, step: 1, count }
    }

    /// Whether this is one of its indexes.
    pub fn contains(self, index: u64) -> bool {
        let offset = index.checked_sub(self.first).filter(|offset| offset.is_multiple_of(self.step));
        offset.and_then(|offset| offset.checked_div(self.step)).is_some_and(|place| place < self.count)
    }

    fn last_index(self) -> Option<u64> {
        self.step.checked_mul(self.count.saturating_sub(1))?.checked_add(self.first)
    }

    /// The lowest index in both. The ranges are not empty, and their indexes are within the limit.
    fn first_shared(self, other: Self) -> Option<u64> {
        let (low, high) = (self.first.max(other.first), self.last_index()?.min(other.last_index()?));
        if low > high {
            return None;
        }
        // Solves first + step * k = other.first modulo other.step, by Euclid's extended algorithm.
        let (step, modulus) = (i128::from(self.step), i128::from(other.step));
        let (mut gcd, mut rest, mut inverse, mut next) = (step, modulus, 1, 0);
        while rest != 0 {
            (gcd, rest, inverse, next) = (rest, gcd % rest, next, inverse - gcd / rest * next);
        }
        let gap = i128::from(other.first) - i128::from(self.first);
        if gap % gcd != 0 {
            return None;
        }
        let shared = i128::from(self.first) + step * (gap / gcd * inverse).rem_euclid(modulus / gcd);
        let lowest = i128::from(low) + (shared - i128::from(low)).rem_euclid(step / gcd * modulus);
        u64::try_from(lowest).ok().filter(|&index| index <= high)
    }
}

impl Iterator for Range {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        self.nth(0)
    }

    fn nth(&mut self, skipped: usize) -> Option<u64> {
        let left = self.count.checked_sub(skipped as u64 + 1);
        self.count = left.unwrap_or(0);
        let index = left.map(|_| self.first + self.step * skipped as u64)?;
        self.first = index.saturating_add(self.step);
        Some(index)
    }
}

/// How many tasks the ranges hold, if they are within the limits and name no index twice.
pub fn count_tasks(ranges: &[Range]) -> Result<u64, InvalidJob> {
    /// Ranges that span one another are compared in pairs, so there may be only so many.
    const MOST_INTERLEAVED: usize = 16;

    let count = ranges.iter().fold(0u64, |sum, range| sum.saturating_add(range.count));
    if count > limits::TASKS {
        return Err(InvalidJob::TooManyTasks);
    }
    let in_bounds = |range: &Range| {
        (1..=limits::INDEX).contains(&range.step)
            && range.last_index().is_some_and(|last| last <= limits::INDEX)
    };
    if !ranges.iter().all(in_bounds) {
        return Err(InvalidJob::Index);
    }
    if ranges.len() > limits::RANGES {
        return Err(InvalidJob::TooManyRanges);
    }
    let mut sorted: Vec<Range> = ranges.iter().copied().filter(|range| range.count > 0).collect();
    sorted.sort_by_key(|range| range.first);
    let mut open: Vec<Range> = Vec::new();
    for range in sorted {
        open.retain(|earlier| earlier.last_index() >= Some(range.first));
        if let Some(index) = open.iter().find_map(|earlier| earlier.first_shared(range)) {
            return Err(InvalidJob::RepeatedIndex(index));
        }
        open.push(range);
        if open.len() > MOST_INTERLEAVED {
            return Err(InvalidJob::TooManyRanges);
        }
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn ranges_are_refused_exactly_when_an_index_repeats(
            triples in prop::collection::vec((0..60u64, 1..14u64, 0..9u64), 0..5),
        ) {
            let ranges: Vec<_> = triples.iter().map(|&(first, step, count)| Range { first, step, count }).collect();
            let all: Vec<u64> = ranges.iter().copied().flatten().collect();
            match count_tasks(&ranges) {
                Ok(count) => prop_assert_eq!(count as usize, BTreeSet::from_iter(&all).len()),
                Err(InvalidJob::RepeatedIndex(index)) => {
                    prop_assert!(all.iter().filter(|&&other| other == index).count() > 1);
                }
                Err(other) => prop_assert!(false, "{other}"),
            }
        }

        #[test]
        fn no_range_overflows(triples in prop::collection::vec((0..1u64 << 54, 0..1u64 << 54, 0..4u64), 0..4)) {
            let ranges: Vec<_> = triples.iter().map(|&(first, step, count)| Range { first, step, count }).collect();
            if count_tasks(&ranges).is_ok() {
                prop_assert!(ranges.into_iter().flatten().all(|index| index <= limits::INDEX));
            }
        }
    }
}
