//! Values that stay on the cluster, calls that depend on them, and the joblib and Dask libraries on top.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Context, Result, ensure};
use kaon_client::executor::{Executor, ValuesAnswer};
use kaon_client::{CallOptions, Job};
use kaon_runtime::tls::{self, TlsIdentity};
use kaon_stats::Samples;
use kaon_testbed::Cluster;
use rustls::{ServerConnection, StreamOwned};

use crate::Settings;
use crate::measure::{Subject, interleave, time};
use crate::peers::Peer;
use crate::report::{BenchmarkReport, Bound, Unit};

/// The argument that makes this program an executor, which makes a large value or reads one.
pub const VALUE_EXECUTOR: &str = "--value-executor";

const WORKERS: usize = 2;
const TRANSFER_BYTES: usize = 1_000_000_000;

/// A key in the script's output, its label, its unit, and how many times as fast as the first peer kaon should be.
type Measurement = (&'static str, &'static str, Unit, Option<f64>);
/// By the keys of a measurement and of a contender.
type Found = BTreeMap<(String, &'static str), Samples>;

const VALUES: [Measurement; 11] = [
    ("tree", "32 arrays of 8 MB, added in a tree", Unit::Nanoseconds, Some(2.0)),
    ("shuffle", "a shuffle of 16 × 16 pieces, 512 MB", Unit::Nanoseconds, Some(2.0)),
    ("client", "the client's growth during those", Unit::Bytes, None),
    ("array", "100 MB there and back", Unit::Nanoseconds, Some(1.0)),
    ("copy", "a plain copy of 100 MB", Unit::Nanoseconds, None),
    ("reads", "1,000 calls on one array of 200 MB", Unit::Nanoseconds, Some(10.0)),
    ("chain", "a link in a chain", Unit::Nanoseconds, None),
    ("stencil", "the shortest call that keeps a stencil half busy", Unit::Nanoseconds, None),
    ("graph", "a graph of 1,000,000 calls", Unit::Nanoseconds, None),
    ("small graph", "a graph of 100,000 calls", Unit::Nanoseconds, None),
    ("graph bytes", "the client's memory for each waiting call", Unit::Bytes, None),
];

pub fn values(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let peers = [("Ray", "ray", "ray"), ("Dask's distributed", "dask", "distributed")];
    let Some(found) = compare("values", "numpy", &peers, &VALUES, settings, report)? else { return Ok(()) };
    let kaon = |key: &str| &found[&(key.to_owned(), "kaon")];
    for (key, limit) in [("client", 2e6), ("chain", 20e3), ("stencil", 50e3), ("graph bytes", 500.0)] {
        let (_, what, unit, _) = VALUES.iter().find(|it| it.0 == key).context("it is not measured")?;
        report.estimate_target(what, *unit, kaon(key).median(), Bound::AtMost(limit));
    }
    report.ratio_target(
        "100 MB there and back / a plain copy",
        kaon("array").ratio_to(kaon("copy")),
        Bound::AtMost(4.0),
    );
    report.ratio_target(
        "ten times the calls",
        kaon("graph").ratio_to(kaon("small graph")),
        Bound::AtMost(12.0),
    );
    Ok(())
}

pub fn joblib(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let measurements = [
        ("tiny", "100,000 tiny tasks", Unit::Nanoseconds, Some(2.0)),
        ("search", "a grid search of 200 small fits", Unit::Nanoseconds, Some(1.0)),
    ];
    compare("joblib", "sklearn", &[("loky", "loky", "joblib")], &measurements, settings, report).map(drop)
}

pub fn dask(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let measurements = [
        ("reduction", "the sum of an array of 10,000 chunks", Unit::Nanoseconds, Some(5.0)),
        ("groupby", "a groupby over 10,000 partitions", Unit::Nanoseconds, Some(5.0)),
    ];
    let peers = [("Dask's distributed", "dask", "distributed")];
    compare("dask", "dask.dataframe", &peers, &measurements, settings, report).map(drop)
}

/// Runs a suite of the script on kaon and on each peer by turns. Gives nothing without kaon, or without `library`.
fn compare(
    suite: &str,
    library: &str,
    peers: &[(&'static str, &'static str, &str)],
    measurements: &[Measurement],
    settings: &Settings,
    report: &mut BenchmarkReport,
) -> Result<Option<Found>> {
    let mut find = |peer| Peer::find(peer, &settings.python, &mut report.notes);
    let Some((kaon, _)) = find(("kaon", "kaon", "kaon")).zip(find(("All of it", "kaon", library))) else {
        return Ok(None);
    };
    let mut contenders = vec![kaon];
    contenders.extend(peers.iter().filter(|_| !settings.no_peers).filter_map(|&peer| find(peer)));
    let mut found = Found::new();
    for round in 0..settings.rounds.div_ceil(3) {
        for contender in contenders.iter().cycle().skip(round).take(contenders.len()) {
            for (key, values) in contender.time_values(WORKERS, suite)? {
                found.entry((key, contender.key)).or_default().add_round(values);
            }
        }
    }
    for &(key, what, unit, least_speedup) in measurements {
        for contender in &contenders {
            let Some(samples) = found.get(&(key.to_owned(), contender.key)) else { continue };
            report.row(&format!("{}, {what}", contender.label), unit, samples);
            if let Some(least) = least_speedup.filter(|_| contender.key == peers[0].1) {
                let speedup = samples.ratio_to(&found[&(key.to_owned(), "kaon")]);
                report.ratio_target(
                    &format!("{what}: {} / kaon", contender.label),
                    speedup,
                    Bound::AtLeast(least),
                );
            }
        }
    }
    Ok(Some(found))
}

pub fn transfer(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    for name in ["a", "b"] {
        cluster.add_agent(name, &["--cpus", "1", "--label", &format!("side={name}")]);
    }
    let pool = cluster.client().into_pool(&Job::new([std::env::current_exe()?, VALUE_EXECUTOR.into()]))?;
    let on = |side| CallOptions::default().with("on", side).map(|options| pool.options(options));
    let (maker, reader) = (on("side=a")?, on("side=b")?);
    let once = || {
        let value = maker.submit([], &[])?;
        value.wait_timeout(std::time::Duration::MAX);
        let took = time(|| Ok(reader.submit("size", &[&value])?.get().map(drop)?))?;
        ensure!(*reader.submit("check", &[&value])?.get()? == [1], "the value has changed on its way");
        Ok(vec![took])
    };
    once()?;
    let source = vec![7; TRANSFER_BYTES];
    let subjects = vec![
        Subject::new("kaon, 1 GB from one agent to another", once),
        Subject::timed("floor, a bare TLS stream that keeps nothing", 1, || stream_over_tls(&source)),
    ];
    let found = interleave(settings.rounds, subjects, report)?;
    report.ratio_target("the rate / the floor's", found[1].1.ratio_to(&found[0].1), Bound::AtLeast(0.7));
    Ok(())
}

pub fn serve_values() -> Result<()> {
    let mut executor = Executor::connect()?;
    let piece = Vec::from_iter((0..1_000_000u32).map(|at| (at % 251) as u8));
    while let Some(input) = executor.next_call()? {
        if let [value] = &executor.take_arguments()[..] {
            let is_right = input != b"check" || value.chunks(piece.len()).all(|it| it == piece);
            executor.answer(Ok(&[(is_right && value.len() == TRANSFER_BYTES).into()]))?;
        } else {
            let parts = vec![&piece[..]; TRANSFER_BYTES / piece.len()];
            executor.answer_values(ValuesAnswer { values: &[&parts], ..ValuesAnswer::default() })?;
        }
    }
    Ok(())
}

/// From one thread to another, with kaon's own cipher.
fn stream_over_tls(source: &[u8]) -> Result<()> {
    let (identity, listener) = (TlsIdentity::generate(), TcpListener::bind("127.0.0.1:0")?);
    let dialed = TcpStream::connect(listener.local_addr()?)?;
    let mut receiver = StreamOwned::new(tls::connect(&identity.certificate)?, dialed);
    let mut sender = StreamOwned::new(ServerConnection::new(identity.server()?)?, listener.accept()?.0);
    std::thread::scope(|scope| {
        let sent = scope.spawn(|| sender.write_all(source).and_then(|()| sender.flush()));
        let mut buffer = vec![0; 100_000];
        (0..source.len() / buffer.len()).try_for_each(|_| receiver.read_exact(&mut buffer))?;
        Ok(sent.join().expect("it does not panic")?)
    })
}
