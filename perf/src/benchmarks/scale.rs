//! A master with ten thousand light agents.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kaon_client::{AgentState, JobId, TaskState};
use kaon_runtime::cores::{CpuList, Topology};
use kaon_schema::limits::MISSED_HEARTBEATS;
use kaon_stats::Samples;
use kaon_testbed::{Cluster, Fleet, Process, status_bytes, wait_until};

use super::detached::counted;
use crate::Settings;
use crate::echo_server::{self, HEARTBEAT};
use crate::measure::cpu_ns;
use crate::report::{BenchmarkReport, Bound, Unit};

pub(super) const AGENTS: usize = 10_000;

/// It has one shard on any host, as it has by default on a small one.
fn start(settings: &Settings) -> Cluster {
    kaon_runtime::raise_descriptor_limit();
    Cluster::start(&settings.kaon, &["--shards", "1"])
}

/// Threads and processes that `work` starts stay on one cpu.
pub(super) fn on_cpu<T: Send>(cpu: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let confined = || CpuList(vec![cpu]).confine().map_err(Into::into).and_then(|()| work());
    std::thread::scope(|scope| scope.spawn(confined).join().expect("it doesn't panic"))
}

/// Agents are on other hosts, so they keep off the shard's cpu.
pub(super) fn apart<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_cpu(*CpuList::allowed()?.0.last().context("there is no cpu")?, work)
}

fn join(cluster: &Cluster, cpus_each: u32) -> Result<Fleet> {
    let access = cluster.load_access();
    apart(|| Ok(Fleet::join(access, AGENTS, cpus_each)))
}

fn resident(cluster: &Cluster) -> Result<f64> {
    Ok(status_bytes(cluster.master.pid(), "VmRSS").context("the master has gone")? as f64)
}

pub(super) fn count_up(cluster: &Cluster) -> Result<usize> {
    Ok(cluster.client().agents()?.iter().filter(|agent| agent.state == AgentState::Up).count())
}

/// The tasks may run at most once, so one whose agent is declared lost ends as `lost`.
fn submit_sleepers(cluster: &Cluster, count: u64) -> Result<JobId> {
    let (mut jobs, mut job) = (cluster.client().jobs()?, counted(&["sleep"], count));
    job.at_most_once = true;
    let job = jobs.submit(job, None)?;
    wait_until("all to run", || jobs.status(job).is_ok_and(|info| info.count(TaskState::Running) == count));
    Ok(job)
}

pub fn agents(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let cluster = start(settings);
    let empty = resident(&cluster)?;
    let fleet = join(&cluster, 16)?;
    let (mut floor, address) =
        on_cpu(Topology::detect()?.place_master(Some(1), None)?.shards[0], echo_server::start)?;
    let _floors_agents = apart(|| echo_server::add_agents(&address, AGENTS))?;
    std::thread::sleep(HEARTBEAT);

    let (pids, mut costs) = ([cluster.master.pid(), floor.pid()], <[Samples; 2]>::default());
    let (rounds, echoes) = (settings.rounds.div_ceil(2), fleet.echoes());
    for _ in 0..rounds {
        let before = [cpu_ns(pids[0])?, cpu_ns(pids[1])?];
        std::thread::sleep(HEARTBEAT);
        for ((cost, pid), before) in costs.iter_mut().zip(pids).zip(before) {
            cost.add_round(vec![(cpu_ns(pid)? - before) / AGENTS as u64]);
        }
    }
    ensure!(floor.status().is_none(), "the echo server has ended: {}", floor.log());
    let beats = (fleet.echoes() - echoes) as f64 / (rounds * AGENTS) as f64;
    ensure!(
        (beats - 1.0).abs() < 0.05 && fleet.joins() == AGENTS,
        "the agents did not beat as the floor's do"
    );
    report.row("the master's cpu for a heartbeat", Unit::Nanoseconds, &costs[0]);
    report.row("floor, a bare echo server's", Unit::Nanoseconds, &costs[1]);
    report.ratio_target("the master / the floor", costs[0].ratio_to(&costs[1]), Bound::AtMost(1.5));
    let each = (resident(&cluster)? - empty) / AGENTS as f64;
    report.target("the master's memory for each agent", Unit::Bytes, each, Bound::AtMost(50e3));
    Ok(())
}

