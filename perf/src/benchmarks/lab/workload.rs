//! A C program that runs for under a millisecond, and can be made slower by a chosen part of that.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kaon_testbed::Cluster;
use serde_json::Value;
use tempfile::TempDir;

use crate::Settings;

/// It takes its number of steps from its argument, or else from `STEPS`.
pub const SOURCE: &str = "#include <stdlib.h>
int main(int count, char **words) {
    unsigned long hash = 1;
    for (long step = count > 1 ? atol(words[1]) : STEPS; step--;) hash = (hash ^ step) * 0x9e3779b97f4a7c15;
    return hash == 2;
}
";
pub const BUILD: &str = "cc -O1 -static -o work work.c";
const STEPS: f64 = 400_000.0;

pub struct Workload {
    cluster: Cluster,
    folder: TempDir,
    /// What its start-up costs, in steps.
    start: f64,
}

impl Workload {
    /// Builds it as `./work`.
    pub fn calibrate(settings: &Settings) -> Result<Self> {
        let mut cluster = Cluster::start(&settings.kaon, &[]);
        cluster.add_agent("a", &[]);
        let mut workload = Self { cluster, folder: TempDir::new()?, start: 0.0 };
        std::fs::write(workload.path("work.c"), format!("#define STEPS 0\n{SOURCE}"))?;
        output(Command::new("sh").args(["-c", BUILD]).current_dir(workload.path("")))?;
        let commands = [STEPS, 2.0 * STEPS].map(|steps| format!("./work {steps}"));
        let results = workload.results(&["--metric", "cpu", "-r", "300", &commands[0], &commands[1]])?;
        let ratio = results[1]["ratio"]["value"].as_f64().context("there is no ratio")?;
        workload.start = STEPS / (ratio - 1.0) - STEPS;
        Ok(workload)
    }

    /// The steps with which the whole program takes this many times its usual time.
    pub fn steps(&self, factor: f64) -> u64 {
        ((STEPS + self.start) * factor - self.start).round() as u64
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn bench(&self, words: &[&str]) -> Command {
        let mut bench = self.cluster.kaon(&["bench"]);
        bench.args(words).current_dir(self.path(""));
        bench
    }

    pub fn results(&self, words: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str::<Value>(&output(self.bench(words).arg("--json"))?)?["results"].take())
    }
}

pub fn output(command: &mut Command) -> Result<String> {
    let ran = command.output()?;
    ensure!(ran.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&ran.stderr));
    Ok(String::from_utf8(ran.stdout)?)
}
