//! Ratios of run times, by Hodges and Lehmann's estimator. Their intervals come from ranks, so they assume no
//! distribution, and a few wild runs don't move them.

use super::{Estimate, Measurement, SeriesSummary};

/// The fewest runs that give a 95% interval. With fewer, even winning every round could be chance.
pub const MIN_RUNS: usize = 6;
/// The confidence of every interval that is shown.
pub(super) const USUAL: Confidence = Confidence { tail: 0.025, deviations: 1.96 };
/// Up to this many pairs, the signed-rank distribution is computed exactly. Beyond, the normal approximation is close
/// enough.
const MAX_EXACT_PAIRS: usize = 60;
/// How many batches of consecutive runs a series is cut into, for an unpaired comparison.
const BATCHES: usize = 10;

#[derive(Clone, Copy)]
pub(super) struct Confidence {
    /// The probability in each tail of an interval.
    pub tail: f64,
    /// Where that tail starts in a normal distribution.
    pub deviations: f64,
}

/// `ours` over `theirs`, where each round ran both in random order. The interval is that of Wilcoxon's signed-rank
/// test, which the random order makes valid however the machine drifts.
pub fn paired_ratio<T: Measurement>(ours: &[T], theirs: &[T]) -> Estimate {
    paired_ratio_with(USUAL, ours, theirs)
}

pub(super) fn paired_ratio_with<T: Measurement>(
    confidence: Confidence,
    ours: &[T],
    theirs: &[T],
) -> Estimate {
    let mut logs: Vec<f64> =
        ours.iter().zip(theirs).map(|(&ours, &theirs)| log(ours) - log(theirs)).collect();
    logs.sort_by(f64::total_cmp);
    let pairs = logs.len();
    let means = pairs * (pairs + 1) / 2;
    let cut = if pairs <= MAX_EXACT_PAIRS {
        let mut ways = vec![0.0; means + 1];
        ways[0] = 1.0;
        for rank in 1..=pairs {
            for sum in (rank..=means).rev() {
                ways[sum] += ways[sum - rank];
            }
        }
        tail_length(&ways, confidence)
    } else {
        let deviation = (means as f64 * (2 * pairs + 1) as f64 / 12.0).sqrt();
        (means as f64 / 2.0 - confidence.deviations * deviation) as usize
    };
    estimate(means, cut, |nth| nth_pairwise_mean(&logs, nth))
}

/// `ours` divided by `theirs`, where they were measured at different times. Consecutive runs share their noise, so the
/// interval is Mann and Whitney's over the medians of batches, and not over single runs.
pub fn unpaired_ratio<T: Measurement>(ours: &[T], theirs: &[T]) -> Estimate {
    let (ours, theirs) = (batch_medians(ours), batch_medians(theirs));
    let mut logs: Vec<f64> = ours.iter().flat_map(|ours| theirs.iter().map(move |it| ours - it)).collect();
    logs.sort_by(f64::total_cmp);
    // The coefficients of a Gaussian binomial count the orderings with each number of inversions.
    let mut ways = vec![0.0; logs.len() + 1];
    ways[0] = 1.0;
    for step in 1..=ours.len() {
        let far = theirs.len() + step;
        for at in (far..ways.len()).rev() {
            ways[at] -= ways[at - far];
        }
        for at in step..ways.len() {
            ways[at] += ways[at - step];
        }
    }
    estimate(logs.len(), tail_length(&ways, USUAL), |nth| logs[nth])
}

/// The later half of a series divided by the earlier half.
pub fn drift(times: &[impl Measurement]) -> Estimate {
    let (earlier, later) = times.split_at(times.len() / 2);
    unpaired_ratio(later, earlier)
}

/// It is finite for 0 too.
pub(super) fn log(size: impl Measurement) -> f64 {
    size.value().max(1e-18).ln()
}

fn batch_medians(times: &[impl Measurement]) -> Vec<f64> {
    let count = times.len().min(BATCHES);
    let batch = |at: usize| &times[at * times.len() / count..(at + 1) * times.len() / count];
    (0..count).map(|at| log(SeriesSummary::of(batch(at)).median())).collect()
}

/// How many of a statistic's lowest values together have a probability of at most one tail.
fn tail_length(ways: &[f64], confidence: Confidence) -> usize {
    let (limit, mut sum) = (confidence.tail * ways.iter().sum::<f64>(), 0.0);
    let fits = |ways: &&f64| {
        sum += **ways;
        sum <= limit
    };
    ways.iter().take_while(fits).count()
}

/// From `count` sorted logarithms: their median, and the `cut`th from each end.
fn estimate(count: usize, cut: usize, nth: impl Fn(usize) -> f64) -> Estimate {
    if count == 0 {
        return Estimate { value: 1.0, interval: None };
    }
    Estimate {
        value: nth((count - 1) / 2).midpoint(nth(count / 2)).exp(),
        interval: (cut > 0).then(|| (nth(cut - 1).exp(), nth(count - cut).exp())),
    }
}

/// The `nth` smallest of the means of all pairs, including each value with itself. They are too many to list, so this
/// bisects.
pub(super) fn nth_pairwise_mean(sorted: &[f64], nth: usize) -> f64 {
    let (mut low, mut high) = (sorted[0] - 1.0, sorted[sorted.len() - 1]);
    for _ in 0..64 {
        let limit = low.midpoint(high);
        let (mut end, mut within, mut greatest) = (sorted.len(), 0, f64::MIN);
        for (at, value) in sorted.iter().enumerate() {
            while end > at && value.midpoint(sorted[end - 1]) > limit {
                end -= 1;
            }
            if end > at {
                within += end - at;
                greatest = greatest.max(value.midpoint(sorted[end - 1]));
            }
        }
        // Landing on a real mean keeps ties exact, so equal times never give an interval that excludes 1.
        if within > nth { high = greatest } else { low = limit }
    }
    high
}
