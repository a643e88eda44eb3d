//! Threads that own their cores.

use std::fs;
use std::time::Duration;

use kaon_runtime::cores::CpuList;
use kaon_testbed::{Cluster, Fleet, children_of, wait_until};

use crate::harness::{KAON, Runnable};

/// The cpu time of a process's threads.
fn cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
}

#[test]
fn daemons_that_own_cores_run_tasks_and_then_sleep_through_heartbeats() {
    const WATCHED: Duration = Duration::from_secs(3);
    let [first, second, ..] = CpuList::allowed().unwrap().0[..] else {
        return kaon_testbed::skip("two cpus");
    };
    let mut cluster = Cluster::start(KAON, &["--cores", &format!("{first},{second}")]);
    cluster.add_agent("a", &["--cores", &first.to_string()]);
    let ran = cluster.kaon(&["run", "--count", "200", "--", "echo", "{index}"]).finish().exits(0);
    assert_eq!(ran.numbers(), Vec::from_iter(0..200));

    // To poll after each of their heartbeats would take a third of a core.
    let _fleet = Fleet::join(cluster.load_access(), 500, 1);
    let agent = cluster.agents["a"].pid();
    let pids = [vec![cluster.master.pid(), agent], children_of(agent)].concat();
    let used = || pids.iter().map(|&pid| cpu_time(pid)).sum::<Duration>();
    wait_until("the daemons to sleep", || {
        let before = used();
        std::thread::sleep(WATCHED);
        used().saturating_sub(before) < WATCHED / 10
    });
}
