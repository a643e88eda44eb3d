//! Counts each daemon's system calls while tasks run.

use std::fs;
use std::process::Command;

use anyhow::Result;
use kaon_client::{Job, Tasks};
use kaon_testbed::{Cluster, Process, children_of, wait_until};
use rustix::process::Signal;
use tempfile::NamedTempFile;

use super::TRUE;
use crate::Settings;
use crate::measure::run_job;
use crate::report::{BenchmarkReport, Bound, Unit};

const TASKS: u64 = 2000;
/// Connecting, looking up a name, and asking the kernel for the time.
const UNWANTED: [&str; 6] = ["connect", "socket", LOOKUP, "clock_gettime", "gettimeofday", "time"];
/// A lookup that dials nobody reads /etc. The collector's cgroup files are no lookups.
const LOOKUP: &str = "opens in /etc";

pub fn count(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    if crate::peers::find_program("strace").is_none() {
        report.notes.push("strace is not installed".into());
        return Ok(());
    }
    let mut cluster = Cluster::start(&settings.kaon, &["--shards", "1"]);
    cluster.add_agent("a", &["--cpus", "4", "--shards", "1"]);
    let (mut client, agent) = (cluster.client(), cluster.agents["a"].pid());
    run_job(&mut client, Job::new(TRUE), drop)?;
    let daemons = [("master", cluster.master.pid()), ("agent", agent), ("launcher", children_of(agent)[0])];
    let (mut unwanted, mut epoll_waits) = (0, 0);
    for (manner, jobs) in [("in a flood", 1), ("one job at a time", TASKS)] {
        // Tracing slows a daemon, which makes the others' batches larger. So one is traced at a time.
        for (name, pid) in daemons {
            let calls = trace(&[pid], || {
                (0..jobs).try_for_each(|_| {
                    let mut job = Job::new(TRUE);
                    job.tasks = Tasks::count(TASKS / jobs);
                    run_job(&mut client, job, drop).map(drop)
                })
            })?;
            unwanted += note(&format!("{name}, {manner}"), &calls, report);
            let is_shards_wait = |call: &str| name != "launcher" && call.starts_with("epoll_");
            epoll_waits += calls.iter().filter(|(call, _)| is_shards_wait(call)).map(|it| it.1).sum::<u64>();
        }
    }

    let (pool, cluster) = super::calls::pool(settings, true)?;
    let agent = cluster.agents["a"].pid();
    let executors = children_of(children_of(agent)[0]);
    let processes = [
        ("client", vec![std::process::id()]),
        ("master", vec![cluster.master.pid()]),
        ("agent", vec![agent]),
        ("executors", executors),
    ];
    for (name, pids) in processes {
        let calls = trace(&pids, || (0..TASKS).try_for_each(|_| super::calls::one_call(&pool)))?;
        let found = note(&format!("{name}, one call at a time"), &calls, report);
        // The client's own include reading strace's log.
        unwanted += if name == "client" { 0 } else { found };
    }
    drop(pool);
    if kaon_runtime::probe_uring().is_ok() {
        report.target(
            "calls to epoll in the master and the agent",
            Unit::Count,
            epoll_waits as f64,
            Bound::AtMost(0.0),
        );
    }
    report.target("connects, name lookups and clock calls", Unit::Count, unwanted as f64, Bound::AtMost(0.0));
    Ok(())
}

/// Notes the calls for each task, and says how many are unwanted.
fn note(whose: &str, calls: &[(String, u64)], report: &mut BenchmarkReport) -> u64 {
    let per_task = |count: u64| count as f64 / TASKS as f64;
    let common = calls.iter().filter(|(_, count)| *count >= TASKS / 100);
    let common: Vec<_> = common.map(|(call, count)| format!("{call} {:.2}", per_task(*count))).collect();
    let total = per_task(calls.iter().map(|(_, count)| count).sum());
    report.notes.push(format!("{whose}: {total:.2} ({})", common.join(", ")));
    let unwanted = || calls.iter().filter(|(call, _)| UNWANTED.contains(&call.as_str()));
    report.notes.extend(unwanted().map(|(call, count)| format!("{whose}: {call} {count} in all")));
    unwanted().map(|it| it.1).sum()
}

/// The calls of some processes' threads, and not of their children, while `work` runs. The commonest come first.
fn trace(pids: &[u32], work: impl FnOnce() -> Result<()>) -> Result<Vec<(String, u64)>> {
    let listings: Vec<_> =
        pids.iter().map(|pid| fs::read_dir(format!("/proc/{pid}/task"))).collect::<Result<_, _>>()?;
    let threads: Vec<_> = listings.into_iter().flatten().flatten().map(|it| it.file_name()).collect();
    let (output, mut command) = (NamedTempFile::new()?, Command::new("strace"));
    command.args(["-C", "-S", "calls", "-U", "name,calls", "-e", "raw=!%file", "-o"]).arg(output.path());
    let mut strace =
        Process::spawn(command.args(threads.iter().flat_map(|thread| ["-p".as_ref(), thread.as_os_str()])));
    wait_until("strace to attach", || strace.log().matches("attached").count() == threads.len());
    work()?;
    strace.signal(Signal::INT);
    strace.wait();
    let row = |line: &str| {
        line.trim()
            .split_once(' ')
            .and_then(|(call, count)| Some((call.to_owned(), count.trim().parse().ok()?)))
    };
    let log = fs::read_to_string(output.path())?;
    let lookups = log.lines().filter(|line| line.contains("open") && line.contains("\"/etc/")).count() as u64;
    let rows = log.lines().filter_map(row).filter(|(call, _)| call != "total");
    Ok(rows.chain((lookups > 0).then(|| (LOOKUP.into(), lookups))).collect())
}
