//! How fast `ps` and the dashboard's requests are answered, with very many agents, jobs or tasks.

use std::process::Stdio;

use anyhow::{Result, ensure};
use kaon_client::{JobId, MilliCpus, TaskState};
use kaon_stats::Samples;
use kaon_testbed::{Cluster, Fleet, Scraper, wait_until};

use super::TRUE;
use super::detached::{counted, run_to_end, with_heartbeats};
use super::scale::{apart, count_up};
use crate::Settings;
use crate::measure::time;
use crate::report::{BenchmarkReport, Bound, Unit};

/// A debug build only shows that the benchmark runs.
const SHRINK: u64 = if cfg!(debug_assertions) { 100 } else { 1 };
const AGENTS: u64 = 10_000 / SHRINK;
const JOBS: u64 = 100_000 / SHRINK;
const TASKS: u64 = 1_000_000 / SHRINK;
/// They submit side by side, and so share commits.
const SUBMITTERS: u64 = 50;

/// The requests of the pages that are about no one job, below `/api/v1/`.
const CLUSTER_PAGES: &[&str] = &[
    "whoami",
    "cluster",
    "history?seconds=600",
    "work?limit=50",
    "work?limit=50&user=nobody",
    "work?limit=50&agent={agent}",
    "agents?limit=50",
    "agents?limit=50&search=absent",
    "agents/{agent}",
    "jobs?limit=50",
    "jobs?limit=50&search=absent",
    "jobs?limit=50&state=failed&since=7d",
    "usage?by=agent&since=7d",
    "services",
];
const JOB_PAGES: &[&str] = &[
    "jobs/{job}",
    "jobs/{job}/explain",
    "jobs/{job}/summary",
    "jobs/{job}/results?limit=50",
    "jobs/{job}/failures?limit=50",
    "jobs/{job}/tasks?limit=50",
    "jobs/{job}/tasks/{task}",
    "jobs/{job}/tasks/{task}/logs?tail_bytes=65536",
];

/// A cluster of one shard, with light agents that have so many cpus in all.
fn start(settings: &Settings, agents: u64, cpus: u64) -> Result<(Cluster, Fleet)> {
    kaon_runtime::raise_descriptor_limit();
    let cluster = Cluster::start(&settings.kaon, &["--shards", "1"]);
    let access = cluster.load_access();
    let fleet = apart(|| Ok(Fleet::join(access, agents as usize, (cpus / agents) as u32)))?;
    Ok((cluster, fleet))
}

fn start_sleepers(cluster: &Cluster, count: u64) -> Result<JobId> {
    let mut jobs = cluster.client().jobs()?;
    let job = jobs.submit(counted(&["sleep"], count), None)?;
    wait_until("all to run", || jobs.status(job).is_ok_and(|info| info.count(TaskState::Running) == count));
    Ok(job)
}

/// Submits [`JOBS`] jobs of one task that needs so many cpus.
fn submit_many(cluster: &Cluster, cpus: u32) -> Result<()> {
    let submit = || {
        let mut jobs = cluster.client().jobs()?;
        (0..JOBS / SUBMITTERS).try_for_each(|_| {
            let mut job = counted(TRUE, 1);
            job.needs.milli_cpus = MilliCpus::whole(cpus);
            Ok(jobs.submit(job, None).map(drop)?)
        })
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..SUBMITTERS).map(|_| scope.spawn(submit)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("it doesn't panic"))
    })
}

/// Times `kaon ps` and each page, of which some are about this job and its last task.
fn measure(
    case: &str,
    cluster: &Cluster,
    (job, tasks): (JobId, u64),
    settings: &Settings,
    report: &mut BenchmarkReport,
) -> Result<()> {
    let (agents, up) = (cluster.client().agents()?, count_up(cluster)?);
    let light = agents.iter().rfind(|it| it.name.starts_with("light")).map_or("", |it| &it.name);
    let mut scraper = Scraper::new(&cluster.http(), &cluster.load_access().token);
    let mut ask = |what: &str| {
        if what == "kaon ps" {
            ensure!(cluster.kaon(&["ps"]).stdout(Stdio::null()).status()?.success(), "ps failed");
            return Ok(());
        }
        let path = what.replace("{agent}", light).replace("{job}", &job.0.to_string());
        let (status, body) =
            scraper.get(&format!("/api/v1/{}", path.replace("{task}", &(tasks - 1).to_string())));
        ensure!(status == 200, "{path} gave {status}: {}", String::from_utf8_lossy(body));
        Ok(())
    };
    let subjects = [&["kaon ps"], CLUSTER_PAGES, JOB_PAGES].concat();
    let mut times = vec![Samples::default(); subjects.len()];
    let (asked, beats) = with_heartbeats(cluster, || -> Result<()> {
        for _ in 0..settings.rounds {
            for (what, samples) in subjects.iter().zip(&mut times) {
                samples.add_round(vec![time(|| ask(what))?]);
            }
        }
        Ok(())
    });
    asked?;
    let mut pages = Vec::from_iter(subjects.iter().zip(&times).skip(1));
    pages.sort_by(|one, other| other.1.median().value.total_cmp(&one.1.median().value));
    for (what, samples) in [(&subjects[0], &times[0])].into_iter().chain(pages.iter().copied().take(3)) {
        report.row(&format!("{case}: {what}"), Unit::Nanoseconds, samples);
    }
    for (what, samples) in [("kaon ps", &times[0]), ("the slowest page", pages[0].1)] {
        report.estimate_target(
            &format!("{case}: {what}"),
            Unit::Nanoseconds,
            samples.median(),
            Bound::AtMost(100e6),
        );
    }
    let latest = beats.percentile(100.0) as f64;
    report.target(&format!("{case}: the latest heartbeat"), Unit::Nanoseconds, latest, Bound::AtMost(10e6));
    ensure!(count_up(cluster)? >= up, "agents were lost");
    Ok(())
}

pub fn agents(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let (cluster, _fleet) = start(settings, AGENTS, AGENTS)?;
    measure("busy agents", &cluster, (start_sleepers(&cluster, AGENTS)?, AGENTS), settings, report)
}

pub fn jobs(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    for (case, cpus) in [("ended jobs", 1), ("waiting jobs", 17)] {
        let (cluster, _fleet) = start(settings, 8, 128)?;
        submit_many(&cluster, cpus)?;
        if cpus == 1 {
            cluster.client().jobs()?.wait(JobId(JOBS), None)?;
        }
        measure(case, &cluster, (JobId(JOBS), 1), settings, report)?;
    }
    Ok(())
}

pub fn tasks(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let (cluster, fleet) = start(settings, 8, 128)?;
    measure(
        "ended tasks",
        &cluster,
        (run_to_end(&mut cluster.client().jobs()?, TASKS)?, TASKS),
        settings,
        report,
    )?;
    drop((fleet, cluster));
    let (cluster, _fleet) = start(settings, 100, TASKS)?;
    measure("running tasks", &cluster, (start_sleepers(&cluster, TASKS)?, TASKS), settings, report)
}
