//! Function calls, from Rust and from Python.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kaon_client::{Job, Pool};
use kaon_stats::Samples;
use kaon_testbed::Cluster;

use crate::Settings;
use crate::chain::Chain;
use crate::measure::{Subject, interleave, time};
use crate::peers::Peer;
use crate::report::{BenchmarkReport, Bound, Unit};

/// The argument that makes this program an executor, which answers each call with its input.
pub const EXECUTOR: &str = "--executor";

const WORKERS: usize = 2;
const REPEATS: usize = 2000;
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
    let (unix, tcp) = (Chain::over_unix()?, Chain::over_tcp()?);
    let subjects = vec![
        Subject::timed("Rust, one call, on one host", REPEATS, || one_call(&local.0)),
        Subject::timed("floor, Unix", REPEATS, || unix.call()),
        Subject::timed("Rust, one call, over TLS", REPEATS, || one_call(&remote.0)),
        Subject::timed("floor, TCP without TLS", REPEATS, || tcp.call()),
    ];
    let found = interleave(settings.rounds, subjects, report)?;
    for ((place, pool), pair) in
        [("on one host", &local.0), ("over TLS", &remote.0)].into_iter().zip(found.chunks(2))
    {
        let (kaon, floor) = (&pair[0].1, &pair[1].1);
        report.ratio_target(
            &format!("Rust, one call {place} / the floor"),
            kaon.ratio_to(floor),
            Bound::AtMost(2.0),
        );
        let tail = kaon.percentile(99.0) as f64 / kaon.percentile(50.0) as f64;
        report.target(&format!("Rust, one call {place}, p99 / p50"), Unit::Ratio, tail, Bound::AtMost(3.0));

        let (label, mut rates) = (format!("Rust, pipelined, {place}"), Samples::default());
        for _ in 0..settings.rounds.div_ceil(3) {
            rates.add_round(vec![PIPELINED.0 * 1_000_000_000 / time(|| pipeline(pool, PIPELINED.0))?]);
        }
        report.row(&label, Unit::PerSecond, &rates);
        report.estimate_target(&label, Unit::PerSecond, rates.median(), Bound::AtLeast(1e6));
    }
    Ok(())
}

/// A key in the script's output, its label and its unit.
const MEASUREMENTS: [(&str, &str, Unit); 6] = [
    ("single", "one call", Unit::Nanoseconds),
    ("flood", "a submit each", Unit::PerSecond),
    ("map", "map, time in the function", Unit::Millionths),
    ("chunks", "map with chunksize=100, time in the function", Unit::Millionths),
    ("array", "100 MB there and back", Unit::Nanoseconds),
    ("cold", "start to first result", Unit::Nanoseconds),
];

/// A measurement, a peer, and the bound on kaon's figure over the peer's.
const RATIOS: [(&str, &str, Bound); 6] = [
    ("single", "ray", Bound::AtMost(0.1)),
    ("single", "dask", Bound::AtMost(0.1)),
    ("single", "pool", Bound::AtMost(0.5)),
    ("flood", "ray", Bound::AtLeast(30.0)),
    ("flood", "pool", Bound::AtLeast(10.0)),
    ("array", "pool", Bound::AtMost(1.0)),
];

fn python(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let Some(kaon) = Peer::kaon(&settings.python, &mut report.notes) else { return Ok(()) };
    let peers = super::peers(settings, report).into_iter().filter(Peer::takes_calls);
    let contenders: Vec<_> = [kaon].into_iter().chain(peers).collect();
    let mut found = BTreeMap::<(&str, &str), Samples>::new();
    for round in 0..settings.rounds.div_ceil(3) {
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
    let median = |key| found[&(key, "kaon")].median();
    report.estimate_target(
        "Python, map, time in the function",
        Unit::Millionths,
        median("map"),
        Bound::AtLeast(85e4),
    );
    report.estimate_target(
        "Python, start to first result",
        Unit::Nanoseconds,
        median("cold"),
        Bound::AtMost(150e6),
    );
    Ok(())
}
