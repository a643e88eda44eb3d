//! The statistics of the measurements. These types are the JSON of `--json`, in which times are in seconds.

pub mod baseline;
pub mod export;
pub mod format;
pub mod terminal;
mod warnings;

use std::collections::BTreeMap;

use crate::commands::bench::runner::{BenchEnvironment, Series};
use kaon_stats::Estimate;
use kaon_stats::{MIN_RUNS, SeriesSummary, paired_ratio, unpaired_ratio};
use serde::Serialize;

use self::baseline::Baseline;
use self::format::place;
use self::warnings::Warning;
use super::collect::ComparisonOutcome;
use super::plans::Comparison;
use super::template::Parameters;
use crate::failure::Failure;

const JSON_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct BenchReport {
    version: u32,
    pub results: Vec<CommandResult>,
    pub failures: Vec<FailedComparison>,
    /// Why some result could not be compared with the baseline.
    #[serde(skip)]
    pub refusal: Option<Failure>,
}

/// One command of one comparison.
#[derive(Serialize)]
pub struct CommandResult {
    /// The command's name if it was given one, and otherwise the command.
    pub command: String,
    command_line: String,
    pub parameters: Parameters,
    pub agent: String,
    /// The same number for all commands of one comparison.
    comparison: usize,
    pub mean: f64,
    pub stddev: Option<f64>,
    pub median: f64,
    pub user: f64,
    pub system: f64,
    pub min: f64,
    pub max: f64,
    pub percentiles: BTreeMap<String, f64>,
    pub max_rss_bytes: u64,
    pub counters: BTreeMap<String, u64>,
    pub ratio: Option<Ratio>,
    pub warnings: Vec<Warning>,
    pub environment: BenchEnvironment,
    pub times: Vec<f64>,
    user_times: Vec<f64>,
    system_times: Vec<f64>,
    memory_usage_byte: Vec<u64>,
    exit_codes: Vec<u8>,
    #[serde(skip)]
    pub series: Series,
}

/// A command's time divided by another's.
#[derive(Serialize)]
pub struct Ratio {
    /// The other command, or `None` for the baseline.
    against: Option<String>,
    pub value: f64,
    pub interval: Option<(f64, f64)>,
    pub verdict: RatioVerdict,
    pub regression: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "&'static str")]
pub enum RatioVerdict {
    /// There were too few runs for an interval.
    Unknown,
    Slower,
    Faster,
    NoDifference,
}

impl From<RatioVerdict> for &'static str {
    fn from(verdict: RatioVerdict) -> Self {
        match verdict {
            RatioVerdict::Unknown => "unknown",
            RatioVerdict::Slower => "slower",
            RatioVerdict::Faster => "faster",
            RatioVerdict::NoDifference => "no_difference",
        }
    }
}

/// A comparison that failed, and so has no results.
#[derive(Serialize)]
pub struct FailedComparison {
    pub parameters: Parameters,
    pub agent: Option<String>,
    pub message: String,
}

impl BenchReport {
    pub fn new(
        comparisons: &[Comparison],
        outcomes: Vec<ComparisonOutcome>,
        baseline: Option<&Baseline>,
        fail_above: Option<f64>,
    ) -> Self {
        let (mut results, mut failures) = (Vec::<CommandResult>::new(), Vec::new());
        let mut refusal = None;
        for (number, ComparisonOutcome { comparison, agent, record }) in outcomes.into_iter().enumerate() {
            let (comparison, first) = (&comparisons[comparison], results.len());
            let record = match record {
                Ok(record) => record,
                Err(message) => {
                    failures.push(FailedComparison {
                        parameters: comparison.parameters.clone(),
                        agent,
                        message,
                    });
                    continue;
                }
            };
            let (agent, model) = (agent.unwrap_or_default(), &record.environment.cpu_model);
            for (at, series) in record.series.into_iter().enumerate() {
                let mut entry =
                    CommandResult::new(comparison, at, number, &agent, series, &record.environment);
                let ours = &entry.series.wall_ns;
                let to_first = |fail_above| {
                    let first = results.get(first)?;
                    let estimate = paired_ratio(ours, &first.series.wall_ns);
                    Some(Ratio::new(Some(first.command.clone()), estimate, fail_above))
                };
                entry.ratio =
                    match baseline.map(|it| it.times(&entry.command, &entry.parameters, &agent, model)) {
                        Some(Ok(theirs)) => Some(Ratio::new(None, unpaired_ratio(ours, &theirs), fail_above)),
                        Some(Err(failure)) => {
                            refusal.get_or_insert(failure);
                            // `--fail-above` was meant for the baseline, so it doesn't apply here.
                            to_first(None)
                        }
                        None => to_first(fail_above),
                    };
                results.push(entry);
            }
        }
        Self { version: JSON_VERSION, results, failures, refusal }
    }

