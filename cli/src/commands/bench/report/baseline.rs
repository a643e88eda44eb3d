//! `--baseline`: the JSON of an earlier run, to compare with.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use kaon_stats::MIN_RUNS;
use serde::Deserialize;

use super::format::place;
use crate::commands::bench::plans::Comparison;
use crate::commands::bench::template::Parameters;
use crate::failure::Failure;
use crate::output::sink::escape_control;

const HINT: &str = "make one with `kaon bench --export-json FILE`";

#[derive(Deserialize)]
pub struct Baseline {
    results: Vec<BaselineResult>,
    #[serde(skip)]
    file: String,
}

#[derive(Deserialize)]
struct BaselineResult {
    command: String,
    #[serde(default)]
    parameters: Parameters,
    times: Vec<f64>,
    agent: String,
    environment: BaselineHost,
}

#[derive(Deserialize)]
struct BaselineHost {
    cpu_model: String,
}

impl Baseline {
    /// Fails if the file lacks any command of these comparisons, so that no time is spent measuring them.
    pub fn load(path: &Path, comparisons: &[Comparison]) -> Result<Self, Failure> {
        let file = escape_control(&path.display().to_string());
        let refuse = |cause: &dyn std::fmt::Display| {
            Failure::usage(format!("can't use {file} as a baseline: {}", escape_control(&cause.to_string())))
                .hint(HINT)
        };
        let text = File::open(path).and_then(kaon_runtime::text::decoded).map_err(|error| refuse(&error))?;
        let Self { results, .. } =
            serde_json::from_reader(BufReader::new(text)).map_err(|error| refuse(&error))?;
        let baseline = Self { results, file: file.clone() };
        for Comparison { parameters, plan, .. } in comparisons {
            for name in plan.contenders.iter().map(|contender| &contender.name) {
                let mut matches = baseline.matches(name, parameters).peekable();
                if matches.peek().is_none() {
                    let wanted = escape_control(&format!("`{name}`{}", place(None, parameters)));
                    return Err(Failure::usage(format!("the baseline {file} has no result for {wanted}"))
                        .hint("give both runs the same --command-name and --param"));
                }
                let is_usable = |it: &BaselineResult| {
                    it.times.len() >= MIN_RUNS && it.times.iter().all(|&time| time > 0.0)
                };
                if !matches.all(is_usable) {
                    return Err(refuse(&format!("`{name}` needs at least {MIN_RUNS} times, all above 0")));
                }
            }
        }
        Ok(baseline)
    }

    /// The times in nanoseconds of a result from the same cpu model, and if possible from the same agent.
    pub fn times(
        &self,
        name: &str,
        parameters: &Parameters,
        agent: &str,
        model: &str,
    ) -> Result<Vec<u64>, Failure> {
        let alike = self.matches(name, parameters).filter(|it| it.environment.cpu_model == model);
        let earlier = alike.min_by_key(|it| it.agent != agent).ok_or_else(|| {
            let theirs = self.matches(name, parameters).next().map_or("", |it| &it.environment.cpu_model);
            let cause = format!(
                "the baseline {} is from another cpu model: it has {theirs:?}, and {agent} has {model:?}",
                self.file
            );
            Failure::usage(escape_control(&cause))
                .hint("choose an agent of that model with --on, or make a new baseline")
        })?;
        Ok(earlier.times.iter().map(|seconds| (seconds * 1e9).round() as u64).collect())
    }

    fn matches(&self, name: &str, parameters: &Parameters) -> impl Iterator<Item = &BaselineResult> {
        self.results.iter().filter(move |it| it.command == name && it.parameters == *parameters)
    }
}
