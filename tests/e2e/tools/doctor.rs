//! `kaon doctor`, on this host and on real clusters.

use std::process::Command;

use kaon_client::AgentState;
use rustix::process::Signal;

use crate::harness::*;

/// A check's level, message and hint, on one line.
#[track_caller]
fn finding(ran: &Ran, check: &str) -> String {
    let found = ran.json().into_iter().find(|finding| finding["check"] == check).unwrap();
    assert_eq!(found["cure"].is_null(), found["level"] == "ok", "{found}");
    ["level", "message", "cure"].map(|key| found[key].as_str().unwrap_or_default()).join(" | ")
}

#[track_caller]
fn finds(doctor: &mut Command, code: i32, check: &str, level: &str, text: &str) {
    let found = finding(&doctor.args(["doctor", "--json"]).finish().exits(code), check);
    assert!(found.starts_with(level) && found.contains(text), "{found}");
}

#[test]
fn a_host_with_nothing_set_up_is_fit_and_every_check_is_printed() {
    let (text, json) = (kaon(&["doctor"]).finish().exits(0), kaon(&["doctor", "--json"]).finish().exits(0));
    let checks =
        "kernel io_uring memlock open_files cgroups isolated_cores governor clock_source clock_sync cluster";
    for check in checks.split(' ') {
        for part in finding(&json, check).split(" | ").chain([check]) {
            assert!(text.stdout.contains(part), "{part:?} is not in: {}", text.stdout);
        }
    }
}

#[test]
fn forbidden_io_uring_is_a_warning_unless_it_is_forced() {
    for (forced, code, level) in [("", 0, "warning"), ("uring", 1, "error")] {
        let mut doctor = kaon(&[]);
        kaon_testbed::forbid(&mut doctor, &[libc::SYS_io_uring_setup], libc::EPERM);
        finds(doctor.env("KAON_IO", forced), code, "io_uring", level, "seccomp");
    }
}

#[test]
fn a_low_limit_on_open_files_is_named_with_its_hint() {
    let mut limited = Command::new("prlimit");
    limited.args(["--nofile=256", KAON]).env_remove("KAON_ACCESS").env("XDG_STATE_HOME", "/nonexistent");
    finds(&mut limited, 0, "open_files", "warning", "ulimit -Hn");
}

#[test]
fn a_cluster_is_judged_by_its_master_and_its_agents() {
    let mut cluster = cluster(&[]);
    finds(&mut cluster.kaon(&[]), 0, "cluster", "warning", "no agent is up");
    cluster.add_agent("a", &[]);
    cluster.add_agent("b", &[]);
    finds(&mut cluster.kaon(&[]), 0, "cluster", "ok", "2 up");
    finds(kaon(&[]).env("KAON_ACCESS", cluster.agent_access()), 0, "cluster", "ok", "can only join agents");
    cluster.agents["b"].signal(Signal::KILL);
    cluster.wait_for_agent("b", AgentState::Lost);
    finds(&mut cluster.kaon(&[]), 0, "cluster", "warning", "1 up, 1 lost");
    cluster.master.signal(Signal::TERM);
    cluster.master.wait();
    finds(&mut cluster.kaon(&[]), 125, "cluster", "error", "start its master");
    let missing = kaon(&["doctor", "--json", "--access", "/nonexistent"]).finish().exits(125);
    assert!(finding(&missing, "cluster").contains("/nonexistent"));
}
