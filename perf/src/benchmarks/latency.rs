//! How long one task takes, and how soon the next starts.

use std::process::Command;

use anyhow::{Result, ensure};
use kaon_client::{Client, Job, Tasks};
use kaon_stats::Samples;
use kaon_testbed::Cluster;

use super::TRUE;
use crate::Settings;
use crate::floor::Floor;
use crate::measure::{Subject, fastest, interleave, run_job, time_command};
use crate::report::{BenchmarkReport, Bound, Unit};

pub(super) const REPEATS: usize = 200;

pub(super) fn bare_spawns(floor: &Floor) -> [Subject<'_>; 2] {
    [
        Subject::timed("floor, vfork", REPEATS, || floor.run_on_threads(1, 1).map(drop)),
        Subject::timed("floor, clone", REPEATS, || floor.run_on_one_thread(1, 1).map(drop)),
    ]
}

pub(super) fn one_task(client: &mut Client) -> Result<()> {
    ensure!(run_job(client, Job::new(TRUE), drop)? == 1, "the result is missing");
    Ok(())
}

pub fn single(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let [mut local, mut remote] = [(); 2].map(|()| Cluster::start(&settings.kaon, &[]));
    local.stay_local();
    local.add_agent("a", &[]);
    remote.add_agent("a", &[]);
    let (floor, peers) = (Floor::new(TRUE)?, super::peers(settings, report));
    let (mut local_client, mut remote_client) = (local.client(), remote.client());
    let mut subjects = vec![
        Subject::timed("kaon, on one host", REPEATS, || one_task(&mut local_client)),
        Subject::timed("kaon, over TLS", REPEATS, || one_task(&mut remote_client)),
    ];
    subjects.extend(bare_spawns(&floor));
    subjects
        .extend(peers.iter().map(|peer| Subject::new(peer.label, || peer.time([1, 2], 1, 30, TRUE)).slow()));
    let found = interleave(settings.rounds, subjects, report)?;
    let (kaon, floor) = (&found[0].1, fastest(&found[2..4]));
    report.ratio_target("on one host / the faster floor", kaon.ratio_to(floor), Bound::AtMost(1.25));
    let tail = kaon.percentile(99.0) as f64 / kaon.percentile(50.0) as f64;
    report.target("on one host, p99 / p50", Unit::Ratio, tail, Bound::AtMost(3.0));
    report.notes.push(format!("over TLS / the faster floor: {:.3}×", found[1].1.ratio_to(floor).value));
    Ok(())
}

/// The gap runs from the launcher's waking to a task's end. The cycle, from spawn to spawn, hides nothing.
pub fn refill(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    cluster.add_agent("a", &["--cpus", "1"]);
    let (floor, mut client, mut gaps) = (Floor::new(TRUE)?, cluster.client(), Samples::default());
    let cycles = || {
        let (mut job, mut spans) = (Job::new(TRUE), Vec::new());
        job.tasks = Tasks::count(REPEATS as u64);
        run_job(&mut client, job, |it| spans.push((it.report.spawned_ns, it.report.run_us * 1000)))?;
        spans.sort_unstable();
        gaps.add_round(
            spans.windows(2).map(|pair| pair[1].0.saturating_sub(pair[0].0 + pair[0].1)).collect(),
        );
        Ok(spans.windows(2).map(|pair| pair[1].0 - pair[0].0).collect())
    };
    let subjects = [Subject::new("kaon, spawn to spawn", cycles)].into_iter().chain(bare_spawns(&floor));
    let found = interleave(settings.rounds, subjects.collect(), report)?;
    report.row("kaon, end to spawn", Unit::Nanoseconds, &gaps);
    report.ratio_target(
        "end to spawn / the faster floor",
        gaps.ratio_to(fastest(&found[1..])),
        Bound::AtMost(0.1),
    );
    Ok(())
}

pub fn cold(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let repeat = |mut command: Command| {
        move || {
            (0..10)
                .map(|_| time_command(&mut command, 0, 0))
                .collect::<Result<Vec<_>>>()
                .map(|times| times.concat())
        }
    };
    let mut kaon = Command::new(&settings.kaon);
    kaon.args(["run", "--local", "--", "true"]);
    let subjects = vec![
        Subject::new("kaon run -- true", repeat(kaon)),
        Subject::new("true", repeat(Command::new("true"))),
    ];
    let found = interleave(settings.rounds, subjects, report)?;
    report.estimate_target("p50", Unit::Nanoseconds, found[0].1.median(), Bound::AtMost(8e6));
    Ok(())
}
