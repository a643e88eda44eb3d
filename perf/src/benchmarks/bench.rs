//! Whether `kaon bench` tells the truth, and how it reads beside hyperfine.

use std::hint::black_box;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kaon_stats::Samples;
use kaon_stats::SeriesSummary;
use kaon_testbed::{Cluster, Process, children_of, wait_until};
use serde_json::Value;

use crate::Settings;
use crate::measure::{Subject, interleave};
use crate::report::{BenchmarkReport, Bound, Unit};

/// The argument that makes this program the cpu-bound command. A number of steps follows it.
pub const SPINNER: &str = "spin";
const MOST_FLOODED_ROUNDS: usize = 6;

pub fn spin() -> Result<()> {
    let steps: u64 = std::env::args().nth(2).context("give a number of steps")?.parse()?;
    // Each step needs the last one's result, and touches no memory.
    black_box(
        (0..steps).fold(1u64, |hash, step| (hash ^ step).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(7)),
    );
    Ok(())
}

pub fn all(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    cluster.add_agent("a", &[]);
    let spinner = Spinner::calibrate(&cluster)?;
    verdicts(&cluster, &spinner, report)?;
    if crate::peers::find_program("hyperfine").is_none() {
        report.notes.push("hyperfine is left out, with two targets: it is not installed".into());
        return Ok(());
    }
    let subjects = vec![
        Subject::new("/bin/true, by kaon bench", || {
            times(&kaon(&cluster, "-w 20 -r 200", &["/bin/true"])?[0])
        }),
        Subject::new("/bin/true, by hyperfine -N", || hyperfine("-w 20 -r 200", "/bin/true")),
    ];
    let found = interleave(settings.rounds, subjects, report)?;
    report.ratio_target(
        "/bin/true, over hyperfine's reading",
        found[0].1.ratio_to(&found[1].1),
        Bound::AtMost(1.0),
    );
    flooded(&cluster, &spinner.taking(20.0), settings.rounds.min(MOST_FLOODED_ROUNDS), report)
}

fn verdicts(cluster: &Cluster, spinner: &Spinner, report: &mut BenchmarkReport) -> Result<()> {
    let count = |trials: usize, flags: &str, commands: [&str; 2], verdicts: &[&str]| -> Result<f64> {
        let mut count = 0;
        for _ in 0..trials {
            let results = kaon(cluster, flags, &commands)?;
            count += u32::from(verdicts.iter().any(|verdict| results[1]["ratio"]["verdict"] == *verdict));
        }
        Ok(count.into())
    };
    // A hundred of the default length would take minutes.
    let short = spinner.taking(5.0);
    let claims = count(100, "-r 30", [&short, &short], &["slower", "faster"])?;
    report.target(
        "differences in 100 × 30 runs of 5 ms against itself",
        Unit::Count,
        claims,
        Bound::AtMost(10.0),
    );
    let found = count(10, "", [&spinner.taking(20.0), &spinner.taking(20.6)], &["slower"])?;
    report.target(
        "3% more than 20 ms, found in 10 default comparisons",
        Unit::Count,
        found,
        Bound::AtLeast(9.0),
    );
    Ok(())
}

fn flooded(cluster: &Cluster, command: &str, rounds: usize, report: &mut BenchmarkReport) -> Result<()> {
    let mut flood = Process::spawn(&mut cluster.kaon(&[
        "run",
        "--count",
        "1000000000",
        "--cpus",
        "0.25",
        "--",
        "/bin/true",
    ]));
    let launchers = children_of(cluster.agents["a"].pid());
    let (mut all, mut spreads): ([Samples; 2], [Samples; 2]) = Default::default();
    for at in (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]) {
        wait_until("the flood", || launchers.iter().any(|&launcher| !children_of(launcher).is_empty()));
        let times = match at {
            0 => times(&kaon(cluster, "-w 3 -r 40", &[command])?[0])?,
            _ => hyperfine("-w 3 -r 40", command)?,
        };
        let summary = SeriesSummary::of(&times);
        let spread = (summary.percentile(75.0) - summary.percentile(25.0)) / summary.median();
        spreads[at].add_round(vec![(spread * 1e6).max(1.0) as u64]);
        all[at].add_round(times);
    }
    ensure!(flood.status().is_none(), "the flood ended: {}", flood.log());
    report.row("20 ms in a flood, by kaon bench", Unit::Nanoseconds, &all[0]);
    report.row("20 ms in a flood, by hyperfine -N", Unit::Nanoseconds, &all[1]);
    report.ratio_target(
        "spread in a flood, over hyperfine's",
        spreads[0].ratio_to(&spreads[1]),
        Bound::AtMost(0.5),
    );
    Ok(())
}

/// Makes commands of a given length, start-up included.
struct Spinner {
    program: String,
    start_ns: f64,
    step_ns: f64,
}

impl Spinner {
    fn calibrate(cluster: &Cluster) -> Result<Self> {
        const STEPS: f64 = 1e7;
        let path = std::env::current_exe()?.display().to_string();
        let program = format!("'{}' {SPINNER}", path.replace('\'', r"'\''"));
        let results = kaon(cluster, "-w 3 -r 30", &[&format!("{program} 0"), &format!("{program} {STEPS}")])?;
        let (start_ns, whole_ns) = (
            SeriesSummary::of(&times(&results[0])?).median(),
            SeriesSummary::of(&times(&results[1])?).median(),
        );
        Ok(Self { program, start_ns, step_ns: (whole_ns - start_ns) / STEPS })
    }

    fn taking(&self, ms: f64) -> String {
        format!("{} {}", self.program, ((ms * 1e6 - self.start_ns) / self.step_ns) as u64)
    }
}

/// The `results` of one comparison.
fn kaon(cluster: &Cluster, flags: &str, commands: &[&str]) -> Result<Value> {
    results(cluster.kaon(&["bench", "--json"]).args(flags.split_whitespace()).args(commands))
}

fn hyperfine(flags: &str, command: &str) -> Result<Vec<u64>> {
    let file = tempfile::NamedTempFile::new()?;
    let mut hyperfine = Command::new("hyperfine");
    output(
        hyperfine
            .args(["-N", "--style", "none", "--export-json"])
            .arg(file.path())
            .args(flags.split(' '))
            .arg(command),
    )?;
    times(&serde_json::from_slice::<Value>(&std::fs::read(file.path())?)?["results"][0])
}

fn results(command: &mut Command) -> Result<Value> {
    Ok(serde_json::from_slice::<Value>(&output(command)?)?["results"].take())
}

fn output(command: &mut Command) -> Result<Vec<u8>> {
    let ran = command.output()?;
    ensure!(ran.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&ran.stderr));
    Ok(ran.stdout)
}

fn times(result: &Value) -> Result<Vec<u64>> {
    let seconds: Vec<f64> = serde_json::from_value(result["times"].clone())?;
    Ok(seconds.into_iter().map(|seconds| (seconds * 1e9) as u64).collect())
}
