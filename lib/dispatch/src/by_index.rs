//! A map by task index, in which neighbours lie side by side. Tasks are sent, and mostly end, in the order of their
//! indexes, and a flood has more of them out than a core's cache holds. With a plain hash, each would miss it twice.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, Hasher};

use rustc_hash::FxBuildHasher;

/// The map.
pub type ByIndex<T> = HashMap<u64, T, BuildHasherDefault<InRuns>>;

/// How many indexes in a row get buckets in a row. The runs are scattered, so a stride does no more harm than usual.
const RUN: u64 = 32;

/// Its hash.
#[derive(Default)]
pub struct InRuns(u64);

impl Hasher for InRuns {
    fn write(&mut self, _: &[u8]) {
        unreachable!("an index is a u64");
    }

    #[inline]
    fn write_u64(&mut self, index: u64) {
        // The standard map takes the bucket from the low bits, and tells a bucket's neighbours apart by the top seven.
        const STEP: u64 = 1 | 1 << (u64::BITS - 7);
        self.0 = FxBuildHasher.hash_one(index / RUN).wrapping_add(index % RUN * STEP);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_side_by_side_and_common_strides_crowd_no_place() {
        const COUNT: u64 = 1 << 12;
        let bucket = |index: u64| BuildHasherDefault::<InRuns>::default().hash_one(index) % (2 * COUNT);
        assert!((0..RUN).all(|index| bucket(index) == (bucket(0) + index) % (2 * COUNT)));
        for stride in (0..40).map(|power| 1 << power).chain([3, 10, 1000, 1_000_000]) {
            let mut loads = vec![0; 2 * COUNT as usize];
            (0..COUNT).for_each(|at| loads[bucket(at * stride) as usize] += 1);
            assert!(loads.iter().all(|&load| load <= 16), "a stride of {stride}: {:?}", loads.iter().max());
        }
    }
}
