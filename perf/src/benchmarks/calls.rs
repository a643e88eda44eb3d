//! Function calls, from Rust and from Python.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kaon_client::{Job, Pool};
use kaon_stats::Samples;
use kaon_testbed::{Cluster, children_of};

use crate::Settings;
use crate::chain::Chain;
use crate::measure::{Subject, cpu_ns, interleave, time};
use crate::peers::Peer;
use crate::report::{BenchmarkReport, Bound, Unit};

/// The argument that makes this program an executor, which answers each call with its input.
pub const EXECUTOR: &str = "--executor";

const WORKERS: usize = 2;
const REPEATS: usize = 2000;
const SILENCE: Duration = Duration::from_millis(10);
/// Calls in one pipelined round, and how many of them are out at once.
const PIPELINED: (u64, usize) = (1_000_000, 10_000);

/// A warm pool on a cluster of its own.
pub fn pool(settings: &Settings, is_local: bool) -> Result<(Pool, Cluster)> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    if is_local {
        cluster.stay_local();
    }
    cluster.add_agent("a", &["--cpus", &WORKERS.to_string()]);
    let pool = cluster.client().into_pool(&Job::new([std::env::current_exe()?, EXECUTOR.into()]))?;
    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(200) {
        pipeline(&pool, 100)?;
    }
    Ok((pool, cluster))
}

pub fn one_call(pool: &Pool) -> Result<()> {
    Ok(pool.call([]).wait().map(drop)?)
}

pub fn pipeline(pool: &Pool, count: u64) -> Result<()> {
    let mut out = VecDeque::new();
    for _ in 0..count {
        out.push_back(pool.call([]));
        if out.len() == PIPELINED.1 {
            out.pop_front().map(kaon_client::Call::wait).transpose()?;
        }
    }
    Ok(out.into_iter().try_for_each(|call| call.wait().map(drop))?)
}

pub fn all(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    rust(settings, report)?;
    python(settings, report)
}

fn rust(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let (local, remote) = (pool(settings, true)?, pool(settings, false)?);
    let (unix, tcp) = (Chain::without_relay()?, Chain::over_tcp()?);
    let subjects = vec![
        Subject::timed("Rust, one call, on one host", REPEATS, || one_call(&local.0)),
        Subject::timed("floor, a parked round trip", REPEATS, || unix.call()),
        Subject::timed("Rust, one call, over TLS", REPEATS, || one_call(&remote.0)),
        Subject::timed("floor, TCP without TLS", REPEATS, || tcp.call()),
        Subject::new("Rust, one call after 10 ms of silence", || after_silence(|| one_call(&local.0))),
        Subject::new("floor, after 10 ms of silence", || after_silence(|| unix.call())),
    ];
    let found = interleave(settings.rounds, subjects, report)?;
    let [on_one_host, _, over_tls, tcp_floor, quiet, quiet_floor] = [0, 1, 2, 3, 4, 5].map(|at| &found[at].1);
    report.estimate_target(
        "Rust, one call on one host",
        Unit::Nanoseconds,
        on_one_host.median(),
        Bound::AtMost(2000.0),
    );
    report.ratio_target(
        "Rust, one call after silence / the floor",
        quiet.ratio_to(quiet_floor),
        Bound::AtMost(1.5),
    );
    report.ratio_target(
        "Rust, one call over TLS / the floor",
        over_tls.ratio_to(tcp_floor),
        Bound::AtMost(2.0),
    );
    for (place, pool, single, least_rate) in
        [("on one host", &local.0, on_one_host, 1e7), ("over TLS", &remote.0, over_tls, 1e6)]
    {
        let tail = single.percentile(99.0) as f64 / single.percentile(50.0) as f64;
        report.target(&format!("Rust, one call {place}, p99 / p50"), Unit::Ratio, tail, Bound::AtMost(3.0));
        let (label, mut rates) = (format!("Rust, pipelined, {place}"), Samples::default());
        for _ in 0..settings.rounds.div_ceil(3) {
            rates.add_round(vec![PIPELINED.0 * 1_000_000_000 / time(|| pipeline(pool, PIPELINED.0))?]);
        }
        report.row(&label, Unit::PerSecond, &rates);
        report.estimate_target(&label, Unit::PerSecond, rates.median(), Bound::AtLeast(least_rate));
    }
    idle(&local.1, report)
}

fn after_silence(mut call: impl FnMut() -> Result<()>) -> Result<Vec<u64>> {
    let mut times = Vec::new();
    for _ in 0..50 {
        std::thread::sleep(SILENCE);
        times.push(time(&mut call)?);
    }
    Ok(times)
}

/// The cpu of an idle pool: its client, which is this process, and its agent with all below that.
fn idle(cluster: &Cluster, report: &mut BenchmarkReport) -> Result<()> {
    const IDLE_TIME: Duration = Duration::from_secs(5);
    let mut processes = vec![cluster.agents["a"].pid()];
    let mut at = 0;
    while let Some(&parent) = processes.get(at) {
        processes.extend(children_of(parent));
        at += 1;
    }
    processes.push(std::process::id());
    let used = || processes.iter().map(|&pid| cpu_ns(pid)).sum::<Result<u64>>();
    let before = used()?;
    std::thread::sleep(IDLE_TIME);
    let share = used()?.saturating_sub(before) as f64 * 1e6 / IDLE_TIME.as_nanos() as f64;
    report.target("An idle pool and its agent, of one core", Unit::Millionths, share, Bound::AtMost(1000.0));
    Ok(())
}

