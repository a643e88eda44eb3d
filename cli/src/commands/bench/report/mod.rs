//! The statistics of the measurements. These types are the JSON of `--json`.

pub mod baseline;
pub mod export;
pub mod format;
mod ratio;
mod result;
mod table;
pub mod terminal;
mod warnings;

use kaon_stats::{Estimate, paired_ratio, unpaired_ratio};
use serde::Serialize;

use self::baseline::Baseline;
use self::format::Presentation;
pub use self::ratio::{Ratio, RatioVerdict};
pub use self::result::CommandResult;
use super::git::Commit;
use super::plans::Comparison;
use super::runner::BenchRecord;
use super::template::Parameters;
use crate::failure::Failure;

/// Keys may be added without a new version.
const JSON_VERSION: u32 = 1;

/// How one comparison went on one agent.
pub struct ComparisonOutcome {
    pub comparison: usize,
    pub agent: Option<String>,
    /// It has a series for each command, or for each of `commits`.
    pub record: Result<BenchRecord, String>,
    pub commits: Vec<Commit>,
    /// The commits that were left out, each with the reason.
    pub skipped: Vec<(String, String)>,
}

#[derive(Serialize)]
pub struct BenchReport {
    version: u32,
    pub results: Vec<CommandResult>,
    pub failures: Vec<FailedComparison>,
    /// Why some result could not be compared with the baseline, or gated.
    #[serde(skip)]
    pub refusal: Option<Failure>,
    #[serde(skip)]
    pub presentation: Presentation,
}

/// A comparison that failed, or one revision of it, and so has no results.
#[derive(Serialize)]
pub struct FailedComparison {
    pub parameters: Parameters,
    pub agent: Option<String>,
    pub commit: Option<String>,
    pub message: String,
}

impl BenchReport {
    pub fn new(
        comparisons: &[Comparison],
        outcomes: Vec<ComparisonOutcome>,
        baseline: Option<&Baseline>,
        presentation: Presentation,
    ) -> Self {
        let mut report = Self {
            version: JSON_VERSION,
            results: Vec::new(),
            failures: Vec::new(),
            refusal: None,
            presentation,
        };
        for (number, outcome) in outcomes.into_iter().enumerate() {
            let comparison = &comparisons[outcome.comparison];
            let mut fail = |commit, message: &String| {
                let (parameters, agent) = (comparison.parameters.clone(), outcome.agent.clone());
                report.failures.push(FailedComparison {
                    parameters,
                    agent,
                    commit,
                    message: message.clone(),
                });
            };
            for (commit, message) in &outcome.skipped {
                fail(Some(commit.clone()), message);
            }
            let record = match &outcome.record {
                Ok(record) => record,
                Err(message) => {
                    fail(None, message);
                    continue;
                }
            };
            let mut groups = result::groups(comparison, number, &outcome, record);
            // `--fail-above` is meant for the baseline, if there is one.
            let fail_above = comparison.fail_above.filter(|_| baseline.is_none());
            groups.iter_mut().for_each(|group| compare_within(group, comparison, fail_above));
            let mut entries = groups.concat();
            // A revision that was left out is a failure already.
            if fail_above.is_some()
                && outcome.skipped.is_empty()
                && entries.iter().all(|it| it.ratio.is_none())
            {
                report.refusal.get_or_insert(
                    Failure::usage("--fail-above has nothing to compare: the suites share no benchmark")
                        .hint("give their benchmarks the same names and units"),
                );
            }
            if let Some(Err(refusal)) = baseline.map(|it| it.compare(&mut entries, comparison.fail_above)) {
                report.refusal.get_or_insert(refusal);
            }
            report.results.extend(entries);
        }
        report
    }

    /// The results of each comparison. None is empty.
    pub fn comparisons(&self) -> impl Iterator<Item = &[CommandResult]> {
        self.results.chunk_by(|one, next| one.comparison == next.comparison)
    }

    /// The results that are compared with each other: those of a comparison, or of one benchmark in its suites.
    pub fn groups(&self) -> impl Iterator<Item = &[CommandResult]> {
        self.comparisons().flat_map(|entries| {
            entries.chunk_by(|one, next| {
                one.suite.is_none() || (one.command == next.command && one.unit == next.unit)
            })
        })
    }
}

/// Compares each result with that of the first command, and each revision with the one before it.
fn compare_within(group: &mut [CommandResult], comparison: &Comparison, fail_above: Option<f64>) {
    let estimate = |ours: &CommandResult, theirs: &CommandResult| -> Estimate {
        let ratio = if comparison.plan.is_sequential { unpaired_ratio::<f64> } else { paired_ratio::<f64> };
        ratio(&ours.rounds, &theirs.rounds)
    };
    for at in 1..group.len() {
        let ratio = |theirs: &CommandResult, fail_above| {
            Ratio::new(Some(theirs.title.clone()), estimate(&group[at], theirs), theirs.metric, fail_above)
        };
        let (to_first, step) =
            (ratio(&group[0], fail_above), group[at].commit.is_some().then(|| ratio(&group[at - 1], None)));
        (group[at].to_first, group[at].ratio, group[at].step) =
            (Some(to_first.clone()), Some(to_first), step);
    }
}
