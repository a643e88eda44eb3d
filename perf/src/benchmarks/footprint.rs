//! What the daemons hold and use.

use std::io::{BufWriter, Write};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kaon_client::{Job, Tasks};
use kaon_runtime::cores::CpuList;
use kaon_testbed::{Cluster, Process, children_of, status_bytes};

use super::TRUE;
use crate::Settings;
use crate::measure::{cpu_ns, run_job};
use crate::report::{BenchmarkReport, Bound, Unit};

const MIB: f64 = (1 << 20) as f64;

pub fn memory(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    const COUNT: u64 = 10_000_000;
    let cluster = Cluster::start(&settings.kaon, &["--shards", "1"]);
    let mut peak = |what: &str, pid: u32| -> Result<()> {
        let bytes = status_bytes(pid, "VmHWM").context("the process is gone")?;
        report.target(what, Unit::Bytes, bytes as f64, Bound::AtMost(64.0 * MIB));
        Ok(())
    };
    let mut waiting =
        Process::spawn(&mut cluster.kaon(&["run", "--count", &COUNT.to_string(), "--", "true"]));
    waiting.wait_for_log("no agent is up");
    peak("master, --count waiting", cluster.master.pid())?;
    cluster.add_light_agents(8, 16);
    ensure!(waiting.child.wait()?.success(), "{}", waiting.log());
    peak("master, once those have run", cluster.master.pid())?;

    let mut streamed =
        Process::spawn(cluster.kaon(&["run", "--lines", "-", "--", "true"]).stdin(Stdio::piped()));
    let mut stdin = BufWriter::new(streamed.child.stdin.take().context("stdin is piped")?);
    (0..COUNT).try_for_each(|line| writeln!(stdin, "inputs/file-{line}.txt"))?;
    stdin.flush()?;
    peak("client, lines on stdin", streamed.pid())?;
    drop(stdin);
    ensure!(streamed.child.wait()?.success(), "{}", streamed.log());
    peak("master, lines on stdin", cluster.master.pid())
}

pub fn idle(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    const WATCHED: Duration = Duration::from_secs(20);
    // Their threads own cores, if the host has enough, and so must stop polling.
    let mut cpus = CpuList::allowed()?;
    cpus.0.truncate(2);
    let mut cluster = Cluster::start(&settings.kaon, &["--cores", &cpus.to_string()]);
    cluster.add_agent("a", &["--cores", &cpus.0[0].to_string()]);
    let mut job = Job::new(TRUE);
    job.tasks = Tasks::count(1000);
    run_job(&mut cluster.client(), job, drop)?;
    std::thread::sleep(Duration::from_secs(1));

    let agent = cluster.agents["a"].pid();
    let daemons = [
        ("master", vec![cluster.master.pid()]),
        ("agent with its launchers", [vec![agent], children_of(agent)].concat()),
    ];
    let used = |pids: &[u32]| pids.iter().map(|&pid| cpu_ns(pid)).sum::<Result<u64>>();
    let before = daemons.iter().map(|(_, pids)| used(pids)).collect::<Result<Vec<_>>>()?;
    std::thread::sleep(WATCHED);
    for ((name, pids), before) in daemons.iter().zip(before) {
        let millionths = (used(pids)? - before) as f64 / WATCHED.as_micros() as f64 * 1e3;
        let bytes: u64 = pids.iter().filter_map(|&pid| status_bytes(pid, "VmRSS")).sum();
        report.target(
            &format!("{name}, part of a core"),
            Unit::Millionths,
            millionths,
            Bound::AtMost(1000.0),
        );
        report.target(&format!("{name}, resident"), Unit::Bytes, bytes as f64, Bound::AtMost(15.0 * MIB));
    }
    Ok(())
}
