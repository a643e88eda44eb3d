//! Old kernels, as seccomp filters imitate them. `tests/vm` repeats these where `clone3` is used.

use std::fs;

use kaon_client::AgentState;
use kaon_testbed::images::{Image, Layer};
use kaon_testbed::{Cluster, Process, children_of, forbid, wait_until};
use libc::{ENOSYS, EPERM};

use crate::harness::*;

/// Every call from Linux 5.1 on, and those that Docker keeps from all but root. glibc needs `clone3` to be missing,
/// and not denied.
fn newer_calls() -> Vec<i64> {
    let newer = (libc::SYS_pidfd_send_signal..512).filter(|&call| call != libc::SYS_clone3);
    newer
        .chain([libc::SYS_unshare, libc::SYS_setns, libc::SYS_perf_event_open, libc::SYS_set_mempolicy])
        .collect()
}

/// An agent under a filter, which has inherited the descriptor 7.
fn filtered_agent(cluster: &Cluster, calls: &[i64], errno: i32) -> Process {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", r#"exec "$@" 7</dev/null"#, "-", KAON]);
    command
        .args("agent --name a --cpus 80 --listen 127.0.0.1:0 --state-dir".split(' '))
        .arg(cluster.state_dir());
    forbid(command.env("KAON_ACCESS", cluster.access()).env_remove("KAON_IO"), calls, errno);
    forbid(&mut command, &[libc::SYS_clone3], ENOSYS);
    let agent = Process::spawn(&mut command);
    cluster.wait_for_agent("a", AgentState::Up);
    agent
}

#[test]
fn without_newer_calls_tasks_run_get_no_foreign_descriptor_and_leave_no_process() {
    for errno in [ENOSYS, EPERM] {
        let (cluster, sleep) = (cluster(&[]), Sleep::new());
        let _agent = filtered_agent(&cluster, &newer_calls(), errno);
        let _others = on(&cluster, "--count 70 --shell", &[&sleep.to_string()]).start();
        sleep.wait_for(70);
        for flags in ["", "--pids 10"] {
            // The last descriptor belongs to the command that lists them.
            assert_eq!(
                on(&cluster, flags, &["ls", "/proc/self/fd"]).finish().exits(0).numbers(),
                [0, 1, 2, 3]
            );
        }
        let orphan = Sleep::new();
        let ran =
            on(&cluster, "--count 50 --shell", &[&format!("setsid {orphan} & echo {{index}}")]).finish();
        assert_eq!(ran.exits(0).numbers(), Vec::from_iter(0..50));
        orphan.wait_for(0);
    }
}

#[test]
fn without_newer_calls_limits_hold_and_health_checks_run() {
    if lacks_root() {
        return;
    }
    for errno in [ENOSYS, EPERM] {
        let cluster = cluster(&[]);
        let agent = filtered_agent(&cluster, &newer_calls(), errno);
        let hog = ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"];
        on(&cluster, "--mem 32MiB", &hog).finish().exits(137).says("memory limit");
        about(&cluster, "service start web --health-command true --health-interval 20ms -- sleep 600")
            .exits(0);
        let inits = || children_of(agent.pid()).into_iter().flat_map(children_of);
        let holds_nothing = |pid| fs::read_dir(format!("/proc/{pid}/fd")).is_ok_and(|it| it.count() == 0);
        wait_until("the init to close its descriptors", || {
            inits().any(|pid| holds_nothing(pid) && !children_of(pid).is_empty())
        });
    }
}

#[test]
fn containers_do_without_close_range_and_name_a_call_that_they_need() {
    let Some(base) = Layer::busybox().filter(|_| !lacks_root()) else { return };
    let cluster = cluster(&[]);
    import(&cluster, &Image::new().layer(base), APP);
    let list = || on(&cluster, &format!("--image {APP}"), &["ls", "/proc/self/fd"]).finish();
    for (call, errno, name) in [
        (libc::SYS_mount_setattr, ENOSYS, "mount_setattr"),
        (libc::SYS_pidfd_open, EPERM, "pidfd_open"),
        (libc::SYS_close_range, EPERM, ""),
    ] {
        let mut agent = filtered_agent(&cluster, &[call], errno);
        if name.is_empty() {
            assert_eq!(list().exits(0).numbers(), [0, 1, 2, 3]);
        } else {
            agent.wait_for_log(&format!("can't run containers: {name} fails"));
            list().exits(126).says(name).says("seccomp");
        }
        agent.signal(rustix::process::Signal::TERM);
        agent.wait();
        kaon_testbed::wait_until("it to leave", || cluster.client().agents().unwrap().is_empty());
    }
}

#[test]
fn commands_are_measured_without_newer_calls() {
    let mut bench = kaon(&["bench", "--runs", "3", "--json", "true"]);
    forbid(bench.env_remove("KAON_IO"), &newer_calls(), EPERM);
    assert_eq!(bench.finish().exits(0).json()[0]["results"][0]["times"].as_array().unwrap().len(), 3);
}

#[test]
fn a_filter_that_denies_clone3_is_named_unless_the_c_library_does_without() {
    for mut command in [local("", &["true"]), kaon(&["master", "--state-dir", "/proc/absent"])] {
        forbid(&mut command, &[libc::SYS_clone3], EPERM);
        let ran = command.finish();
        // With an older C library the task runs, and the master gets as far as its directory.
        if ran.code != Some(0) && !ran.stderr.contains("/proc/absent") {
            ran.exits(125).says("answers clone3 with EPERM").says("ENOSYS");
        }
    }
}
