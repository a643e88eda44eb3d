//! A histogram of times that costs a few instructions for each, and travels as it is.

use crate::pack::table;

/// Each doubling of the time has 2 to the power of this many buckets.
const PRECISION_BITS: u32 = 4;
const BUCKETS_PER_DOUBLING: usize = 1 << PRECISION_BITS;
/// Enough for any `u64`. A peer's counts beyond these are ignored.
const BUCKETS: usize = (65 - PRECISION_BITS as usize) * BUCKETS_PER_DOUBLING;

table! {
    /// A histogram of times. Bucket N has N ns if N is below 16, and otherwise starts at (16 + N % 16) << (N / 16 - 1) ns.
    Durations, DurationsArgs {
        counts: Vec<u64>,
        sum_ns: u64,
    }
}

impl Durations {
    /// Counts `count` things that took `ns` each.
    #[inline]
    pub fn record(&mut self, ns: u64, count: u64) {
        let shift = (ns | BUCKETS_PER_DOUBLING as u64).ilog2() - PRECISION_BITS;
        let bucket = shift as usize * BUCKETS_PER_DOUBLING + (ns >> shift) as usize;
        if bucket >= self.counts.len() {
            self.counts.resize(bucket + 1, 0);
        }
        self.counts[bucket] += count;
        self.sum_ns = self.sum_ns.saturating_add(ns.saturating_mul(count));
    }

    /// Adds the times of another.
    pub fn merge(&mut self, other: &Self) {
        self.counts.resize(self.counts.len().max(other.counts.len().min(BUCKETS)), 0);
        for (count, more) in self.counts.iter_mut().zip(&other.counts) {
            *count = count.saturating_add(*more);
        }
        self.sum_ns = self.sum_ns.saturating_add(other.sum_ns);
    }

    /// How many times it has.
    pub fn count(&self) -> u64 {
        self.buckets().fold(0, |sum, (_, count)| sum.saturating_add(count))
    }

    /// The middle of each bucket that has any, in nanoseconds, and how many it has. The middle is within 3.2% of each.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        let used = self.counts.iter().take(BUCKETS).enumerate().filter(|(_, count)| **count > 0);
        used.map(|(bucket, &count)| {
            let shift = (bucket / BUCKETS_PER_DOUBLING).saturating_sub(1);
            let start = ((bucket - shift * BUCKETS_PER_DOUBLING) as u64) << shift;
            (start + (1 << shift) / 2, count)
        })
    }

    /// The time that this percentage don't exceed, or 0 if it has none.
    pub fn percentile_ns(&self, percent: f64) -> u64 {
        let mut left = (self.count() as f64 * percent / 100.0).ceil() as u64;
        for (ns, count) in self.buckets() {
            left = left.saturating_sub(count);
            if left == 0 {
                return ns;
            }
        }
        0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn percentiles_are_within_a_32nd_however_the_times_were_merged(
            times in prop::collection::vec((any::<u64>(), 0..64u32), 1..40),
            percent in 1..=100usize,
        ) {
            let mut times = Vec::from_iter(times.into_iter().map(|(ns, shift)| ns >> shift));
            let mut all = Durations::default();
            for part in times.chunks(7) {
                let mut some = Durations::default();
                part.iter().for_each(|&ns| some.record(ns, 1));
                all.merge(&some);
            }
            times.sort_unstable();
            let exact = times[(times.len() * percent).div_ceil(100) - 1];
            prop_assert_eq!(all.count(), times.len() as u64);
            prop_assert!(all.percentile_ns(percent as f64).abs_diff(exact) <= exact / 32);
        }
    }

    #[test]
    fn any_counts_from_a_peer_can_be_merged_and_read() {
        let (mut all, odd) =
            (Durations::default(), Durations { counts: vec![u64::MAX; 9000], sum_ns: u64::MAX });
        all.merge(&odd);
        all.merge(&odd);
        assert_eq!((all.counts.len(), odd.buckets().count(), all.count()), (BUCKETS, BUCKETS, u64::MAX));
    }
}