pub fn reconnect(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    const CPUS: u32 = 16;
    const TASKS: u64 = AGENTS as u64 * CPUS as u64;
    let mut cluster = start(settings);
    let (fleet, job) = (join(&cluster, CPUS)?, submit_sleepers(&cluster, TASKS)?);
    let ([mut times, mut costs], rounds) = (<[Samples; 2]>::default(), settings.rounds.div_ceil(5));
    for round in 1..=rounds {
        let killed = Instant::now();
        cluster.restart_master();
        let serving = Instant::now();
        wait_until("all to be back", || fleet.joins() >= (round + 1) * AGENTS);
        times.add_round(vec![killed.elapsed().as_nanos() as u64]);
        costs.add_round(vec![cpu_ns(cluster.master.pid())? / AGENTS as u64]);
        // By then the master has given up on whoever it still misses.
        let verdict = HEARTBEAT * (MISSED_HEARTBEATS + 1) + HEARTBEAT / 4;
        std::thread::sleep(verdict.saturating_sub(serving.elapsed()).max(HEARTBEAT * 2));
    }
    report.row("from the SIGKILL until all have joined", Unit::Nanoseconds, &times);
    report.row("the master's cpu until then, for each", Unit::Nanoseconds, &costs);
    report.target("the slowest", Unit::Nanoseconds, times.percentile(100.0) as f64, Bound::AtMost(10e9));
    let cut_off = fleet.joins() - (rounds + 1) * AGENTS + AGENTS - count_up(&cluster)?;
    report.target("agents cut off after joining", Unit::Count, cut_off as f64, Bound::AtMost(0.0));
    let running = cluster.client().jobs()?.status(job)?.count(TaskState::Running);
    report.target("tasks lost with their agents", Unit::Count, (TASKS - running) as f64, Bound::AtMost(0.0));
    Ok(())
}

pub fn running(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    const TASKS: u64 = 1_000_000;
    for verb in ["submit", "run"] {
        let cluster = start(settings);
        let fleet = join(&cluster, (TASKS / AGENTS as u64) as u32)?;
        let (idle, cpu_before) = (resident(&cluster)?, cpu_ns(cluster.master.pid())?);
        let mut command = cluster.kaon(&[verb, "--count", &TASKS.to_string(), "--", "sleep"]);
        let _client = Process::spawn(command.stdout(std::process::Stdio::null()));
        wait_until("all to run", || fleet.tasks() as u64 == TASKS);
        let (each, cpu) =
            ((resident(&cluster)? - idle) / TASKS as f64, cpu_ns(cluster.master.pid())? - cpu_before);
        report.target(&format!("each task of `kaon {verb}`"), Unit::Bytes, each, Bound::AtMost(200.0));
        report
            .notes
            .push(format!("`kaon {verb}` took {:.2} s of the master's cpu to start them", cpu as f64 / 1e9));
    }
    Ok(())
}

/// Jobs that wait together take turns at each agent that joins, so a lease has only a slot or two.
pub fn leases(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    const CPUS: u32 = 16;
    let mut costs = Vec::new();
    for jobs in [0, CPUS] {
        let cluster = start(settings);
        for _ in 0..jobs {
            cluster.client().jobs()?.submit(counted(&["sleep"], AGENTS as u64), None)?;
        }
        let fleet = join(&cluster, CPUS)?;
        wait_until("all to run", || fleet.tasks() == jobs as usize * AGENTS);
        let (bytes, cpu) = (resident(&cluster)?, cpu_ns(cluster.master.pid())? as f64);
        let leases: u32 = cluster.client().agents()?.iter().map(|agent| agent.leases).sum();
        costs.push([bytes, cpu, leases.into()]);
        let left = Instant::now();
        drop(fleet);
        wait_until("all to be lost", || count_up(&cluster).is_ok_and(|up| up == 0));
        report
            .notes
            .push(format!("with {leases} leases, the loss of all agents is known in {:.2?}", left.elapsed()));
    }
    let [bytes, cpu, leases] = [0, 1, 2].map(|at| costs[1][at] - costs[0][at]);
    let (bytes, cpu_us) = (bytes / leases, cpu / leases / 1e3);
    report.notes.push(format!(
        "a lease, with its tasks, takes {bytes:.0} B, and {cpu_us:.0} µs of the master's cpu to begin"
    ));
    Ok(())
}
