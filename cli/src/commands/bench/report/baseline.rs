//! `--baseline`: the JSON of an earlier run, or of hyperfine, to compare with.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use kaon_stats::{MIN_RUNS, SeriesSummary, unpaired_ratio};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::format::place;
use super::warnings::Warning;
use super::{CommandResult, JSON_VERSION, Ratio};
use crate::commands::bench::metric::Metric;
use crate::commands::bench::plans::Comparison;
use crate::commands::bench::template::Parameters;
use crate::failure::Failure;
use crate::output::sink::escape_control;

#[derive(Deserialize)]
pub struct Baseline {
    version: Option<u32>,
    results: Vec<BaselineResult>,
    #[serde(skip)]
    file: String,
}

/// hyperfine's results have only `command`, `parameters`, `times`, `exit_codes` and `memory_usage_byte`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct BaselineResult {
    command: String,
    suite: Option<String>,
    parameters: Parameters,
    agent: Option<String>,
    environment: Option<BaselineHost>,
    metric: Metric,
    unit: Option<String>,
    samples: Vec<f64>,
    times: Vec<f64>,
    user_times: Vec<f64>,
    system_times: Vec<f64>,
    memory_usage_byte: Vec<f64>,
    /// One for each run.
    exit_codes: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
struct BaselineHost {
    cpu_model: String,
    instruction_source: Option<String>,
}

impl BaselineResult {
    fn values(&self, metric: Metric) -> Vec<f64> {
        match metric {
            _ if self.suite.is_some() && metric != self.metric => Vec::new(),
            Metric::Time => self.times.clone(),
            _ if metric == self.metric => self.samples.clone(),
            Metric::Cpu => {
                self.user_times.iter().zip(&self.system_times).map(|(user, system)| user + system).collect()
            }
            // hyperfine's figure is the peak of all the commands that it has run so far.
            Metric::Memory if self.environment.is_some() => self.memory_usage_byte.clone(),
            Metric::Memory | Metric::Instructions => Vec::new(),
        }
    }

    /// A suite's samples from one process share its luck, so each run's share of them counts once.
    fn per_run(&self, values: Vec<f64>) -> Vec<f64> {
        let (count, runs) = (values.len(), self.exit_codes.len());
        if self.suite.is_none() || !(1..count).contains(&runs) {
            return values;
        }
        (0..runs)
            .map(|at| SeriesSummary::of(&values[at * count / runs..(at + 1) * count / runs]).median())
            .collect()
    }
}

impl Baseline {
    /// Fails if the file lacks any command of these comparisons, so that no time is spent measuring them. A suite's
    /// benchmarks are known only once it has run.
    pub fn load(path: &Path, comparisons: &[Comparison]) -> Result<Self, Failure> {
        let file = escape_control(&path.display().to_string());
        let text = File::open(path)
            .and_then(kaon_runtime::text::decoded)
            .map_err(|error| unusable(&file, &error))?;
        let read: Self =
            serde_json::from_reader(BufReader::new(text)).map_err(|error| unusable(&file, &error))?;
        if read.version.is_some_and(|version| version > JSON_VERSION) {
            return Err(unusable(&file, &"a newer kaon wrote it"));
        }
        let baseline = Self { file, ..read };
        for Comparison { labels, plan, .. } in comparisons.iter().filter(|it| it.plan.harness.is_none()) {
            for (name, parameters) in
                plan.contenders.iter().zip(labels).map(|it| (&it.0.name, &it.1.parameters))
            {
                let mut matches = baseline.matches(name, parameters).peekable();
                if matches.peek().is_none() {
                    return Err(baseline.lacks(name, parameters));
                }
                matches.try_for_each(|earlier| baseline.usable_values(earlier, plan.metric).map(drop))?;
            }
        }
        Ok(baseline)
    }

