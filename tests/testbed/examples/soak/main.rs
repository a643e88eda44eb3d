//! Every kind of work at once on one cluster, under faults, and then a search for leaks. It needs root and busybox.
//!
//! `cargo run --package kaon-testbed --example soak -- --kaon target/release/kaon --minutes 20`
//!
//! The time is cut into rounds, and the cluster comes to rest after each. The first is the warm-up, in which the
//! master restarts. What the daemons hold after it is the measure for the others. A violation is a panic.

mod calls;
mod commands;
mod faults;
mod footprint;
mod framework;
mod services;
mod soak_cluster;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use bpaf::Bpaf;
use fastrand::Rng;
use kaon_testbed::Cluster;

use crate::footprint::Footprint;
use crate::soak_cluster::{STEADY, SoakCluster, UNRELIABLE};

const ROUNDS: u32 = 5;

/// Does one batch of work and checks it, within a bounded time. Returns how many tasks that was.
type Workload = fn(&SoakCluster, &mut Rng) -> u64;

const WORKLOADS: [(&str, Workload); 7] = [
    ("attached", commands::attached),
    ("submitted", commands::submitted),
    ("containers", commands::contained),
    ("abandoned", commands::abandoned),
    ("calls", calls::batch),
    ("instances", services::start_and_remove),
    ("mesos", framework::subscribe_and_launch),
];

/// Runs every kind of work under faults, and looks for leaks
#[derive(Bpaf)]
#[bpaf(options)]
struct Options {
    /// The binary to test
    #[bpaf(argument("PATH"))]
    kaon: PathBuf,
    /// How long to work, without the rests
    #[bpaf(argument("N"), fallback(20), display_fallback, guard(|&it| it > 0, "it must be at least 1"))]
    minutes: u32,
    /// Picks the faults and the work, though not how they interleave
    #[bpaf(argument("N"), fallback(1), display_fallback)]
    seed: u64,
}

fn main() {
    if std::env::args().any(|word| word == calls::EXECUTOR_FLAG) {
        return calls::serve();
    }
    let Options { kaon, minutes, seed } = options().run();
    assert!(rustix::process::geteuid().is_root(), "containers need root");
    let (mut cluster, soak_cluster) = soak_cluster::start(&kaon);
    let (mut rng, round_time) = (Rng::with_seed(seed), Duration::from_secs(60) * minutes / ROUNDS);
    let mut trees = vec![footprint::tree_of(&cluster.agents[STEADY])];
    let mut first = None;
    for round in 1..=ROUNDS {
        println!("round {round} of {ROUNDS}");
        trees.push(soak_cluster::start_frail(&mut cluster));
        work(&mut cluster, &soak_cluster, &mut rng, &mut trees, round_time, round == 1);
        faults::stop(&mut cluster, UNRELIABLE);
        let now = Footprint::at_rest(&cluster, &trees, first.as_ref());
        println!("{now}");
        let first = first.get_or_insert_with(|| now.clone());
        let leaks = now.beyond(first);
        assert!(round < ROUNDS || leaks.is_empty(), "leaked: {}", leaks.join("; "));
    }
    faults::stop(&mut cluster, STEADY);
    assert_eq!(footprint::cgroups_in(&trees), 0, "cgroups have outlived their agents");
    println!("no work was lost, and nothing leaked");
}

/// One round. It ends early when a workload fails.
fn work(
    cluster: &mut Cluster,
    soak_cluster: &SoakCluster,
    rng: &mut Rng,
    trees: &mut Vec<String>,
    time: Duration,
    restarts_master: bool,
) {
    let (deadline, has_failed) = (Instant::now() + time, AtomicBool::new(false));
    let goes_on = || Instant::now() < deadline && !has_failed.load(Ordering::Relaxed);
    thread::scope(|scope| {
        let workers = WORKLOADS.map(|(name, workload)| {
            let mut rng = rng.fork();
            let repeat = move || {
                let mut tasks = 0;
                while goes_on() {
                    tasks += workload(soak_cluster, &mut rng);
                    thread::sleep(Duration::from_millis(rng.u64(200..1500)));
                }
                format!("{tasks} {name}")
            };
            thread::Builder::new().name(name.into()).spawn_scoped(scope, repeat).expect("a thread starts")
        });
        if restarts_master {
            thread::sleep(time / 8);
            soak_cluster.restart_master(cluster);
        }
        let mut faults = 0;
        while goes_on() {
            faults::inflict(cluster, rng, trees);
            faults += 1;
            thread::sleep(Duration::from_millis(rng.u64(2000..8000)));
            has_failed.store(workers.iter().any(|worker| worker.is_finished()), Ordering::Relaxed);
        }
        let done = workers.map(|worker| worker.join().expect("work keeps succeeding"));
        println!("  {}; {faults} faults in agents", done.join(", "));
    });
}
