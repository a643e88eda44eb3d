//! Shards on io_uring, beside shards on epoll.

use anyhow::{Result, ensure};
use kaon_stats::Samples;
use kaon_testbed::Cluster;

use super::latency::{REPEATS, one_task};
use super::scale::{AGENTS, apart};
use crate::Settings;
use crate::echo_server::{self, HEARTBEAT};
use crate::measure::{Subject, cpu_ns, interleave, time};
use crate::report::{BenchmarkReport, Bound, Unit};

const VARIABLES: [&str; 2] = ["KAON_IO=uring", "KAON_IO=epoll"];
const BOUND: Bound = Bound::AtMost(1.05);

pub fn one_command(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    // Two clusters differ with where their processes land, so each round has new ones.
    let subject = |label, variable| {
        Subject::new(label, move || {
            let mut cluster = Cluster::start_with_env(&settings.kaon, &[variable]);
            cluster.add_agent("a", &[]);
            let mut client = cluster.client();
            one_task(&mut client)?;
            (0..REPEATS).map(|_| time(|| one_task(&mut client))).collect()
        })
    };
    let subjects =
        vec![subject("one command, io_uring", VARIABLES[0]), subject("one command, epoll", VARIABLES[1])];
    let found = interleave(2 * settings.rounds, subjects, report)?;
    report.ratio_target("one command, io_uring / epoll", found[0].1.ratio_to(&found[1].1), BOUND);
    Ok(())
}

/// Both masters run at the same time, so that they meet the same host.
pub fn heartbeats(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    kaon_runtime::raise_descriptor_limit();
    let clusters = VARIABLES.map(|variable| Cluster::start_with_env(&settings.kaon, &[variable]));
    let mut fleets = Vec::new();
    for cluster in &clusters {
        fleets.push(apart(|| echo_server::add_agents(&cluster.access().to_string_lossy(), AGENTS))?);
    }
    std::thread::sleep(HEARTBEAT);
    let (pids, mut costs) = (clusters.each_ref().map(|it| it.master.pid()), <[Samples; 2]>::default());
    for _ in 0..settings.rounds.div_ceil(2) {
        let before = [cpu_ns(pids[0])?, cpu_ns(pids[1])?];
        std::thread::sleep(HEARTBEAT);
        for ((cost, pid), before) in costs.iter_mut().zip(pids).zip(before) {
            cost.add_round(vec![(cpu_ns(pid)? - before) / AGENTS as u64]);
        }
    }
    for cluster in &clusters {
        ensure!(super::scale::count_up(cluster)? == AGENTS, "a master has lost agents");
    }
    report.row("the master's cpu for a heartbeat, io_uring", Unit::Nanoseconds, &costs[0]);
    report.row("the master's cpu for a heartbeat, epoll", Unit::Nanoseconds, &costs[1]);
    report.ratio_target("io_uring / epoll", costs[0].ratio_to(&costs[1]), BOUND);
    Ok(())
}
