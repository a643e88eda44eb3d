//! Finds where the level of a series changes, by seeded binary segmentation of its logarithms.
//!
//! The noise is estimated from the differences between neighbours, which steps hardly affect. Lone outliers are pulled
//! toward the median of their neighbours. Stretches of every scale are then searched for their best split, and a split
//! counts if Bonferroni's correction, over all splits of all series, leaves it significant.

#[cfg(test)]
mod tests;

use std::ops::Range;

use super::ranks::log;
use super::samples::student_t;
use super::{Estimate, SeriesSummary};

/// The chance of any false alarm, in all series together.
const FALSE_ALARM: f64 = 0.01;
/// A median of this many neighbours keeps a level that lasts for three.
const WINDOW: usize = 5;
/// How many standard deviations from its neighbours a value may count for.
const CLIP: f64 = 2.5;
/// Beyond this many, it is an outlier.
const OUTLIER: f64 = 4.0;
/// The places whose cost is within this of the best one's are a 95% confidence set.
const PLACE_MARGIN: f64 = 7.35;

/// One value of a series.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    /// It is above 0.
    pub value: f64,
    /// Its standard error as a part of it, or 0 if that is unknown. A less certain value weighs less.
    pub error: f64,
}

/// What counts as a change.
#[derive(Clone, Copy, Debug)]
pub struct Sensitivity {
    /// The smallest change, such as 0.005.
    pub least_change: f64,
    /// Whether the values are counts without outliers, so that a single one can be a new level.
    pub is_exact: bool,
    /// How many series are being searched.
    pub series_count: usize,
}

/// A change of level.
#[derive(Clone, Debug, PartialEq)]
pub struct ChangePoint {
    /// The first value of the new level.
    pub at: usize,
    /// The earliest and the latest that this could be.
    pub places: (usize, usize),
    /// The level since the previous change.
    pub before: f64,
    /// The level until the next change.
    pub after: f64,
    /// `after` over `before`.
    pub ratio: Estimate,
}

/// The changes in a series, in order.
pub fn change_points(series: &[Observation], sensitivity: Sensitivity) -> Vec<ChangePoint> {
    let shortest = if sensitivity.is_exact { 1 } else { WINDOW.div_ceil(2) };
    if series.len() < 2 * shortest {
        return Vec::new();
    }
    let model = Model::new(series, sensitivity, shortest);
    let mut bounds = model.candidates();
    bounds.extend([0, series.len()]);
    bounds.sort_unstable();
    model.prune(&mut bounds);
    for at in 1..bounds.len() - 1 {
        bounds[at] = model.place(bounds[at - 1], bounds[at], bounds[at + 1]).0;
    }
    model.prune(&mut bounds);
    bounds.windows(3).map(|it| model.describe(it[0], it[1], it[2])).collect()
}

struct Model {
    logs: Vec<f64>,
    /// Each logarithm's standard deviation.
    deviations: Vec<f64>,
    /// Running totals of the weights, and of the weighted logarithms with their outliers clipped.
    totals: Vec<(f64, f64)>,
    /// The degrees of freedom of the estimate of the noise.
    freedom: f64,
    /// The fewest values in a level.
    shortest: usize,
    sensitivity: Sensitivity,
}

impl Model {
    fn new(series: &[Observation], sensitivity: Sensitivity, shortest: usize) -> Self {
        let logs = Vec::from_iter(series.iter().map(|it| log(it.value)));
        // An error is itself uncertain, and leaves out what differs between builds. So half of each variance is the usual.
        let usual = SeriesSummary::of(&Vec::from_iter(series.iter().map(|it| it.error))).median();
        let variance =
            |it: &Observation| if usual > 0.0 { (1.0 + (it.error / usual).powi(2)) / 2.0 } else { 1.0 };
        let variances = Vec::from_iter(series.iter().map(variance));
        let scale = long_run_noise(&logs, &variances).max(sensitivity.least_change / 10.0).max(1e-7);
        let deviations = Vec::from_iter(variances.iter().map(|variance| scale * variance.sqrt()));
        let (mut totals, mut outliers) = (vec![(0.0, 0.0)], 0.0);
        for (at, deviation) in deviations.iter().enumerate() {
            let center = if sensitivity.is_exact { logs[at] } else { median_around(&logs, at) };
            let clipped = logs[at].clamp(center - CLIP * deviation, center + CLIP * deviation);
            outliers += f64::from((logs[at] - center).abs() > OUTLIER * deviation);
            let (weight, (weights, sum)) = (deviation.powi(-2), totals[at]);
            totals.push((weights + weight, sum + weight * clipped));
        }
        // A level must last longer than any run of outliers that chance would give.
        let (count, places) = (logs.len() as f64, (logs.len() * sensitivity.series_count.max(1)) as f64);
        let longest_run = (FALSE_ALARM / places).ln() / (outliers / count).ln();
        let shortest = (longest_run.ceil() as usize).min(logs.len() / 4).min(2 * WINDOW).max(shortest);
        // Differences overlap, so each is worth less than a value. A long series is judged by its batches.
        let freedom = (0.6 * (count - 1.0)).clamp(1.0, (count / 6.0).max(24.0));
        Self { logs, deviations, totals, freedom, shortest, sensitivity }
    }

