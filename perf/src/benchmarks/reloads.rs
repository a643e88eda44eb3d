//! What a reload of an agent costs the work that it has.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kaon_stats::Samples;
use kaon_testbed::{Cluster, Process, WAIT_LIMIT, children_of, status_bytes, wait_until};
use rustix::process::Signal;
use serde_json::Value;

use super::TRUE;
use super::containers::{MOST, Yard, crowded, one_container};
use super::revocable::SERVER;
use crate::Settings;
use crate::measure::{run_job, time};
use crate::report::{BenchmarkReport, Bound, Unit};

const RELOADS: usize = 100;
const TASKS: usize = 100_000;
const FAULTS: usize = 10;

fn reload(agent: &Process) -> Result<()> {
    agent.reload().map_err(|why| anyhow!(why))
}

/// Runs `request` again and again, from just before `work` until just after it, and gives each one's time.
fn requests_during(
    work: impl FnOnce() -> Result<()>,
    mut request: impl FnMut() -> Result<()> + Send,
) -> Result<Vec<u64>> {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let requests = scope.spawn(|| {
            let times = std::iter::from_fn(|| (!is_over.load(Ordering::Relaxed)).then(|| time(&mut request)));
            times.collect::<Result<Vec<_>>>()
        });
        let worked = work();
        // The first tasks of the new launcher count too.
        std::thread::sleep(Duration::from_millis(300));
        is_over.store(true, Ordering::Relaxed);
        worked.and(requests.join().expect("a request doesn't panic"))
    })
}

pub fn containers(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    crowded(report, |report| {
        let mut yard = Yard::new(&settings.kaon)?;
        yard.fill_to(MOST)?;
        let (agent, mut client) = (&yard.cluster.agents["a"], yard.cluster.client());
        let launcher = children_of(agent.pid())[0];
        let processes = || Vec::from_iter(children_of(launcher).into_iter().flat_map(children_of));
        let before = processes();
        let [mut whole, mut commands, mut containers] = [(); 3].map(|()| Samples::default());
        for _ in 0..settings.rounds {
            for (slowest, is_container) in [(&mut commands, false), (&mut containers, true)] {
                let timed_reload = || time(|| reload(agent)).map(|took| whole.add_round(vec![took]));
                let times = requests_during(timed_reload, || match is_container {
                    true => one_container(&mut client),
                    false => run_job(&mut client, kaon_client::Job::new(TRUE), drop).map(drop),
                })?;
                slowest.add_round(Vec::from_iter(times.into_iter().max()));
                // The next round's lease is not one that has lingered in an earlier launcher.
                wait_until("the idle launchers to end", || children_of(agent.pid()).len() <= 2);
            }
        }
        report.row("from SIGHUP to the log's line", Unit::Nanoseconds, &whole);
        for (label, slowest) in [("command", &commands), ("container", &containers)] {
            let label = format!("the slowest {label} around a reload, submit to result");
            report.row(&label, Unit::Nanoseconds, slowest);
            report.target(&label, Unit::Nanoseconds, slowest.percentile(100.0) as f64, Bound::AtMost(200e6));
        }
        let after = processes();
        ensure!(before.len() >= MOST, "only {} containers' processes were found", before.len());
        let kept = before.iter().filter(|pid| after.contains(pid)).count();
        report.target(
            "containers that lost their process",
            Unit::Count,
            MOST.saturating_sub(kept) as f64,
            Bound::AtMost(0.0),
        );
        Ok(())
    })
}

