//! Ways to take a measurement.

use std::io::{Seek, Write};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use kaon_client::{Client, Event, Job, TaskResult};
use kaon_stats::Samples;

use crate::report::{BenchmarkReport, Unit};

/// One contender: its label, and what gives one round's nanoseconds.
pub struct Subject<'a> {
    label: &'static str,
    most_rounds: usize,
    round: Box<dyn FnMut() -> Result<Vec<u64>> + 'a>,
}

impl<'a> Subject<'a> {
    pub fn new(label: &'static str, round: impl FnMut() -> Result<Vec<u64>> + 'a) -> Self {
        Self { label, most_rounds: usize::MAX, round: Box::new(round) }
    }

    /// One that is timed whole, `repeats` times a round.
    pub fn timed(label: &'static str, repeats: usize, mut work: impl FnMut() -> Result<()> + 'a) -> Self {
        Self::new(label, move || (0..repeats).map(|_| time(&mut work)).collect())
    }

    /// It takes part in the first three rounds only.
    pub fn slow(self) -> Self {
        Self { most_rounds: 3, ..self }
    }
}

/// Runs the subjects by turns, starting each round with another, and reports a row for each.
pub fn interleave(
    rounds: usize,
    mut subjects: Vec<Subject<'_>>,
    report: &mut BenchmarkReport,
) -> Result<Vec<(&'static str, Samples)>> {
    let mut found: Vec<_> = subjects.iter().map(|subject| (subject.label, Samples::default())).collect();
    for round in 0..rounds {
        for at in (0..found.len()).map(|at| (at + round) % found.len()).collect::<Vec<_>>() {
            if round < subjects[at].most_rounds {
                found[at].1.add_round((subjects[at].round)()?);
            }
        }
    }
    found.iter().for_each(|(label, samples)| report.row(label, Unit::Nanoseconds, samples));
    Ok(found)
}

/// Of these, the one with the lowest median.
pub fn fastest<'a>(found: &'a [(&str, Samples)]) -> &'a Samples {
    found
        .iter()
        .map(|(_, samples)| samples)
        .min_by_key(|samples| samples.percentile(50.0))
        .expect("there is one")
}

pub fn time(work: impl FnOnce() -> Result<()>) -> Result<u64> {
    let started = Instant::now();
    work()?;
    Ok(started.elapsed().as_nanos() as u64)
}

/// Times a command that reads `lines` numbers, and must succeed and print `output_bytes`.
pub fn time_command(command: &mut Command, lines: u64, output_bytes: u64) -> Result<Vec<u64>> {
    let mut stdin = tempfile::tempfile()?;
    stdin.write_all((0..lines).map(|line| format!("{line}\n")).collect::<String>().as_bytes())?;
    stdin.rewind()?;
    let took = time(|| {
        let ran = command.stdin(stdin).output()?;
        ensure!(ran.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&ran.stderr));
        ensure!(ran.stdout.len() as u64 == output_bytes, "{command:?} printed {} bytes", ran.stdout.len());
        Ok(())
    })?;
    Ok(vec![took])
}

/// Runs a job to its end. Every task must succeed, and `each` sees it. Returns how many there were.
pub fn run_job(client: &mut Client, job: Job, mut each: impl FnMut(TaskResult)) -> Result<u64> {
    let (mut run, mut count) = (client.run(job)?, 0);
    while let Some(event) = run.next_event()? {
        if let Event::Finished(result) = event {
            ensure!(result.report.succeeded(), "a task failed: {result:?}");
            each(result);
            count += 1;
        }
    }
    Ok(count)
}

/// The cpu time that a process's living threads have had.
pub fn cpu_ns(pid: u32) -> Result<u64> {
    let mut sum = 0;
    for thread in std::fs::read_dir(format!("/proc/{pid}/task"))? {
        let stat = std::fs::read_to_string(thread?.path().join("schedstat"))?;
        sum += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(sum)
}