    /// The results of each comparison. None is empty.
    pub fn comparisons(&self) -> impl Iterator<Item = &[CommandResult]> {
        self.results.chunk_by(|one, next| one.comparison == next.comparison)
    }
}

impl CommandResult {
    fn new(
        of: &Comparison,
        at: usize,
        number: usize,
        agent: &str,
        series: Series,
        host: &BenchEnvironment,
    ) -> Self {
        let wall = SeriesSummary::of(&series.wall_ns);
        let seconds = |times: &[u64]| times.iter().map(|&ns| ns as f64 / 1e9).collect();
        let percentile = |percent: u8| (format!("p{percent}"), wall.percentile(percent.into()) / 1e9);
        Self {
            command: of.plan.contenders[at].name.clone(),
            command_line: of.command_lines[at].clone(),
            parameters: of.parameters.clone(),
            agent: agent.into(),
            comparison: number,
            mean: wall.mean() / 1e9,
            stddev: wall.deviation().map(|ns| ns / 1e9),
            median: wall.median() / 1e9,
            user: SeriesSummary::of(&series.user_ns).mean() / 1e9,
            system: SeriesSummary::of(&series.system_ns).mean() / 1e9,
            min: wall.percentile(0.0) / 1e9,
            max: wall.percentile(100.0) / 1e9,
            percentiles: [25, 50, 75, 90, 99].map(percentile).into(),
            max_rss_bytes: series.max_rss_bytes.iter().copied().max().unwrap_or(0),
            counters: series.counters.clone(),
            ratio: None,
            warnings: warnings::of(&series, host),
            environment: host.clone(),
            times: seconds(&series.wall_ns),
            user_times: seconds(&series.user_ns),
            system_times: seconds(&series.system_ns),
            memory_usage_byte: series.max_rss_bytes.clone(),
            exit_codes: vec![0; series.wall_ns.len()],
            series,
        }
    }

    /// The command with its parameters and agent, which tell it from the entries of other comparisons.
    pub fn label(&self) -> String {
        format!("{}{}", self.command, place(Some(&self.agent), &self.parameters))
    }
}

impl Ratio {
    fn new(against: Option<String>, estimate: Estimate, fail_above: Option<f64>) -> Self {
        let verdict = match estimate.interval {
            None => RatioVerdict::Unknown,
            Some(_) if estimate.is_above(1.0) => RatioVerdict::Slower,
            Some(_) if estimate.is_below(1.0) => RatioVerdict::Faster,
            Some(_) => RatioVerdict::NoDifference,
        };
        let regression = fail_above.is_some_and(|margin| estimate.is_above(1.0 + margin));
        Self { against, value: estimate.value, interval: estimate.interval, verdict, regression }
    }

    /// The verdict in words, to follow the command's name.
    pub fn sentence(&self) -> String {
        let other = self.against.as_ref().map_or("the baseline".into(), |name| format!("`{name}`"));
        let value = self.value;
        let Some((low, high)) = self.interval else {
            return format!("took {value:.3}× the time of {other}; a verdict takes {MIN_RUNS} runs");
        };
        let finding = match self.verdict {
            RatioVerdict::Slower => "is slower than",
            RatioVerdict::Faster => "is faster than",
            RatioVerdict::NoDifference | RatioVerdict::Unknown => "shows no difference from",
        };
        let is_vague = self.verdict == RatioVerdict::NoDifference && high / low > 1.2;
        let doubt = if is_vague { "; that is too wide to rule one out, so give more --runs" } else { "" };
        format!("{finding} {other}: {value:.3}× its time (95% interval {low:.3} to {high:.3}){doubt}")
    }
}
