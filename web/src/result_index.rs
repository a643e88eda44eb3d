//! Where a job's tasks and failures are among its results, so that finding one doesn't read all those before it.

use std::ops::RangeInclusive;

use kaon_schema::limits::BATCH_BYTES;
use kaon_schema::message::Cursor;

/// At this many slices, each two become one.
const MAX_SLICES: usize = 16_384;

/// Results that follow each other.
#[derive(Clone, Debug)]
pub struct Slice {
    pub start: Cursor,
    pub results: usize,
    /// How many failures the earlier slices have.
    pub failures_before: usize,
    failures: usize,
    indexes: RangeInclusive<u64>,
    bytes: usize,
}

impl Slice {
    pub fn of_one(start: Cursor, index: u64, bytes: usize, is_failure: bool) -> Self {
        Self {
            start,
            results: 1,
            failures_before: 0,
            failures: is_failure.into(),
            indexes: index..=index,
            bytes,
        }
    }

    fn append(&mut self, later: &Self) {
        self.results += later.results;
        self.failures += later.failures;
        self.bytes += later.bytes;
        let (own, other) = (&self.indexes, &later.indexes);
        self.indexes = *own.start().min(other.start())..=*own.end().max(other.end());
    }
}

pub struct ResultIndex {
    slices: Vec<Slice>,
    /// A slice of this size ends where the next cursor is known.
    slice_bytes: usize,
    max_slices: usize,
}

impl Default for ResultIndex {
    fn default() -> Self {
        Self { slices: Vec::new(), slice_bytes: BATCH_BYTES / 2, max_slices: MAX_SLICES }
    }
}

impl ResultIndex {
    /// Adds the next result. The master has a cursor only for the first of each page, so only that may begin a slice.
    pub fn add(&mut self, result: Slice, is_first_of_page: bool) {
        if let Some(last) = self.slices.last_mut()
            && (!is_first_of_page || last.bytes < self.slice_bytes)
        {
            return last.append(&result);
        }
        if self.slices.len() == self.max_slices {
            let merge = |pair: &[Slice]| {
                let mut first = pair[0].clone();
                first.append(&pair[1]);
                first
            };
            self.slices = self.slices.chunks_exact(2).map(merge).collect();
            self.slice_bytes *= 2;
        }
        self.slices.push(Slice { failures_before: self.failures(), ..result });
    }

    pub fn failures(&self) -> usize {
        self.slices.last().map_or(0, |last| last.failures_before + last.failures)
    }

    /// The slices that may have this task's result.
    pub fn slices_around(&self, index: u64) -> impl Iterator<Item = &Slice> {
        self.slices.iter().filter(move |slice| slice.indexes.contains(&index))
    }

    /// The slices that have failures, apart from the first `skipped` failures.
    pub fn slices_with_failures(&self, skipped: usize) -> impl Iterator<Item = &Slice> {
        self.slices.iter().filter(move |it| it.failures > 0 && it.failures_before + it.failures > skipped)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_task_and_every_failure_is_in_the_slices_that_are_named_for_it(
            results in prop::collection::vec((0..100u64, any::<bool>(), any::<bool>()), 1..200),
        ) {
            let mut found = ResultIndex { slice_bytes: 2, max_slices: 8, ..ResultIndex::default() };
            for (at, &(index, is_failure, is_first_of_page)) in results.iter().enumerate() {
                let start = Cursor { result: at as u64, rest: 0 };
                found.add(Slice::of_one(start, index, 1, is_failure), is_first_of_page);
            }
            prop_assert!(found.slices.len() <= 8);
            let places = |slice: &Slice| slice.start.result as usize..slice.start.result as usize + slice.results;
            for (at, &(index, ..)) in results.iter().enumerate() {
                prop_assert!(found.slices_around(index).any(|slice| places(slice).contains(&at)));
            }
            let failures = Vec::from_iter((0..results.len()).filter(|&at| results[at].1));
            prop_assert_eq!(found.failures(), failures.len());
            for (number, &at) in failures.iter().enumerate() {
                let slice = found.slices_with_failures(number).next().unwrap();
                prop_assert_eq!(places(slice).filter(|&at| results[at].1).nth(number - slice.failures_before), Some(at));
            }
        }
    }
}
