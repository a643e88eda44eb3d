//! What several masters cost, and how long a cluster is without a leader.

use std::cell::Cell;
use std::process::Command;

use anyhow::{Result, ensure};
use kaon_client::{JobState, TaskState};
use kaon_testbed::{Cluster, Etcd, wait_until};
use rustix::process::Signal;

use super::TRUE;
use super::detached::{counted, run_to_end};
use crate::Settings;
use crate::measure::{Subject, interleave, time};
use crate::report::{BenchmarkReport, Bound, Unit};

/// The default of `--etcd-lease`.
const LEASE_NS: f64 = 5e9;

fn lacks_etcd(report: &mut BenchmarkReport) -> bool {
    let lacks = Command::new("etcd").arg("--version").output().is_err();
    report.notes.extend(lacks.then(|| "skipped: it needs etcd on the PATH".into()));
    lacks
}

/// Three masters, and an agent of 12 cpus.
fn elected(settings: &Settings, etcd: &Etcd) -> Cluster {
    let flags = ["--etcd", &etcd.urls()];
    let mut cluster = Cluster::start(&settings.kaon, &flags);
    cluster.master.wait_for_log("master is serving");
    (0..2).for_each(|_| cluster.add_standby(&flags));
    cluster.add_agent("a", &["--cpus", "12"]);
    cluster
}

/// Each turn has daemons of its own, since even idle members and standbys would slow the other subjects.
pub fn flood(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    if lacks_etcd(report) {
        return Ok(());
    }
    let flood = |cluster: Cluster| {
        let mut jobs = cluster.client().jobs()?;
        Ok(vec![time(|| run_to_end(&mut jobs, 10_000).map(drop))?])
    };
    let on_etcd = |members| move || flood(elected(settings, &Etcd::start(members, &[])));
    let on_redb = || {
        let mut cluster = Cluster::start(&settings.kaon, &[]);
        cluster.add_agent("a", &["--cpus", "12"]);
        flood(cluster)
    };
    let subjects = vec![
        Subject::new("10,000 with three members of etcd", on_etcd(3)),
        Subject::new("10,000 with redb", on_redb),
    ];
    let found = interleave(settings.rounds.div_ceil(2), subjects, report)?;
    report.ratio_target("etcd / redb", found[0].1.ratio_to(&found[1].1), Bound::AtMost(1.15));
    Ok(())
}

pub fn failover(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    if lacks_etcd(report) {
        return Ok(());
    }
    let harmed = Cell::new(0);
    let round = |signal| {
        let etcd = Etcd::start(3, &[]);
        let cluster = elected(settings, &etcd);
        let (mut jobs, gate) = (cluster.client().jobs()?, cluster.state_dir().join("gate"));
        let script = format!("until [ -e {} ]; do sleep 0.2; done", gate.display());
        let (long, flood) = (
            jobs.submit(counted(&["sh", "-c", &script], 4), None)?,
            jobs.submit(counted(TRUE, u32::MAX.into()), None)?,
        );
        wait_until("a load", || jobs.status(flood).is_ok_and(|info| info.count(TaskState::Succeeded) > 2000));
        let took = time(|| {
            cluster.master.signal(signal);
            run_to_end(&mut jobs, 1).map(drop)
        })?;
        ensure!(jobs.cancel(flood)?.count(TaskState::Lost) == 0, "tasks of the flood were lost");
        std::fs::write(gate, "")?;
        ensure!(jobs.wait(long, None)?.state == JobState::Succeeded, "the long tasks failed");
        harmed.set(
            harmed.get() + jobs.tasks(long, &[0, 1, 2, 3])?.iter().filter(|task| task.attempts != 1).count(),
        );
        Ok(vec![took])
    };
    let subjects = vec![
        Subject::new("SIGKILL to the result of a new task", || round(Signal::KILL)),
        Subject::new("SIGSTOP to the same", || round(Signal::STOP)),
    ];
    let found = interleave(settings.rounds.div_ceil(3), subjects, report)?;
    let slowest = found.iter().map(|(_, samples)| samples.percentile(100.0)).max().unwrap_or_default();
    report.target("the slowest", Unit::Nanoseconds, slowest as f64, Bound::AtMost(LEASE_NS + 2e9));
    report.target("running tasks killed", Unit::Count, harmed.get() as f64, Bound::AtMost(0.0));
    Ok(())
}
