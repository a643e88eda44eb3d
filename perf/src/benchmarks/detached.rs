//! What durability costs, and how fast a master accounts for very many tasks.

use std::io::Write;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kaon_client::detached::Jobs;
use kaon_client::{AgentState, Job, JobId, JobState, MilliCpus, TaskState, Tasks};
use kaon_stats::Samples;
use kaon_testbed::{Cluster, status_bytes, wait_until};

use super::TRUE;
use crate::Settings;
use crate::measure::{Subject, interleave, time, time_command};
use crate::report::{BenchmarkReport, Bound, Unit};

const MILLION: u64 = 1_000_000;
/// The light ones whose tasks are reconciled.
pub(super) const AGENTS: usize = 100;

pub(super) fn counted(command: &[&str], count: u64) -> Job {
    let mut job = Job::new(command);
    job.tasks = Tasks::count(count);
    job
}

pub(super) fn run_to_end(jobs: &mut Jobs, count: u64) -> Result<JobId> {
    let job = jobs.submit(counted(TRUE, count), None)?;
    ensure!(jobs.wait(job, None)?.state == JobState::Succeeded, "the job failed");
    Ok(job)
}

/// Does `work` while one more agent times a heartbeat each millisecond.
pub(super) fn with_heartbeats<T>(cluster: &Cluster, work: impl FnOnce() -> T) -> (T, Samples) {
    let (is_over, mut samples) = (AtomicBool::new(false), Samples::default());
    std::thread::scope(|scope| {
        let beats = scope.spawn(|| cluster.time_heartbeats(Duration::from_millis(1), &is_over));
        let done = std::panic::catch_unwind(AssertUnwindSafe(work));
        is_over.store(true, Ordering::Relaxed);
        samples.add_round(beats.join().expect("it doesn't panic"));
        (done.unwrap_or_else(|panic| std::panic::resume_unwind(panic)), samples)
    })
}

pub(super) fn judge_heartbeats(
    cluster: &Cluster,
    beats: &Samples,
    report: &mut BenchmarkReport,
) -> Result<()> {
    report.row("a heartbeat meanwhile", Unit::Nanoseconds, beats);
    report.target(
        "the latest heartbeat",
        Unit::Nanoseconds,
        beats.percentile(100.0) as f64,
        Bound::AtMost(10e6),
    );
    let agents = cluster.client().agents()?;
    let up = agents.iter().filter(|it| it.state == AgentState::Up && it.name.starts_with("light")).count();
    report.target("agents lost", Unit::Count, (AGENTS - up) as f64, Bound::AtMost(0.0));
    Ok(())
}

pub fn reconcile(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut medians = Vec::new();
    for (count, labels) in [
        (100_000, ["explicit, 100,000", "implicit, 100,000"]),
        (MILLION, ["explicit, 1,000,000", "implicit, 1,000,000"]),
    ] {
        let cluster = Cluster::start(&settings.kaon, &["--shards", "1"]);
        cluster.add_light_agents(AGENTS, (count / AGENTS as u64) as u32);
        let (mut explicit, mut implicit) = (cluster.client().jobs()?, cluster.client().jobs()?);
        let job = explicit.submit(counted(&["sleep"], count), None)?;
        wait_until("all to run", || {
            explicit.status(job).is_ok_and(|info| info.count(TaskState::Running) == count)
        });
        // In no order, as a framework's own table would have them.
        let indexes = Vec::from_iter((0..count).map(|at| at * 7919 % count));
        let check = |tasks: Vec<kaon_client::detached::TaskStatus>| {
            ensure!(
                tasks.len() as u64 == count && tasks.iter().all(|task| task.agent.is_some()),
                "tasks are missing"
            );
            Ok(())
        };
        let subjects = vec![
            Subject::timed(labels[0], 1, || check(explicit.tasks(job, &indexes)?)),
            Subject::timed(labels[1], 1, || check(implicit.running(None)?)),
        ];
        let (found, beats) = with_heartbeats(&cluster, || interleave(settings.rounds, subjects, report));
        medians.push(Vec::from_iter(found?.iter().map(|(_, samples)| samples.median())));
        if count == MILLION {
            judge_heartbeats(&cluster, &beats, report)?;
        }
    }
    for (at, kind) in ["explicit", "implicit"].into_iter().enumerate() {
        report.estimate_target(
            &format!("{kind}, 100,000"),
            Unit::Nanoseconds,
            medians[0][at],
            Bound::AtMost(50e6),
        );
        report.target(
            &format!("{kind}, 1,000,000 / 100,000"),
            Unit::Ratio,
            medians[1][at].value / medians[0][at].value,
            Bound::AtMost(12.0),
        );
    }
    Ok(())
}