    /// The weighted mean of a stretch, and its variance.
    fn level(&self, stretch: Range<usize>) -> (f64, f64) {
        let (start, end) = (self.totals[stretch.start], self.totals[stretch.end]);
        let variance = 1.0 / (end.0 - start.0);
        ((end.1 - start.1) * variance, variance)
    }

    /// The square of Student's t for a split, or 0 if the change is too small to count.
    fn strength(&self, start: usize, at: usize, end: usize) -> f64 {
        let (before, after) = (self.level(start..at), self.level(at..end));
        let change = after.0 - before.0;
        if change.abs() < self.sensitivity.least_change {
            0.0
        } else {
            change * change / (before.1 + after.1)
        }
    }

    fn is_significant(&self, strength: f64) -> bool {
        // Wallace's approximation turns t into a normal deviate, and Mills' ratio bounds its two tails.
        let freedom = self.freedom;
        let deviate =
            (freedom * (strength / freedom).ln_1p()).sqrt() * (8.0 * freedom + 1.0) / (8.0 * freedom + 3.0);
        let chance = (-deviate * deviate / 2.0).exp() / deviate * std::f64::consts::FRAC_2_PI.sqrt();
        chance * (self.logs.len() * self.sensitivity.series_count.max(1)) as f64 <= FALSE_ALARM
    }

    fn splits(&self, start: usize, end: usize) -> Range<usize> {
        start + self.shortest..(end + 1).saturating_sub(self.shortest)
    }

    /// The best split of each stretch, from the strongest down, unless the stretch holds a stronger one.
    fn candidates(&self) -> Vec<usize> {
        let (count, mut found) = (self.logs.len(), Vec::new());
        let mut length = count;
        loop {
            for start in (0..count - length).step_by(length / 2).chain([count - length]) {
                let end = start + length;
                let splits = self.splits(start, end).map(|at| (self.strength(start, at, end), at));
                if let Some((strength, at)) = splits.max_by(|one, other| one.0.total_cmp(&other.0))
                    && self.is_significant(strength)
                {
                    found.push((strength, at, start + 1..end));
                }
            }
            if length == 2 * self.shortest {
                break;
            }
            length = (length / 2).max(2 * self.shortest);
        }
        found.sort_by(|one, other| other.0.total_cmp(&one.0));
        let mut chosen = std::collections::BTreeSet::new();
        for (_, at, stretch) in found {
            if chosen.range(stretch).next().is_none() {
                chosen.insert(at);
            }
        }
        Vec::from_iter(chosen)
    }

    /// How many times its expected variance a short stretch has, and at least 1. A few outliers that fall together are
    /// told from a level by how they disagree.
    fn scatter(&self, stretch: Range<usize>) -> f64 {
        if !(2..2 * WINDOW).contains(&stretch.len()) || self.sensitivity.is_exact {
            return 1.0;
        }
        let (level, freedom) = (self.level(stretch.clone()).0, (stretch.len() - 1) as f64);
        (stretch.map(|at| ((self.logs[at] - level) / self.deviations[at]).powi(2)).sum::<f64>() / freedom)
            .max(1.0)
    }

    /// Removes the weakest change, until each is significant between its neighbours.
    fn prune(&self, bounds: &mut Vec<usize>) {
        let weakest = |bounds: &[usize]| {
            let strength = |it: &[usize]| {
                let scatter = self.scatter(it[0]..it[1]).max(self.scatter(it[1]..it[2]));
                self.strength(it[0], it[1], it[2]) / scatter
            };
            let strengths = bounds.windows(3).map(strength);
            (1..).zip(strengths).min_by(|one, other| one.1.total_cmp(&other.1))
        };
        while let Some((at, _)) = weakest(bounds).filter(|it| !self.is_significant(it.1)) {
            bounds.remove(at);
        }
    }