/// A key in the script's output, its label and its unit.
const MEASUREMENTS: [(&str, &str, Unit); 11] = [
    ("single", "one call", Unit::Nanoseconds),
    ("silence", "after 10 ms of silence", Unit::Nanoseconds),
    ("one cpu", "with all on one cpu", Unit::Nanoseconds),
    ("flood", "a submit each", Unit::PerSecond),
    ("tiny", "map of a no-op", Unit::PerSecond),
    ("short", "map of 10 µs, time in the function", Unit::Millionths),
    ("map", "map of 100 µs, time in the function", Unit::Millionths),
    ("chunks", "the same with chunksize=100", Unit::Millionths),
    ("long", "map of 20 ms, time in the function", Unit::Millionths),
    ("array", "100 MB there and back", Unit::Nanoseconds),
    ("cold", "start to first result", Unit::Nanoseconds),
];

/// A measurement, a peer, and the bound on kaon's figure over the peer's.
const RATIOS: [(&str, &str, Bound); 11] = [
    ("single", "charm", Bound::AtMost(1.0 / 3.0)),
    ("single", "ray-graph", Bound::AtMost(1.0 / 3.0)),
    ("single", "ray", Bound::AtMost(0.1)),
    ("single", "dask", Bound::AtMost(0.1)),
    ("single", "pool", Bound::AtMost(0.5)),
    ("flood", "charm", Bound::AtLeast(12.0)),
    ("flood", "ray", Bound::AtLeast(30.0)),
    ("flood", "pool", Bound::AtLeast(10.0)),
    ("tiny", "multiprocessing", Bound::AtLeast(1.0)),
    // That pool never polls.
    ("long", "multiprocessing", Bound::AtLeast(0.98)),
    ("array", "pool", Bound::AtMost(1.0)),
];

fn python(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let Some(kaon) = Peer::kaon(&settings.python, &mut report.notes) else { return Ok(()) };
    let mut contenders = vec![kaon];
    contenders.extend(super::peers(settings, report).into_iter().filter(Peer::takes_calls));
    if !settings.no_peers {
        contenders.extend(Peer::installed_for_calls(&settings.python, &mut report.notes));
    }
    let (mut found, mut quiet_floor) = (BTreeMap::<(&str, &str), Samples>::new(), Samples::default());
    let unix = Chain::without_relay()?;
    for round in 0..settings.rounds.div_ceil(3) {
        quiet_floor.add_round(after_silence(|| unix.call())?);
        for contender in contenders.iter().cycle().skip(round).take(contenders.len()) {
            let mut figures = contender.time_calls(WORKERS)?;
            ensure!(figures.contains_key("single"), "{} made no call", contender.label);
            for (key, values) in
                MEASUREMENTS.iter().filter_map(|(key, ..)| Some((*key, figures.remove(*key)?)))
            {
                found.entry((key, contender.key)).or_default().add_round(values);
            }
        }
    }
    for (key, what, unit) in MEASUREMENTS {
        for contender in &contenders {
            let Some(samples) = found.get(&(key, contender.key)) else { continue };
            report.row(&format!("{}, {what}", contender.label), unit, samples);
            if let Some(&(.., bound)) = RATIOS.iter().find(|it| (it.0, it.1) == (key, contender.key)) {
                let ratio = found[&(key, "kaon")].ratio_to(samples);
                report.ratio_target(&format!("Python, {what} / {}", contender.label), ratio, bound);
            }
        }
    }
    let kaon = |key| &found[&(key, "kaon")];
    for (other, label, most) in [("kaon", "a plain call", 1.1), ("charm", "Charm4py", 1.0 / 3.0)] {
        if let Some((actor, other)) = found.get(&("single", "kaon-actor")).zip(found.get(&("single", other)))
        {
            report.ratio_target(
                &format!("Python, one actor call / {label}"),
                actor.ratio_to(other),
                Bound::AtMost(most),
            );
        }
    }
    let fastest_peer = ["charm", "ray-graph"]
        .iter()
        .filter_map(|peer| Some(found.get(&("single", peer))?.percentile(50.0)))
        .min();
    if let Some(median) = fastest_peer {
        let tail = kaon("single").percentile(99.0) as f64 / median as f64;
        report.target(
            "Python, one call, p99 / the fastest peer's p50",
            Unit::Ratio,
            tail,
            Bound::AtMost(1.0),
        );
    }
    report.ratio_target(
        "Python, after silence / the floor",
        kaon("silence").ratio_to(&quiet_floor),
        Bound::AtMost(1.5),
    );
    for (key, what, unit, bound) in [
        ("short", "map of 10 µs, time in the function", Unit::Millionths, Bound::AtLeast(90e4)),
        ("map", "map of 100 µs, time in the function", Unit::Millionths, Bound::AtLeast(85e4)),
        ("cold", "start to first result", Unit::Nanoseconds, Bound::AtMost(150e6)),
    ] {
        report.estimate_target(&format!("Python, {what}"), unit, kaon(key).median(), bound);
    }
    Ok(())
}
