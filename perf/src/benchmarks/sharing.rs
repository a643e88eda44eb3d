//! How soon, and how fairly, users get their parts of a full cluster.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kaon_client::{Client, Event, Job, Tasks};
use kaon_stats::Samples;
use kaon_testbed::{Cluster, TestUser, wait_until};
use rustix::time::{ClockId, clock_gettime};

use super::TRUE;
use crate::Settings;
use crate::measure::run_job;
use crate::report::{BenchmarkReport, Bound, Unit};

const SHORT: &[&str] = &["sleep", "0.001"];
const REPEATS: usize = 50;
/// Time for the flood to take back the slot of the task before.
const PAUSE: Duration = Duration::from_millis(20);
const WINDOW: Duration = Duration::from_secs(1);

/// Agents, and the cpus of each.
type Shape = (usize, u32);

fn start(settings: &Settings, (agents, cpus): Shape, weights: [u32; 2]) -> (Cluster, [TestUser; 2]) {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    (0..agents).for_each(|number| cluster.add_agent(&format!("a{number}"), &["--cpus", &cpus.to_string()]));
    let users = [("first", weights[0]), ("second", weights[1])].map(|(name, weight)| {
        cluster.add_user(name, &["--role", "user", "--unix-user", "nobody", "--weight", &weight.to_string()])
    });
    (cluster, users)
}

/// One that any account can start.
fn job(command: &[&str]) -> Job {
    let mut job = Job::new(command);
    job.cwd = Some("/".into());
    job
}

/// Runs short tasks until it is over, and counts those that end.
fn flood(mut client: Client, ended: &AtomicU64, is_over: &AtomicBool) -> Result<()> {
    let mut job = job(SHORT);
    job.tasks = Tasks::count(1 << 30);
    let mut run = client.run(job)?;
    while !is_over.load(Ordering::Relaxed) {
        if let Event::Finished(result) = run.next_event()?.context("the flood has ended")? {
            ensure!(result.report.succeeded(), "a task failed: {result:?}");
            ended.fetch_add(1, Ordering::Relaxed);
        }
    }
    Ok(())
}

/// Takes a measurement while each of these users floods the cluster. It is given their counts of tasks.
fn during_floods<const N: usize, T>(
    users: [&TestUser; N],
    measure: impl FnOnce(&[AtomicU64; N]) -> Result<T>,
) -> Result<T> {
    let (ended, is_over) = ([const { AtomicU64::new(0) }; N], &AtomicBool::new(false));
    std::thread::scope(|scope| {
        let floods = users
            .iter()
            .zip(&ended)
            .map(|(user, ended)| scope.spawn(|| flood(user.client(), ended, is_over)));
        let floods = Vec::from_iter(floods);
        wait_until("the floods to rise", || {
            floods.iter().any(|it| it.is_finished())
                || ended.iter().all(|it| it.load(Ordering::Relaxed) > 200)
        });
        let found = measure(&ended);
        is_over.store(true, Ordering::Relaxed);
        floods.into_iter().try_for_each(|flood| flood.join().expect("it doesn't panic")).and(found)
    })
}

/// From the submission to the spawn, which an agent on this host dates by the same clock.
fn time_start(client: &mut Client) -> Result<u64> {
    std::thread::sleep(PAUSE);
    let (submitted, mut spawned_ns) = (Duration::try_from(clock_gettime(ClockId::Monotonic))?, 0);
    run_job(client, job(TRUE), |result| spawned_ns = result.report.spawned_ns)?;
    spawned_ns.checked_sub(submitted.as_nanos() as u64).context("the agent has another clock")
}

pub fn latecomer(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    for shape @ (agents, cpus) in [(1, 2), (3, 4)] {
        let (_cluster, [first, second]) = start(settings, shape, [1, 1]);
        let (mut client, mut starts) = (second.client(), Samples::default());
        during_floods([&first], |_| {
            for _ in 0..settings.rounds {
                starts.add_round((0..REPEATS).map(|_| time_start(&mut client)).collect::<Result<_>>()?);
            }
            Ok(())
        })?;
        let label = format!("submit to spawn, {agents} × {cpus} cpus");
        report.row(&label, Unit::Nanoseconds, &starts);
        report.estimate_target(
            &format!("{label}, p50"),
            Unit::Nanoseconds,
            starts.median(),
            Bound::AtMost(5e6),
        );
    }
    Ok(())
}

pub fn weights(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    for shape @ (agents, cpus) in [(1, 4), (3, 4), (1, 2), (3, 2)] {
        let (_cluster, [light, heavy]) = start(settings, shape, [1, 3]);
        let (mut shares, mut sums) = (Samples::default(), [0, 0]);
        during_floods([&light, &heavy], |ended| {
            let take = || ended.each_ref().map(|count| count.swap(0, Ordering::Relaxed));
            take();
            for _ in 0..settings.rounds {
                std::thread::sleep(WINDOW);
                let [light, heavy] = take();
                shares.add_round(vec![heavy * 1_000_000 / (light + heavy).max(1)]);
                sums = [sums[0] + light, sums[1] + heavy];
            }
            Ok(())
        })?;
        let label = format!("{agents} × {cpus} cpus");
        report.row(&format!("the heavier's part of the tasks, {label}"), Unit::Millionths, &shares);
        let error = (sums[1] as f64 / sums[0] as f64 / 3.0 - 1.0).abs();
        report.target(
            &format!("their ratio's distance from 3, {label}"),
            Unit::Millionths,
            error * 1e6,
            Bound::AtMost(5e4),
        );
    }
    Ok(())
}