pub fn service(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    cluster.add_agent("a", &[]);
    let flags = "service start s --ports 1 --wait --json --health-tcp --health-interval 100ms --";
    let started =
        cluster.kaon(&Vec::from_iter(flags.split(' '))).arg(std::env::current_exe()?).arg(SERVER).output()?;
    let port = serde_json::from_slice::<Value>(&started.stdout)?["members"][0]["ports"][0].as_u64();
    let (port, agent) = (port.context("the service didn't start")? as u16, &cluster.agents["a"]);
    let mut failures = 0;
    let mut request = || {
        let exchange = || {
            let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
            stream.set_read_timeout(Some(WAIT_LIMIT))?;
            // Otherwise closed connections would use up the ports.
            rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
            stream.write_all(&[0; 64]).and_then(|()| stream.read_exact(&mut [0; 64]))
        };
        failures += u32::from(exchange().is_err());
        Ok(())
    };
    reload(agent)?;
    let mut resident = vec![status_bytes(agent.pid(), "VmRSS").unwrap_or(0)];
    let [mut alone, mut during, mut whole] = [(); 3].map(|()| Samples::default());
    let pause = || std::thread::sleep(Duration::from_millis(50));
    alone.add_round(requests_during(
        || {
            std::thread::sleep(Duration::from_secs(5));
            Ok(())
        },
        &mut request,
    )?);
    let reloads = || {
        (0..RELOADS).try_for_each(|_| {
            time(|| reload(agent)).map(|took| whole.add_round(vec![took])).map(|()| pause())
        })
    };
    during.add_round(requests_during(reloads, &mut request)?);
    resident.extend(status_bytes(agent.pid(), "VmRSS"));
    report.row("a request, with no reloads", Unit::Nanoseconds, &alone);
    report.row("a request, across the reloads", Unit::Nanoseconds, &during);
    report.row("from SIGHUP to the log's line", Unit::Nanoseconds, &whole);
    let status = serde_json::from_slice::<Value>(
        &cluster.kaon(&["service", "status", "s", "--json"]).output()?.stdout,
    )?;
    let restarts = status["members"][0]["restarts"].as_f64().context("the instance is gone")?;
    report.target("requests that failed", Unit::Count, failures.into(), Bound::AtMost(0.0));
    report.target("restarts of the instance", Unit::Count, restarts, Bound::AtMost(0.0));
    report.notes.push(format!(
        "{} requests across the reloads; the agent's resident bytes before and after them: {resident:?}; launchers left: {}",
        during.count(),
        children_of(agent.pid()).len()
    ));
    Ok(())
}

/// Each task leaves a mark in a file, which shows how often it ran, and prints its index.
pub fn run(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    for name in ["a", "b"] {
        cluster.add_agent(name, &["--cpus", "4"]);
    }
    let (marks, output) = (tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?);
    let script = format!("echo {{index}} >> {}; echo {{index}}", marks.path().display());
    let mut command =
        cluster.kaon(&["run", "--keep-order", "--count", &TASKS.to_string(), "--shell", "--", &script]);
    let lines = |file: &tempfile::NamedTempFile| std::fs::read_to_string(file).unwrap_or_default();
    let mut whole = Samples::default();
    whole.add_round(vec![time(|| {
        let mut client = Process::spawn(command.stdin(Stdio::null()).stdout(output.reopen()?));
        for fault in 1..=FAULTS {
            while lines(&output).lines().count() < fault * TASKS / (FAULTS + 1) {
                ensure!(client.status().is_none(), "the run has ended: {}", client.log());
                std::thread::sleep(Duration::from_millis(100));
            }
            // Every other reload falls into the master's restart.
            let agent = &cluster.agents[["a", "b"][fault / 2 % 2]];
            if fault % 2 == 0 {
                agent.signal(Signal::HUP)
            } else {
                reload(agent)?
            }
            cluster.restart_master();
        }
        ensure!(client.wait().success(), "the run has failed: {}", client.log());
        Ok(())
    })?]);
    report.row("the whole run", Unit::Nanoseconds, &whole);
    let reloads: usize =
        cluster.agents.values().map(|agent| agent.log().matches("reloaded as").count()).sum();
    ensure!(reloads == FAULTS, "there were {reloads} reloads");
    let mut runs = vec![0; TASKS];
    for line in lines(&marks).lines() {
        runs[line.parse::<usize>()?] += 1;
    }
    let not_once = runs.iter().filter(|&&count| count != 1).count();
    report.target("tasks that didn't run exactly once", Unit::Count, not_once as f64, Bound::AtMost(0.0));
    let is_whole = lines(&output).lines().map(str::parse::<usize>).eq((0..TASKS).map(Ok));
    report.target(
        "outputs that are not each line once, in order",
        Unit::Count,
        (!is_whole).into(),
        Bound::AtMost(0.0),
    );
    Ok(())
}