pub fn submit(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    cluster.add_agent("a", &["--cpus", "12"]);
    let flood = |verb| cluster.kaon(&[verb, "--count", "10000", "--", TRUE[0]]);
    let submit_and_wait = || {
        ensure!(flood("submit").output()?.status.success(), "the submission failed");
        time_command(&mut cluster.kaon(&["wait", "last"]), 0, 0).map(drop)
    };
    let subjects = vec![
        Subject::timed("10,000 by submit and wait", 1, submit_and_wait),
        Subject::new("10,000 by run", || time_command(&mut flood("run"), 0, 0)),
    ];
    let found = interleave(settings.rounds.div_ceil(2), subjects, report)?;
    report.ratio_target("submit and wait / run", found[0].1.ratio_to(&found[1].1), Bound::AtMost(1.1));

    let mut cluster = Cluster::start(&settings.kaon, &[]);
    cluster.stay_local();
    let (mut jobs, mut file) = (cluster.client().jobs()?, tempfile::tempfile_in(cluster.state_dir())?);
    let subjects = vec![
        Subject::timed("one submit", 100, || Ok(jobs.submit(Job::new(TRUE), None).map(drop)?)),
        Subject::timed("floor, append and fdatasync", 100, || {
            Ok(file.write_all(&[1; 128]).and_then(|()| file.sync_data())?)
        }),
    ];
    let found = interleave(settings.rounds, subjects, report)?;
    report.ratio_target("one submit / the floor", found[0].1.ratio_to(&found[1].1), Bound::AtMost(4.0));
    Ok(())
}

pub fn restart(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &["--shards", "1"]);
    cluster.add_light_agents(8, 16);
    let (mut jobs, mut too_large) = (cluster.client().jobs()?, counted(TRUE, 0));
    too_large.needs.milli_cpus = MilliCpus::whole(17);
    too_large.tasks = Tasks::Inputs(kaon_client::Inputs::finite(
        (0..MILLION).map(|line| Ok(format!("input-{line}").into())),
    ));
    let (finished, waiting) = (run_to_end(&mut jobs, MILLION)?, jobs.submit(too_large, None)?);
    let restart = || {
        time(|| {
            cluster.restart_master();
            let mut jobs = cluster.client().jobs()?;
            let counts = (
                jobs.status(finished)?.count(TaskState::Succeeded),
                jobs.status(waiting)?.count(TaskState::Waiting),
            );
            ensure!(counts == (MILLION, MILLION), "tasks are missing");
            Ok(())
        })
        .map(|took| vec![took])
    };
    let found = interleave(
        settings.rounds.div_ceil(3),
        vec![Subject::new("SIGKILL to first answer", restart)],
        report,
    )?;
    report.estimate_target("p50", Unit::Nanoseconds, found[0].1.median(), Bound::AtMost(1e9));
    Ok(())
}

pub fn flat(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let cluster = Cluster::start(&settings.kaon, &["--shards", "1"]);
    cluster.add_light_agents(8, 16);
    let (mut jobs, mut sizes, mut rates) = (cluster.client().jobs()?, Vec::new(), Samples::default());
    for _ in 0..10 {
        rates.add_round(vec![MILLION * 1_000_000_000 / time(|| run_to_end(&mut jobs, MILLION).map(drop))?]);
        sizes.push(status_bytes(cluster.master.pid(), "VmRSS").context("the master has gone")? as f64);
    }
    report.row("tasks stored", Unit::PerSecond, &rates);
    report.target(
        "resident after the tenth / the first",
        Unit::Ratio,
        sizes[9] / sizes[0],
        Bound::AtMost(1.2),
    );
    report.notes.push(format!(
        "MiB after each: {:.1?}",
        Vec::from_iter(sizes.iter().map(|bytes| bytes / f64::from(1 << 20)))
    ));
    Ok(())
}
