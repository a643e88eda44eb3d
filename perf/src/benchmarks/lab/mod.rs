//! Whether the perf lab finds what is there, and nothing else, in real runs. `--rounds` is the number of trials.

mod histories;
mod workload;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use kaon_testbed::Process;
use serde_json::Value;

pub use self::histories::{analysis, history};
use self::workload::{SOURCE, Workload};
use super::SPINNER;
use crate::Settings;
use crate::report::{BenchmarkReport, Bound, Unit};

const COMMITS: usize = 64;

pub fn with_neighbours(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let program = std::env::current_exe()?;
    let spin = |_| Process::spawn(Command::new(&program).args([SPINNER, &u64::MAX.to_string()]));
    let _neighbours = Vec::from_iter((0..std::thread::available_parallelism()?.get()).map(spin));
    for metric in ["time", "cpu"] {
        bisect(settings, report, metric)?;
        history(settings, report, metric)?;
    }
    instructions(settings, report)
}

/// Each trial has a new repository, in which one commit makes a C program 2% slower and every commit changes its binary.
pub fn bisect(settings: &Settings, report: &mut BenchmarkReport, metric: &str) -> Result<()> {
    let (workload, mut random) = (Workload::calibrate(settings)?, fastrand::Rng::with_seed(1));
    let (mut named, mut wrong, mut sizes, mut rounds) = (0, 0, Vec::new(), 0);
    for trial in 0..settings.rounds {
        let (culprit, repository) = (random.usize(1..COMMITS), workload.path(&format!("repository-{trial}")));
        let mut stream = String::new();
        for commit in 0..COMMITS {
            let steps = workload.steps(if commit < culprit { 1.0 } else { 1.02 });
            let source = format!("#define STEPS {steps}\nconst int commit = {commit};\n{SOURCE}");
            stream += &format!("commit refs/heads/main\ncommitter a <a@a.invalid> {commit} +0000\ndata 0\n");
            stream += &format!("M 644 inline work.c\ndata {}\n{source}\n", source.len());
        }
        fs::create_dir(&repository)?;
        fs::write(workload.path("stream"), stream)?;
        let script = "git init -q && git fast-import --quiet <../stream && git rev-list --reverse main";
        let hashes = workload::output(Command::new("sh").args(["-c", script]).current_dir(&repository))?;
        let hashes = Vec::from_iter(hashes.lines());
        let mut bisect = workload.bench(&["bisect", hashes[0], "main", "--json", "--metric", metric]);
        let ran = bisect.args(["--build", workload::BUILD, "./work"]).current_dir(&repository).output()?;
        let found: Value = serde_json::from_slice(&ran.stdout)
            .with_context(|| String::from_utf8_lossy(&ran.stderr).into_owned())?;
        named += usize::from(found["commit"] == hashes[culprit]);
        wrong += usize::from(found["commit"].is_string() && found["commit"] != hashes[culprit]);
        sizes.extend(found["ratio"].as_f64());
        rounds += found["rounds"].as_u64().unwrap_or(0) as usize;
    }
    share(
        report,
        &format!("{metric}: bisections that name a 2% step"),
        named,
        settings.rounds,
        Bound::AtLeast(0.9e6),
    );
    report.notes.push(format!(
        "{metric}: {wrong} named a wrong commit; a bisection took {} rounds on average, and the step measured {:.4}",
        rounds / settings.rounds,
        kaon_stats::SeriesSummary::of(&sizes).median(),
    ));
    Ok(())
}

pub fn instructions(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let (workload, mut found, mut worst) = (Workload::calibrate(settings)?, 0, 0.0f64);
    // Start-up is a few thousand of its several million instructions.
    let [same, more] = [1_000_000, 1_005_000].map(|steps| format!("./work {steps}"));
    for _ in 0..settings.rounds {
        let results = workload.results(&["--metric", "instructions", &same, &same, &more])?;
        worst = worst.max((results[1]["ratio"]["value"].as_f64().context("there is no ratio")? - 1.0).abs());
        found += usize::from(results[2]["ratio"]["verdict"] == "slower");
    }
    report.target(
        "instructions against itself, the worst error",
        Unit::Millionths,
        worst * 1e6,
        Bound::AtMost(1000.0),
    );
    share(report, "0.5% more instructions, found", found, settings.rounds, Bound::AtLeast(1e6));
    Ok(())
}

fn share(report: &mut BenchmarkReport, what: &str, count: usize, trials: usize, bound: Bound) {
    let millionths = count as f64 / trials as f64 * 1e6;
    report.target(&format!("{what}, {count} of {trials}"), Unit::Millionths, millionths, bound);
}
