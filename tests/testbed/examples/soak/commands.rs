//! Commands: attached, submitted, in containers, and left behind by their client.

use std::fs;
use std::time::Duration;

use fastrand::Rng;
use kaon_testbed::wait_until;
use serde_json::Value;

use crate::faults;
use crate::soak_cluster::{IMAGE, Running, SoakCluster};

/// Revocable tasks are left out: on a busy host they may rightly never get a cpu.
pub fn attached(soak_cluster: &SoakCluster, rng: &mut Rng) -> u64 {
    let flags = pick(rng, &["", "--direct", "--keep-order", "--mem 32MiB", "--ports 1"]);
    let count = rng.u64(1..60);
    run(soak_cluster, rng, flags, count)
}

pub fn contained(soak_cluster: &SoakCluster, rng: &mut Rng) -> u64 {
    let flags = format!("--image {IMAGE} {}", pick(rng, &["", "--direct", "--mem 32MiB"]));
    let count = rng.u64(1..10);
    run(soak_cluster, rng, &flags, count)
}

pub fn submitted(soak_cluster: &SoakCluster, rng: &mut Rng) -> u64 {
    let count = rng.u64(1..60);
    let job = {
        let _master = soak_cluster.keep_master();
        Running::start(soak_cluster.kaon(&format!("submit {}", tasks(count))).arg(script(rng))).succeeds()[0]
            ["job"]
            .take()
    };
    std::thread::sleep(Duration::from_millis(rng.u64(..500)));
    // Until a job is forgotten, the master rightly keeps it.
    let [_, results, _] =
        ["wait", "results", "forget"].map(|verb| soak_cluster.ask(&format!("{verb} {job} --json")));
    check(&results, count)
}

/// Kills a client whose tasks run, and sees them end.
pub fn abandoned(soak_cluster: &SoakCluster, rng: &mut Rng) -> u64 {
    let _master = soak_cluster.keep_master();
    let flags = pick(rng, &["", "--direct", "--mem 32MiB", &format!("--image {IMAGE}")]).to_owned();
    let seconds = format!("600.{}{}", std::process::id(), rng.u32(..));
    let client = Running::start(
        &mut soak_cluster.kaon(&format!("run --cpus 0.25 --count 2 {flags} -- sleep {seconds}")),
    );
    let is_running = || {
        let processes = fs::read_dir("/proc").expect("it is mounted").flatten();
        let mut lines = processes.filter_map(|process| fs::read(process.path().join("cmdline")).ok());
        // The search is expensive, so it is not repeated at once.
        std::thread::sleep(Duration::from_millis(100));
        lines.any(|line| line == format!("sleep\0{seconds}\0").as_bytes())
    };
    wait_until("a task to start", is_running);
    drop(client);
    wait_until("a dead client's tasks to end", || !is_running());
    2
}

fn run(soak_cluster: &SoakCluster, rng: &mut Rng, flags: &str, count: u64) -> u64 {
    let _master = soak_cluster.keep_master();
    let client = Running::start(soak_cluster.kaon(&format!("run {flags} {}", tasks(count))).arg(script(rng)));
    if rng.u8(..10) == 0 {
        std::thread::sleep(Duration::from_millis(rng.u64(..50)));
        faults::pause(client.process.pid(), Duration::from_millis(rng.u64(..2000)));
    }
    check(&client.succeeds(), count)
}

fn tasks(count: u64) -> String {
    format!("--json --cpus 0.25 --count {count} --shell --")
}

/// One that prints its index. Some last long enough to be moved into a cgroup and measured.
fn script(rng: &mut Rng) -> &'static str {
    pick(rng, &["echo {index}", "echo {index}; sleep 0.3", "echo {index}; seq 2000 >&2; sleep 600 &"])
}

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

/// Each task has one result, with its own output.
fn check(results: &[Value], count: u64) -> u64 {
    for result in results {
        let is_right = result["state"] == "succeeded" && result["stdout"] == format!("{}\n", result["index"]);
        assert!(is_right, "{:.500}", result.to_string());
    }
    let mut indexes = Vec::from_iter(results.iter().filter_map(|result| result["index"].as_u64()));
    indexes.sort_unstable();
    assert_eq!(indexes, Vec::from_iter(0..count), "results are missing or doubled");
    count
}
