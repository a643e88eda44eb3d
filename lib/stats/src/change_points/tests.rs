use fastrand::Rng;
use proptest::prelude::*;

use super::*;

const TIMES: Sensitivity = Sensitivity { least_change: 0.01, is_exact: false, series_count: 1 };

fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (random.f64() * std::f64::consts::TAU).cos()
}

/// A series with 1% of noise, of which neighbours share some. One value in thirty is an outlier, and one stretch is
/// four times as noisy, as its errors say.
fn history(seed: u64, count: usize, steps: &[(usize, f64)]) -> Vec<Observation> {
    let (mut random, mut noise) = (Rng::with_seed(seed), 0.0);
    let busy = random.usize(..count);
    let observe = |at: usize| {
        let error = if (busy..busy + count / 20).contains(&at) { 0.04 } else { 0.01 };
        noise = 0.2 * noise + error * normal(&mut random);
        let outlier = if random.u8(..30) == 0 { 1.0 + random.f64() * 0.3 } else { 1.0 };
        let level: f64 = steps.iter().filter(|step| step.0 <= at).map(|step| step.1).product();
        Observation { value: level * noise.exp() * outlier, error }
    };
    (0..count).map(observe).collect()
}

fn places(values: &[f64], sensitivity: Sensitivity) -> Vec<usize> {
    let series = Vec::from_iter(values.iter().map(|&value| Observation { value, error: 0.0 }));
    change_points(&series, sensitivity).iter().map(|it| it.at).collect()
}

#[test]
fn a_history_with_no_change_seldom_has_an_alarm_whatever_its_length() {
    for count in [8, 30, 200] {
        let alarms =
            (0..300).filter(|&seed| !change_points(&history(seed, count, &[]), TIMES).is_empty()).count();
        assert!(alarms <= 12, "{alarms} of 300 histories of {count}");
    }
}

#[test]
fn many_benchmarks_dont_multiply_the_false_alarms() {
    let sensitivity = Sensitivity { series_count: 100, ..TIMES };
    let has_alarm = |lab: &u64| {
        (0..100).any(|it| !change_points(&history(lab * 100 + it, 100, &[]), sensitivity).is_empty())
    };
    let alarms = (0..20).filter(has_alarm).count();
    assert!(alarms <= 2, "{alarms} of 20");
}

#[test]
fn three_percent_is_found_with_its_place_and_size() {
    let (mut near, mut within_places, mut within_interval) = (0, 0, 0);
    for seed in 0..200 {
        let at = 20 + seed as usize * 4 / 5;
        if let [found] = &change_points(&history(seed, 200, &[(at, 1.03)]), TIMES)[..] {
            near += usize::from(found.at.abs_diff(at) <= 1);
            within_places += usize::from((found.places.0..=found.places.1).contains(&at));
            within_interval += usize::from(!found.ratio.is_above(1.03) && !found.ratio.is_below(1.03));
        }
    }
    assert!(
        near >= 165 && within_places >= 180 && within_interval >= 170,
        "{near} {within_places} {within_interval}"
    );
}

#[test]
fn a_regression_that_was_soon_reverted_is_two_changes_and_a_lone_outlier_none() {
    let found = change_points(&history(4, 300, &[(100, 1.2), (106, 1.0 / 1.2), (294, 1.5)]), TIMES);
    assert_eq!(Vec::from_iter(found.iter().map(|it| it.at)), [100, 106, 294]);
    assert_eq!(places(&[1.0, 1.01, 0.99, 9.0, 1.0, 1.01, 1.0, 0.99, 9.0], TIMES), [0; 0]);
    assert_eq!(places(&[1.0, 1.01, 0.99, 1.0, 2.0, 2.02, 1.99, 2.0], TIMES), [4]);
}

#[test]
fn one_exact_count_is_a_level_unless_it_differs_by_a_trifle() {
    let counts = Sensitivity { least_change: 0.0005, is_exact: true, series_count: 1 };
    assert_eq!(places(&[1e6, 1e6, 1e6 + 9.0, 1e6, 1e6, 1e6, 1e6, 1e6, 1.005e6], counts), [8]);
    assert_eq!(places(&[1e6, 1e6, 1e6, 1e6, 1.0001e6, 1.0001e6, 1.0001e6], counts), [0; 0]);
}

proptest! {
    #[test]
    fn any_series_gives_ordered_changes_with_finite_sizes(
        values in prop::collection::vec((0..4u8, 0.0..0.1f64), 0..60), is_exact: bool, repeats in 1..6usize,
    ) {
        let observe = |&(size, error): &(u8, f64)| Observation { value: [0.0, 1e-9, 1.0, 1e12][usize::from(size)], error };
        let series = Vec::from_iter(values.iter().flat_map(|it| vec![observe(it); repeats]));
        let found = change_points(&series, Sensitivity { is_exact, ..TIMES });
        prop_assert!(found.windows(2).all(|pair| pair[0].at < pair[1].at));
        for change in found {
            prop_assert!(0 < change.places.0 && change.places.0 <= change.at && change.at <= change.places.1);
            prop_assert!(change.places.1 < series.len() && change.ratio.value.is_finite());
        }
    }

    #[test]
    fn the_unit_doesnt_matter(seed in 0..1000u64, unit in 1e-9..1e9f64) {
        let values = Vec::from_iter(history(seed, 80, &[(30, 1.1)]).iter().map(|it| it.value));
        let scaled = Vec::from_iter(values.iter().map(|value| value * unit));
        prop_assert_eq!(places(&values, TIMES), places(&scaled, TIMES));
    }
}