    /// The likeliest place of a change between its neighbours, and the first and last that are plausible.
    fn place(&self, start: usize, at: usize, end: usize) -> (usize, (usize, usize)) {
        let (before, after) = (self.level(start..at).0, self.level(at..end).0);
        // Twice the negative log-likelihood under Student's t with 4 degrees of freedom, which outliers sway little.
        let cost = |at: usize, level: f64| {
            5.0 * (((self.logs[at] - level) / self.deviations[at]).powi(2) / 4.0).ln_1p()
        };
        let (mut costs, mut sum) = (Vec::new(), 0.0);
        for split in start + 1..end {
            sum += cost(split - 1, before) - cost(split - 1, after);
            costs.push((split, sum));
        }
        let (best, least) =
            costs.iter().fold((at, f64::MAX), |best, &it| if it.1 < best.1 { it } else { best });
        costs.retain(|it| it.1 <= least + PLACE_MARGIN);
        (best, (costs.first().map_or(at, |it| it.0), costs.last().map_or(at, |it| it.0)))
    }

    fn describe(&self, start: usize, at: usize, end: usize) -> ChangePoint {
        let (before, after) = (self.level(start..at), self.level(at..end));
        let (change, margin) =
            (after.0 - before.0, student_t(self.freedom as usize) * (before.1 + after.1).sqrt());
        let (earliest, latest) = self.place(start, at, end).1;
        ChangePoint {
            at,
            places: (earliest.min(at), latest.max(at)),
            before: before.0.exp(),
            after: after.0.exp(),
            ratio: Estimate {
                value: change.exp(),
                interval: Some(((change - margin).exp(), (change + margin).exp())),
            },
        }
    }
}

/// The standard deviation of a value whose relative variance is 1. Neighbours that share their noise make a mean less
/// certain than their differences suggest, so the means of short batches are asked too.
fn long_run_noise(logs: &[f64], variances: &[f64]) -> f64 {
    const BATCH: usize = 5;
    const LAG: usize = 3;
    let single = noise(logs, variances, 1);
    if logs.len() < 5 * LAG || single == 0.0 {
        return single;
    }
    // There are too few batches. Shared noise also shows as values that differ more when they are further apart.
    if logs.len() < 8 * BATCH {
        return single * (noise(logs, variances, LAG) / single).powi(2).clamp(1.0, 2.0);
    }
    let batch = |(logs, variances): (&[f64], &[f64])| {
        let weights: f64 = variances.iter().map(|variance| 1.0 / variance).sum();
        let center = SeriesSummary::of(logs).median();
        let clip = |log: f64, reach: f64| log.clamp(center - reach, center + reach);
        let weighted = logs.iter().zip(variances).map(|(&log, it)| clip(log, CLIP * single * it.sqrt()) / it);
        (weighted.sum::<f64>() / weights, 1.0 / weights)
    };
    let (means, variances): (Vec<f64>, Vec<f64>) =
        logs.chunks_exact(BATCH).zip(variances.chunks_exact(BATCH)).map(batch).unzip();
    // Frequent real steps look like shared noise too, which is why there is a cap.
    noise(&means, &variances, 1).clamp(single, 2.0 * single)
}

/// The root mean square of the differences between values `lag` apart, without those that are steps or outliers.
fn noise(logs: &[f64], variances: &[f64], lag: usize) -> f64 {
    let difference =
        |at: usize| (logs[at] - logs[at - lag]).abs() / (variances[at] + variances[at - lag]).sqrt();
    let mut sizes = Vec::from_iter((lag..logs.len()).map(difference));
    // The upper quartile, since most differences of coarse values are 0.
    let quartile = (sizes.len() - 1) * 3 / 4;
    let limit = 3.5 * *sizes.select_nth_unstable_by(quartile, f64::total_cmp).1;
    sizes.retain(|&size| size <= limit);
    (sizes.iter().map(|size| size * size).sum::<f64>() / sizes.len() as f64).sqrt()
}

fn median_around(logs: &[f64], at: usize) -> f64 {
    let start = at.saturating_sub(WINDOW / 2).min(logs.len() - WINDOW);
    let mut window: [f64; WINDOW] = std::array::from_fn(|offset| logs[start + offset]);
    window.sort_unstable_by(f64::total_cmp);
    window[WINDOW / 2]
}
