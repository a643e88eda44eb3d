//! What revocable tasks cost the service whose reservation they run in.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kaon_stats::Samples;
use kaon_testbed::{Cluster, Process, children_of, wait_until};
use serde_json::Value;

use crate::Settings;
use crate::measure::time;
use crate::report::{BenchmarkReport, Bound, Unit};

/// The argument that makes this program the service.
pub const SERVER: &str = "server";
const REQUESTS: usize = 1000;
const PAUSE: Duration = Duration::from_millis(1);
/// What one request makes it read: about 100 µs of work.
const WORK_WORDS: usize = 1 << 16;

/// Answers each 64 bytes with 64, on one connection after another.
pub fn serve() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, std::env::var("PORT0")?.parse()?))?;
    let (table, mut message) = (Vec::from_iter(0..WORK_WORDS as u64), [0; 64]);
    for mut stream in listener.incoming().flatten() {
        stream.set_nodelay(true)?;
        while stream.read_exact(&mut message).is_ok() {
            message[0] = std::hint::black_box(&table)
                .iter()
                .fold(0u64, |hash, word| (hash ^ word).wrapping_mul(31)) as u8;
            stream.write_all(&message)?;
        }
    }
    Ok(())
}

pub fn tail(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    cluster.add_agent("a", &[]);
    let agent = cluster.client().agents()?.remove(0);
    if !agent.isolation.is_some_and(|it| it.limits) {
        report.notes.push("skipped: it needs cgroups".into());
        return Ok(());
    }
    let mut start = cluster.kaon(&["service", "start", "s", "--ports", "1", "--wait", "--json", "--cpus"]);
    let started = start
        .args([&agent.resources.milli_cpus.to_string(), "--"])
        .arg(std::env::current_exe()?)
        .arg(SERVER)
        .output()?;
    let port = serde_json::from_slice::<Value>(&started.stdout)?["members"][0]["ports"][0].as_u64();
    let mut stream =
        TcpStream::connect((Ipv4Addr::LOCALHOST, port.context("the service didn't start")? as u16))?;
    stream.set_nodelay(true)?;
    let launchers = children_of(cluster.agents["a"].pid());
    let is_flooded = || launchers.iter().flat_map(|&pid| children_of(pid)).count() > 1;

    let floods: [(&str, &[&str]); 4] = [
        ("alone", &[]),
        ("beside a flood of /bin/true", &["/bin/true"]),
        ("beside a flood of busy tasks", &["sh", "-c", "n=0; while [ $n -lt 50000 ]; do n=$((n + 1)); done"]),
        // No scheduler has a part in it.
        (
            "beside the floor, a bare spawn loop at idle priority",
            &["sh", "-c", "while :; do /bin/true; done"],
        ),
    ];
    let (mut all, mut tails) = ([(); 4].map(|()| Samples::default()), [(); 4].map(|()| Samples::default()));
    for at in (0..settings.rounds).flat_map(|round| (round..round + 4).map(|at| at % 4)) {
        let mut run = cluster.kaon(&["run", "--revocable", "--cpus", "0.25", "--count", "1000000000", "--"]);
        let mut flood = (at > 0).then(|| Process::spawn(run.args(floods[at].1)));
        wait_until("the flood to start or to end", || is_flooded() == flood.is_some());
        std::thread::sleep(Duration::from_millis(200));
        let mut request = |_| {
            std::thread::sleep(PAUSE);
            time(|| Ok(stream.write_all(&[0; 64]).and_then(|()| stream.read_exact(&mut [0; 64]))?))
        };
        let mut times = (0..REQUESTS).map(&mut request).collect::<Result<Vec<_>>>()?;
        ensure!(flood.as_mut().is_none_or(|flood| flood.status().is_none()), "the flood has ended");
        times.sort_unstable();
        tails[at].add_round(vec![times[REQUESTS * 99 / 100]]);
        all[at].add_round(times);
    }
    floods.iter().zip(&all).for_each(|((label, _), samples)| report.row(label, Unit::Nanoseconds, samples));
    for ((label, _), tail) in floods.iter().zip(&tails).take(3).skip(1) {
        report.ratio_target(&format!("p99 {label} / alone"), tail.ratio_to(&tails[0]), Bound::AtMost(1.2));
    }
    report.notes.push(format!("p99 beside the floor / alone: {:.3}×", tails[3].ratio_to(&tails[0]).value));
    Ok(())
}
