//! The cluster that a run starts for itself.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use kaon_testbed::{children_of, wait_until};
use rustix::process::{Pid, Signal};

use crate::harness::*;

#[test]
fn a_thousand_echoes_need_nothing_set_up_and_leave_nothing_behind() {
    let scratch = Scratch::new();
    let mut run = local("--count 1000", &["echo", "hello", "world"]);
    run.current_dir(scratch.path(""))
        .envs(["HOME", "TMPDIR", "XDG_STATE_HOME"].map(|name| (name, scratch.path(""))));
    assert_eq!(run.finish().exits(0).stdout, "hello world\n".repeat(1000));
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 0);
    let launcher = local("--shell", &["echo $PPID"]).finish().stdout;
    assert!(!Path::new("/proc").join(launcher.trim()).exists());
}

#[test]
fn it_ends_with_its_client_however_that_ends() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let sleep = Sleep::new();
        let run = local("--shell", &[&format!("setsid {sleep} & {sleep}")]).process_group(0).start();
        sleep.wait_for(2);
        let cluster = children_of(run.process.pid())[0];
        // As a terminal does, signal the whole group.
        rustix::process::kill_process_group(Pid::from_child(&run.process.child), signal).unwrap();
        assert_eq!(run.finish().code, (signal == Signal::INT).then_some(130));
        sleep.wait_for(0);
        wait_until("the cluster to end", || {
            fs::read(format!("/proc/{cluster}/cmdline")).unwrap_or_default().is_empty()
        });
    }
}

#[test]
fn many_run_at_once_for_an_unprivileged_user() {
    const RUNS: usize = 48;
    let scratch = Scratch::new();
    sh(&format!("cp {KAON} {0}; chmod 777 {0}", scratch.file("")));
    let is_root = rustix::process::geteuid().is_root();
    // Dozens of tasks that polled, each in a session of its own, would leave the test almost no cpu.
    let gate = std::fs::File::create(scratch.path("gate")).unwrap();
    gate.lock().unwrap();
    let start = |_| {
        let mut run = Command::new("prlimit");
        let script = "echo >>in; flock --shared gate id -u";
        run.args(["--memlock=8388608", &scratch.file("kaon"), "run", "--local", "--shell", "--", script]);
        if is_root {
            run.uid(65534).gid(65534);
        }
        run.current_dir(scratch.path("")).start()
    };
    let mut runs: Vec<_> = (0..RUNS).map(start).collect();
    wait_until("all to run", || {
        runs.iter_mut().for_each(|run| assert_eq!(run.process.status(), None));
        scratch.lines("in").len() == RUNS
    });
    gate.unlock().unwrap();
    runs.into_iter().for_each(|run| assert_ne!(run.finish().exits(0).stdout, "0\n"));
}

#[test]
fn what_the_embedded_agent_cannot_run_is_refused() {
    for way in ["", "--direct", "--each-agent"] {
        local(&format!("--cpus 999 {way}"), &["true"]).finish().exits(2).says("the embedded agent has");
        local(&format!("--on rack=z {way}"), &["true"]).finish().exits(2).says("doesn't meet --on");
        local(&format!("--on rack!=z {way}"), &["true"]).finish().exits(0);
    }
    kaon(&["bench", "--local", "--on", "rack=z", "true"]).finish().exits(2).says("doesn't meet --on");
}

#[test]
fn scratch_folders_are_on_a_disk_where_the_temporary_directory_is_in_memory() {
    let kind = |path: &str| sh(&format!("stat -f -c %T {path}")).stdout;
    if kind("/var/tmp") == "tmpfs\n" {
        return kaon_testbed::skip("a /var/tmp on a disk");
    }
    let (mut cluster, scratch, in_memory) =
        (cluster(&[]), Scratch::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    cluster.add_wrapped_agent(&[&format!("TMPDIR={}", in_memory.path().display())], "a", &[]);
    scratch.create("sent");
    let stat = ["stat", "-f", "-c", "%T", "sent"];
    for mut run in [local("--send sent", &stat), on(&cluster, "--send sent", &stat)] {
        let ran = run.env("TMPDIR", in_memory.path()).current_dir(scratch.path("")).finish();
        assert_eq!(ran.exits(0).stdout, kind("/var/tmp"));
    }
    cluster.agents["a"].signal(Signal::TERM);
    cluster.agents.get_mut("a").unwrap().wait();
}