    /// Gives each result of a comparison its ratio to the baseline. A suite may have new benchmarks, but not only such.
    pub fn compare(&self, entries: &mut [CommandResult], fail_above: Option<f64>) -> Result<(), Failure> {
        let mut matched = 0;
        for entry in &mut *entries {
            let Some(earlier) = self.closest(entry)? else {
                entry
                    .warnings
                    .push(Warning::about_command("new", "the baseline has no result for it".into()));
                continue;
            };
            let estimate =
                unpaired_ratio(&entry.rounds, &earlier.per_run(self.usable_values(earlier, entry.metric)?));
            if fail_above.is_some() && estimate.interval.is_none() {
                let cause =
                    format!("`{}` has too few runs for the interval that --fail-above needs", entry.command);
                return Err(unusable(&self.file, &format!("{cause}; give it {MIN_RUNS}")));
            }
            entry.ratio = Some(Ratio::new(None, estimate, entry.metric, fail_above));
            matched += 1;
        }
        match entries.first() {
            Some(first) if matched == 0 => Err(self.lacks(&first.command, &first.parameters)),
            _ => Ok(()),
        }
    }

    /// A result from the same cpu model, and if possible from the same suite and agent.
    fn closest(&self, entry: &CommandResult) -> Result<Option<&BaselineResult>, Failure> {
        let (ours, agent) = (&entry.environment, &entry.agent);
        let mut matches = Vec::from_iter(self.matches(&entry.command, &entry.parameters));
        matches.retain(|it| entry.suite.is_none() || it.unit.as_ref().is_none_or(|unit| *unit == entry.unit));
        let differs = |it: &BaselineResult| match &it.environment {
            Some(theirs) if theirs.cpu_model != ours.cpu_model => Some(format!(
                "is from another cpu model: it has {:?}, and {agent} has {:?}",
                theirs.cpu_model, ours.cpu_model
            )),
            Some(BaselineHost { instruction_source: Some(theirs), .. }) => {
                let ours = ours.instruction_source.as_ref().filter(|ours| *ours != theirs)?;
                Some(format!("has instructions from {theirs}, and {agent} has them from {ours}"))
            }
            _ => None,
        };
        let closest = matches.into_iter().min_by_key(|it| {
            (differs(it).is_some(), it.suite != entry.suite, it.agent.as_ref() != Some(agent))
        });
        match closest.and_then(differs) {
            Some(difference) => {
                Err(Failure::usage(escape_control(&format!("the baseline {} {difference}", self.file)))
                    .hint("choose an agent of that kind with --on, or make a new baseline"))
            }
            None => Ok(closest),
        }
    }

    fn usable_values(&self, earlier: &BaselineResult, metric: Metric) -> Result<Vec<f64>, Failure> {
        let (values, name) = (earlier.values(metric), &earlier.command);
        // hyperfine subtracts a shell's start-up, which may leave 0. A suite's count may really be 0.
        let is_sound = |&value: &f64| value > 0.0 || (value == 0.0 && earlier.suite.is_some());
        if values.len() >= MIN_RUNS && values.iter().all(is_sound) {
            return Ok(values);
        }
        Err(unusable(
            &self.file,
            &format!("`{name}` needs at least {MIN_RUNS} samples of its {}, all above 0", metric.noun()),
        ))
    }

    fn lacks(&self, name: &str, parameters: &Parameters) -> Failure {
        let wanted = escape_control(&format!("`{name}`{}", place(None, parameters)));
        Failure::usage(format!("the baseline {} has no result for {wanted}", self.file))
            .hint("give both runs the same --command-name and parameters")
    }

    fn matches<'a>(
        &'a self,
        name: &str,
        parameters: &Parameters,
    ) -> impl Iterator<Item = &'a BaselineResult> {
        self.results.iter().filter(move |it| it.command == name && it.parameters == *parameters)
    }
}

fn unusable(file: &str, cause: &dyn std::fmt::Display) -> Failure {
    Failure::usage(format!("can't use {file} as a baseline: {}", escape_control(&cause.to_string())))
        .hint("make one with `kaon bench --export-json FILE` and the same --metric, or with `hyperfine -N --export-json FILE`")
}
