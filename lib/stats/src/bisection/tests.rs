use fastrand::Rng;

use super::*;

/// Bisects commits that cost this much, in a machine that wanders and interrupts one run in ten. Returns the outcome,
/// and how many commits were built.
fn bisect(seed: u64, costs: &[f64], broken: &[usize], noise: f64) -> (BisectionOutcome, usize) {
    let (mut random, mut built) = (Rng::with_seed(seed), BTreeSet::new());
    let mut bisection = Bisection::new(costs.len() - 1, 0.01, RoundLimits::default());
    while let wanted @ [_, ..] = &bisection.wanted()[..] {
        built.extend(wanted.iter().copied());
        if let Some(&commit) = wanted.iter().find(|commit| broken.contains(commit)) {
            assert!(bisection.skip(commit), "seed {seed}");
            continue;
        }
        let speed = 1.0 + random.f64() * noise * 5.0;
        let mut run = |commit: &usize| {
            let interruption = if random.u8(..10) == 0 { 20.0 } else { 1.0 };
            costs[*commit] * speed * (1.0 + random.f64() * noise * interruption)
        };
        let values = Vec::from_iter(wanted.iter().map(&mut run));
        bisection.on_round(&values, Duration::from_millis(50) * wanted.len() as u32);
    }
    (bisection.outcome().clone(), built.len())
}

fn with_steps(count: usize, steps: &[(usize, f64)]) -> Vec<f64> {
    let cost = |commit| steps.iter().filter(|step| step.0 <= commit).map(|step| step.1).product();
    (0..count).map(cost).collect()
}

fn places(outcome: &BisectionOutcome) -> Vec<(usize, usize)> {
    outcome.steps.iter().map(|step| (step.before, step.after)).collect()
}

#[test]
fn two_percent_among_64_commits_is_named_through_noise() {
    let is_named = |seed: &u64| {
        let at = Rng::with_seed(*seed).usize(1..64);
        places(&bisect(*seed, &with_steps(64, &[(at, 1.02)]), &[], 0.06).0) == [(at - 1, at)]
    };
    let named = (0..20).filter(is_named).count();
    assert!(named >= 19, "{named} of 20");
}

#[test]
fn noise_alone_names_no_commit() {
    for seed in 0..30 {
        assert_eq!(places(&bisect(seed, &[1.0; 64], &[], 0.06).0), [], "seed {seed}");
    }
}

#[test]
fn an_unclear_step_gets_more_rounds_and_a_clear_one_few_builds() {
    let [(clear, built), (unclear, _)] =
        [1.5, 1.02].map(|size| bisect(1, &with_steps(64, &[(41, size)]), &[], 0.06));
    assert!(
        unclear.rounds > 2 * clear.rounds && built <= 8,
        "{} and {}, {built}",
        unclear.rounds,
        clear.rounds
    );
}

#[test]
fn a_slope_is_slower_and_has_no_step() {
    let (outcome, _) = bisect(2, &Vec::from_iter((0..64).map(|commit| 1.001f64.powi(commit))), &[], 0.005);
    assert!(outcome.is_slower && outcome.steps.is_empty(), "{outcome:?}");
    assert!(!bisect(2, &with_steps(9, &[(4, 0.8)]), &[], 0.01).0.is_slower);
}

#[test]
fn the_first_of_two_steps_is_found_unless_it_is_a_trifle_beside_the_other() {
    for (first, second, expected) in [(1.1, 1.5, 10), (1.5, 1.1, 10), (1.2, 1.2, 10), (1.02, 2.0, 50)] {
        let (outcome, _) = bisect(3, &with_steps(64, &[(10, first), (50, second)]), &[], 0.02);
        assert_eq!(outcome.steps[0].after, expected, "{first} and {second}");
    }
}

#[test]
fn exact_values_find_any_step_between_the_commits_that_build() {
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(2..40);
        let (at, broken) =
            (random.usize(1..count), Vec::from_iter((1..count - 1).filter(|_| random.u8(..3) == 0)));
        let (outcome, built) = bisect(seed, &with_steps(count, &[(at, 1.02)]), &broken, 0.0);
        let builds = |commit: &usize| !broken.contains(commit);
        let expected = ((0..at).rfind(builds).unwrap(), (at..count).find(builds).unwrap());
        assert_eq!(places(&outcome), [expected], "seed {seed}");
        assert!(outcome.rounds <= AGREEING_ROUNDS * (built + 1), "seed {seed}");
    }
}

#[test]
fn the_ends_cant_be_skipped() {
    let mut bisection = Bisection::new(5, 0.01, RoundLimits::default());
    assert!(!bisection.skip(0) && !bisection.skip(5));
}

#[test]
fn a_large_step_is_found_after_a_slow_drift() {
    let cost = |commit| 1.001f64.powi(commit) * if commit < 50 { 1.0 } else { 1.2 };
    assert_eq!(places(&bisect(4, &Vec::from_iter((0..64).map(cost)), &[], 0.0).0), [(49, 50)]);
}

#[test]
fn a_commit_that_fails_after_it_was_measured_is_skipped() {
    let costs = with_steps(17, &[(11, 1.5)]);
    for (flaky, good_rounds) in (1..16).flat_map(|flaky| (1..15).map(move |rounds| (flaky, rounds))) {
        let (mut bisection, mut rounds) = (Bisection::new(16, 0.01, RoundLimits::default()), 0);
        while let wanted @ [_, ..] = &bisection.wanted()[..] {
            rounds += usize::from(wanted.contains(&flaky));
            if wanted.contains(&flaky) && rounds > good_rounds {
                assert!(bisection.skip(flaky), "{flaky} after {good_rounds}");
                continue;
            }
            bisection.on_round(&Vec::from_iter(wanted.iter().map(|&commit| costs[commit])), Duration::ZERO);
        }
        let found = places(bisection.outcome());
        let beside = (10 - usize::from(flaky == 10), 11 + usize::from(flaky == 11));
        assert!(found == [(10, 11)] || found == [beside], "{flaky} after {good_rounds}: {found:?}");
    }
}
