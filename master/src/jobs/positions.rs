//! Maps a task's index to its *position*: its place in the job, counted from 0. Indexes may have gaps and positions
//! don't, so what is kept by position stays small.

use kaon_schema::{InvalidJob, Range};

#[derive(Default)]
pub(crate) struct TaskPositions {
    /// Each range that isn't empty, and the position of its first task.
    ranges: Vec<(Range, u64)>,
    /// Offsets into `ranges`, sorted by first index. Each comes with the highest index in that range and those before
    /// it.
    by_first: Vec<(usize, u64)>,
    pub count: u64,
}

impl TaskPositions {
    pub fn new(triples: &[[u64; 3]]) -> Result<Self, InvalidJob> {
        let ranges: Vec<_> =
            triples.iter().map(|&[first, step, count]| Range { first, step, count }).collect();
        let (count, mut position, mut highest) = (kaon_schema::count_tasks(&ranges)?, 0, 0);
        let place = |range: Range| {
            position += range.count;
            (range, position - range.count)
        };
        let ranges: Vec<_> = ranges.into_iter().filter(|range| range.count > 0).map(place).collect();
        let mut order = Vec::from_iter(0..ranges.len());
        order.sort_by_key(|&at| ranges[at].0.first);
        let by_first = order.into_iter().map(|at| {
            let Range { first, step, count } = ranges[at].0;
            highest = highest.max(first + step * (count - 1));
            (at, highest)
        });
        Ok(Self { by_first: by_first.collect(), ranges, count })
    }

    /// Whether each position has the same index in both.
    pub fn has_same_indexes(&self, other: &Self) -> bool {
        // Between two neighbouring edges, both sets of indexes rise in even steps.
        let edges = self
            .ranges
            .iter()
            .chain(&other.ranges)
            .flat_map(|&(range, start)| [start, start + range.count - 1]);
        self.count == other.count && edges.into_iter().all(|at| self.index(at) == other.index(at))
    }

    /// The position must be below the count.
    pub fn index(&self, position: u64) -> u64 {
        let (range, start) = self.ranges[self.ranges.partition_point(|&(_, start)| start <= position) - 1];
        range.first + range.step * (position - start)
    }

    pub fn of(&self, index: u64) -> Option<u64> {
        let before =
            &self.by_first[..self.by_first.partition_point(|&(at, _)| self.ranges[at].0.first <= index)];
        before.iter().rev().take_while(|&&(_, highest)| highest >= index).find_map(|&(at, _)| {
            let (Range { first, step, count }, start) = self.ranges[at];
            let steps = (index - first) / step;
            (steps < count && steps * step == index - first).then_some(start + steps)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn positions_are_places_in_the_list_of_indexes(triples in prop::collection::vec([0..90u64, 1..9u64, 0..6u64], 0..5)) {
            let Ok(positions) = TaskPositions::new(&triples) else { return Ok(()) };
            let all: Vec<u64> = triples.iter().flat_map(|&[first, step, count]| Range { first, step, count }).collect();
            prop_assert_eq!(&Vec::from_iter((0..positions.count).map(|at| positions.index(at))), &all);
            for index in 0..150 {
                prop_assert_eq!(positions.of(index), all.iter().position(|&it| it == index).map(|at| at as u64));
            }
        }

        #[test]
        fn the_same_indexes_are_known_however_they_are_split(
            [one, other] in prop::array::uniform2(prop::collection::vec([0..4u64, 1..3u64, 0..4u64], 0..3)),
        ) {
            let (Ok(one), Ok(other)) = (TaskPositions::new(&one), TaskPositions::new(&other)) else { return Ok(()) };
            let all = |it: &TaskPositions| Vec::from_iter((0..it.count).map(|at| it.index(at)));
            let split = TaskPositions::new(&Vec::from_iter(all(&one).into_iter().map(|index| [index, 1, 1]))).unwrap();
            prop_assert!(one.has_same_indexes(&split));
            prop_assert_eq!(one.has_same_indexes(&other), all(&one) == all(&other));
        }
    }
}
