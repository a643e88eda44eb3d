//! Oversubscription: revocable tasks in what services reserve and don't use.

use kaon_testbed::{Cluster, wait_until};

use crate::harness::*;

/// An agent that is fully reserved by one service. The service runs `later` once the file `go` exists.
fn reserved(scratch: &Scratch, later: &str) -> Option<Cluster> {
    if lacks_root() {
        return None;
    }
    let mut cluster = cluster(&[]);
    cluster.add_agent("a", &["--cpus", "1", "--mem", "256MiB"]);
    let script = format!("until [ -e {} ]; do sleep 0.5; done; {later}", scratch.file("go"));
    cluster
        .kaon(&[
            "service", "start", "web", "--cpus", "1", "--mem", "256MiB", "--wait", "--shell", "--", &script,
        ])
        .finish()
        .exits(0);
    Some(cluster)
}

#[test]
fn a_revocable_task_runs_at_idle_priority_where_no_other_can() {
    let scratch = Scratch::new();
    let Some(cluster) = reserved(&scratch, "") else { return };
    let firm = submitted(&cluster, "--cpus 0.5", &["true"]);
    for flags in ["", "--direct"] {
        let ran = on(
            &cluster,
            &format!("--revocable --cpus 0.5 --count 3 {flags}"),
            &["grep", "-c", r"kaon-tasks-.*\.idle/", "/proc/self/cgroup"],
        );
        assert_eq!({ ran }.finish().exits(0).numbers().len(), 3);
    }
    // The 41st field is the scheduling policy, and 5 is SCHED_IDLE.
    assert_eq!(
        on(&cluster, "--revocable --cpus 0.5", &["cut", "-d ", "-f41", "/proc/self/stat"]).finish().stdout,
        "5\n"
    );
    assert_eq!(status(&cluster, &firm)["state"], "waiting");
}

#[test]
fn a_rise_in_the_owners_use_evicts_and_the_task_runs_again_free_of_charge() {
    let memory = "dd if=/dev/zero bs=150M count=1 | sleep 600";
    for (later, flags) in [("while :; do :; done", "--cpus 0.95"), (memory, "--cpus 0.1 --mem 128MiB")] {
        let (scratch, sleep) = (Scratch::new(), Sleep::new());
        let Some(cluster) = reserved(&scratch, later) else { return };
        let script = format!("test -e {} || exec {sleep}", scratch.file("go"));
        let running = on(&cluster, &format!("--revocable --json --shell {flags}"), &[&script]).start();
        sleep.wait_for(1);
        scratch.create("go");
        sleep.wait_for(0);
        about(&cluster, "service stop web").exits(0);
        assert_eq!(running.finish().exits(0).column("attempts"), [2]);
    }
}

#[test]
fn a_revocable_task_gives_way_at_once_to_any_other() {
    let (cluster, sleep) = (cluster(&[1]), Sleep::new());
    let job = submitted(&cluster, "--revocable --shell", &[&format!("echo $KAON_ATTEMPT; exec {sleep}")]);
    for attempt in 2..=6 {
        sleep.wait_for(1);
        let firm = Sleep::new();
        let running = on(&cluster, "--shell", &[&format!("exec {firm}")]).start();
        firm.wait_for(1);
        sleep.wait_for(0);
        drop(running);
        wait_until("another attempt", || {
            about(&cluster, &format!("logs {job} 0")).stdout.trim() == attempt.to_string()
        });
    }
}
