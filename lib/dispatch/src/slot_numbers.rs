//! Gives each task that is out the lowest number from 1 that no other has.

use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(crate) struct SlotNumbers {
    by_index: FxHashMap<u64, u32>,
    taken: FxHashSet<u32>,
    /// All numbers up to this one are taken.
    taken_up_to: u32,
}

impl SlotNumbers {
    pub fn take(&mut self, index: u64) -> u32 {
        self.taken_up_to += 1;
        while self.taken.contains(&self.taken_up_to) {
            self.taken_up_to += 1;
        }
        self.adopt(index, self.taken_up_to);
        self.taken_up_to
    }

    /// Records the number of a task that an earlier master has sent out.
    pub fn adopt(&mut self, index: u64, number: u32) {
        self.taken.insert(number);
        self.by_index.insert(index, number);
    }

    pub fn release(&mut self, index: u64) {
        if let Some(number) = self.by_index.remove(&index) {
            self.taken.remove(&number);
            self.taken_up_to = self.taken_up_to.min(number.saturating_sub(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_task_gets_the_lowest_free_number(indexes in prop::collection::vec(0..8u64, 0..60)) {
            let (mut numbers, mut out) = (SlotNumbers::default(), BTreeMap::from([(0, 3)]));
            numbers.adopt(0, 3);
            for index in indexes {
                if out.remove(&index).is_some() {
                    numbers.release(index);
                    continue;
                }
                let lowest = (1..).find(|number| out.values().all(|taken| taken != number)).unwrap();
                prop_assert_eq!(numbers.take(index), lowest);
                out.insert(index, lowest);
            }
        }
    }
}
