use std::time::Duration;

use fastrand::Rng;
use proptest::prelude::*;

use super::ranks::nth_pairwise_mean;
use super::*;

/// A comparison of default length, of 20 ms against `factor` times that. The machine wanders, each run has noise of
/// its own, and one in twenty is interrupted.
fn simulated(seed: u64, factor: f64) -> Estimate {
    let (mut random, mut stopping) = (Rng::with_seed(seed), StoppingRule::default());
    let (mut times, mut speed, mut elapsed) = ([Vec::new(), Vec::new()], 1.0, Duration::ZERO);
    while !stopping.is_done(&[&times[0], &times[1]], elapsed) {
        let first = random.usize(..2);
        for at in [first, 1 - first] {
            speed = f64::clamp(speed + (random.f64() - 0.5) * 0.04, 0.8, 1.4);
            let interruption = if random.u8(..20) == 0 { 1.0 + random.f64() * 2.0 } else { 1.0 };
            let time = 20e6 * [1.0, factor][at] * speed * (1.0 + random.f64() * 0.2) * interruption;
            times[at].push(time as u64);
            elapsed += Duration::from_nanos(time as u64);
        }
    }
    paired_ratio(&times[1], &times[0])
}

#[test]
fn a_command_seldom_differs_from_itself() {
    let claims = (0..300).map(|seed| simulated(seed, 1.0)).filter(|it| it.is_above(1.0) || it.is_below(1.0));
    let claims = claims.count();
    assert!((3..=24).contains(&claims), "{claims} of 300");
}

#[test]
fn three_percent_is_found_through_noise() {
    let found = (0..100).filter(|&seed| simulated(seed, 1.03).is_above(1.0)).count();
    assert!(found >= 95, "{found} of 100");
}

/// The rounds that the rule asks for, if each takes this long and gives the same value.
fn rounds(limits: RoundLimits, kind: RoundKind, each: Duration) -> u32 {
    let (mut stopping, mut values) = (StoppingRule::new(limits, kind), vec![7.0]);
    while !stopping.is_done(&[&values, &values], each * 2 * values.len() as u32) {
        values.push(7.0);
    }
    values.len() as u32
}

#[test]
fn each_kind_of_round_has_its_own_least_number() {
    let (any, slow, quick) = (RoundLimits::default(), Duration::from_secs(60), Duration::from_millis(100));
    let kinds = [RoundKind::Timed, RoundKind::Suite, RoundKind::Counted];
    assert_eq!(kinds.map(|kind| rounds(any, kind, slow)), [10, 6, 6]);
    assert_eq!(kinds.map(|kind| rounds(any, kind, quick)), [30, 30, 6]);
    assert_eq!(rounds(RoundLimits { least: Some(2), ..any }, RoundKind::Timed, slow), 2);
    assert_eq!(rounds(RoundLimits { least_time: Some(slow), ..any }, RoundKind::Timed, quick), 600);
}

#[test]
fn a_difference_of_profiles_pairs_the_stacks_of_programs_with_other_names() {
    let both = flame::difference("old;main;parse 5\nold;main;gone 2\n", "new;main;parse 9\n").unwrap();
    let mut lines = Vec::from_iter(both.lines());
    lines.sort_unstable();
    assert_eq!(lines, ["main;gone 2 0", "main;parse 5 9"]);
}

#[test]
fn intervals_are_cut_where_the_published_tables_cut_them() {
    // Wilcoxon's critical value for 10 pairs is 8, so the interval starts at the 9th mean.
    let ours: Vec<u64> = (0..10).map(|power| 1_000_000 + 100 * 3u64.pow(power)).collect();
    let logs: Vec<f64> = ours.iter().map(|&time| (time as f64 / 1e6).ln()).collect();
    let (low, high) = paired_ratio(&ours, &[1_000_000; 10]).interval.unwrap();
    assert!((low.ln() - nth_pairwise_mean(&logs, 8)).abs() < 1e-9);
    assert!((high.ln() - nth_pairwise_mean(&logs, 46)).abs() < 1e-9);
    // Mann and Whitney's for 5 and 5 is 2, so it starts at the 3rd ratio.
    let (low, high) = unpaired_ratio(&[100, 200, 400, 800, 1600], &[96, 97, 98, 99, 100]).interval.unwrap();
    assert!((low - 100.0 / 98.0).abs() < 1e-9 && (high - 1600.0 / 98.0).abs() < 1e-9, "{low} {high}");
}

#[test]
fn too_few_runs_give_no_interval() {
    for runs in 0..10 {
        assert_eq!(paired_ratio(&vec![2; runs], &vec![1; runs]).interval.is_some(), runs >= MIN_RUNS);
    }
    assert!(unpaired_ratio(&[2; MIN_RUNS], &[1; MIN_RUNS]).is_above(1.9));
    assert_eq!(drift(&[5]).interval, None);
}

#[test]
fn a_summary_has_the_textbook_figures() {
    let summary = SeriesSummary::of(&[104, 100, 102, 900, 101, 103]);
    assert_eq!((summary.median(), summary.mean(), summary.percentile(100.0)), (102.5, 235.0, 900.0));
    assert_eq!((summary.outliers(), SeriesSummary::of(&[1, 3, 5]).deviation()), (1, Some(2.0)));
}

proptest! {
    #[test]
    fn the_rounds_stay_within_their_limits(least in 1..200usize, more in 0..200usize, millis in 1..9000u64) {
        let limits = RoundLimits { least: Some(least), most: Some(least + more), least_time: None };
        for kind in [RoundKind::Timed, RoundKind::Suite, RoundKind::Counted] {
            let rounds = rounds(limits, kind, Duration::from_millis(millis)) as usize;
            prop_assert!((least..=least + more).contains(&rounds));
        }
    }

    #[test]
    fn bisection_finds_what_listing_finds(values in prop::collection::vec(-40..40, 1..14)) {
        let mut sorted: Vec<f64> = values.into_iter().map(|value| f64::from(value) / 7.0).collect();
        sorted.sort_by(f64::total_cmp);
        let pairs = (0..sorted.len()).flat_map(|at| (0..=at).map(move |other| (at, other)));
        let mut means: Vec<f64> = pairs.map(|(at, other)| sorted[at].midpoint(sorted[other])).collect();
        means.sort_by(f64::total_cmp);
        for (nth, mean) in means.into_iter().enumerate() {
            prop_assert!((nth_pairwise_mean(&sorted, nth) - mean).abs() < 1e-12);
        }
    }

    #[test]
    fn swapping_the_sides_inverts_a_ratio(pairs in prop::collection::vec((any::<u64>(), any::<u64>()), 6..90)) {
        let (ours, theirs): (Vec<u64>, Vec<u64>) = pairs.into_iter().unzip();
        for ratio in [paired_ratio::<u64>, unpaired_ratio::<u64>] {
            let (there, back) = (ratio(&ours, &theirs), ratio(&theirs, &ours));
            let ((low, high), (_, back_high)) = (there.interval.unwrap(), back.interval.unwrap());
            prop_assert!((there.value * back.value - 1.0).abs() < 1e-9 && (low * back_high - 1.0).abs() < 1e-9);
            prop_assert!(low <= there.value && there.value <= high);
        }
    }

    #[test]
    fn a_few_wild_runs_move_nothing(times in prop::collection::vec(1000..9000u64, 30..90), wild in any::<[u64; 3]>()) {
        let mut spoilt = times.clone();
        spoilt[..3].copy_from_slice(&wild);
        prop_assert_eq!(paired_ratio(&spoilt, &times), Estimate { value: 1.0, interval: Some((1.0, 1.0)) });
    }
}
