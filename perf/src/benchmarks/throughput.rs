//! How fast many tasks go.

use std::process::Command;

use anyhow::{Result, ensure};
use kaon_client::{Client, Job};
use kaon_stats::Samples;
use kaon_testbed::Cluster;

use super::TRUE;
use super::detached::counted;
use crate::floor::Floor;
use crate::measure::{Subject, cpu_ns, fastest, interleave, run_job, time, time_command};
use crate::report::{BenchmarkReport, Bound, Unit};
use crate::{Settings, peers};

const SLOTS: usize = 12;
pub(super) const ECHO: &[&str] = &["echo", "hello", "world"];
pub(super) const ECHOES: u64 = 1000;

pub(super) fn floors(floor: &Floor, count: u64, bytes: u64) -> [Subject<'_>; 2] {
    let check = move |printed: u64| -> Result<()> {
        ensure!(printed == bytes, "the floor printed {printed} bytes");
        Ok(())
    };
    [
        Subject::timed("floor, a thread per slot", 1, move || check(floor.run_on_threads(count, SLOTS)?)),
        Subject::timed("floor, one thread", 1, move || check(floor.run_on_one_thread(count, SLOTS)?)),
    ]
}

/// kaon, the two floors, and then xargs and GNU parallel.
fn contenders<'a>(
    settings: &Settings,
    mut kaon: Command,
    floor: &'a Floor,
    command: &[&str],
    count: u64,
    bytes: u64,
) -> Vec<Subject<'a>> {
    kaon.args(["--count", &count.to_string(), "--"]).args(command);
    let mut xargs = peers::xargs(SLOTS, command);
    let parallel = peers::parallel(SLOTS, command).filter(|_| !settings.no_peers);
    let [threads, one_thread] = floors(floor, count, bytes);
    let mut subjects = vec![
        Subject::new("kaon run", move || time_command(&mut kaon, 0, bytes)),
        threads,
        one_thread,
        Subject::new("xargs -P", move || time_command(&mut xargs, count, bytes)),
    ];
    subjects.extend(
        parallel
            .map(|mut it| Subject::new("GNU parallel", move || time_command(&mut it, count, bytes)).slow()),
    );
    subjects
}

pub fn echo(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    ["a", "b", "c"].into_iter().for_each(|name| cluster.add_agent(name, &["--cpus", "4"]));
    let (floor, peers) = (Floor::new(ECHO)?, super::peers(settings, report));
    let mut subjects = contenders(
        settings,
        cluster.kaon(&["run"]),
        &floor,
        ECHO,
        ECHOES,
        ECHOES * "hello world\n".len() as u64,
    );
    subjects.extend(
        peers.iter().map(|peer| Subject::new(peer.label, || peer.time([3, 4], ECHOES, 1, ECHO)).slow()),
    );
    let found = interleave(settings.rounds, subjects, report)?;
    let kaon = &found[0].1;
    report.ratio_target("kaon / the faster floor", kaon.ratio_to(fastest(&found[1..3])), Bound::AtMost(1.15));
    for (peer, samples) in &found[3..] {
        report.ratio_target(&format!("{peer} / kaon"), samples.ratio_to(kaon), Bound::AtLeast(1.0));
    }
    Ok(())
}

pub fn flood(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let (floor, mut kaon) = (Floor::new(TRUE)?, Command::new(&settings.kaon));
    kaon.args(["run", "--local", "-j", &SLOTS.to_string()]);
    let found =
        interleave(settings.rounds.div_ceil(3), contenders(settings, kaon, &floor, TRUE, 10_000, 0), report)?;
    for ((peer, samples), least) in found[3..].iter().zip([1.2, 7.0]) {
        report.ratio_target(&format!("{peer} / kaon"), samples.ratio_to(&found[0].1), Bound::AtLeast(least));
    }
    report
        .notes
        .push(format!("kaon / the faster floor: {:.3}×", found[0].1.ratio_to(fastest(&found[1..3])).value));
    Ok(())
}

pub fn scheduling(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    const COUNT: u64 = 1_000_000;
    let mut contenders = Vec::new();
    for (label, shards, jobs) in
        [("1 job, 1 shard", 1, 1), ("4 jobs, 1 shard", 1, 4), ("4 jobs, 4 shards", 4, 4)]
    {
        let cluster = Cluster::start(&settings.kaon, &["--shards", &shards.to_string()]);
        cluster.add_light_agents(8, 16);
        let clients: Result<Vec<_>> =
            (0..jobs).map(|job| client_of(&cluster, job % shards, shards)).collect();
        contenders.push((label, clients?, cluster, <[Samples; 2]>::default()));
    }
    for _ in 0..settings.rounds.div_ceil(2) {
        for (_, clients, cluster, [per_cpu, per_wall]) in &mut contenders {
            let (each, before) = (COUNT / clients.len() as u64, cpu_ns(cluster.master.pid())?);
            let run = |client| {
                ensure!(run_job(client, counted(TRUE, each), drop)? == each, "results are missing");
                Ok(())
            };
            let wall_ns = time(|| {
                std::thread::scope(|scope| {
                    let runs =
                        Vec::from_iter(clients.iter_mut().map(|client| scope.spawn(move || run(client))));
                    runs.into_iter().try_for_each(|run| run.join().expect("it doesn't panic"))
                })
            })?;
            per_cpu.add_round(vec![COUNT * 1_000_000_000 / (cpu_ns(cluster.master.pid())? - before)]);
            per_wall.add_round(vec![COUNT * 1_000_000_000 / wall_ns]);
        }
    }
    for (label, .., [per_cpu, per_wall]) in &contenders {
        report.row(&format!("{label}, by the master's cpu time"), Unit::PerSecond, per_cpu);
        report.row(&format!("{label}, by the clock"), Unit::PerSecond, per_wall);
    }
    let [alone, together, sharded] = [0, 1, 2].map(|at| &contenders[at].3[0]);
    report.estimate_target(
        "1 job, by the master's cpu time",
        Unit::PerSecond,
        alone.median(),
        Bound::AtLeast(2e6),
    );
    report.ratio_target(
        "a task's cpu time, 4 jobs on 4 shards / 1 on 1",
        alone.ratio_to(sharded),
        Bound::AtMost(1.2),
    );
    report.ratio_target("the same / 4 on 1", together.ratio_to(sharded), Bound::AtMost(1.2));
    Ok(())
}

/// A client picks its shard at random, and the ids of its jobs tell which.
fn client_of(cluster: &Cluster, shard: u64, shards: u64) -> Result<Client> {
    loop {
        let mut client = cluster.client();
        let mut run = client.run(Job::new(TRUE))?;
        while run.next_event()?.is_some() {}
        let is_there = (run.job().0 - 1) % shards == shard;
        drop(run);
        if is_there {
            return Ok(client);
        }
    }
}
