//! Hosts that forbid io_uring. `./test` also runs all the other tests on epoll.

use std::fs;
use std::process::Command;

use kaon_testbed::{Cluster, Fleet, Process, Scraper, forbid};

use crate::harness::{KAON, Runnable, Scratch, kaon, local};

const URING: [i64; 3] = [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];

/// A master of two shards, once it serves.
fn master(mut kaon: Command, scratch: &Scratch) -> Process {
    kaon.args("master --listen 127.0.0.1:0 --http 127.0.0.1:0 --shards 2 --state-dir".split(' '));
    let master = Process::spawn(kaon.arg(scratch.path("state")));
    master.wait_for_log("master is serving");
    master
}

fn has_ring(process: &Process) -> bool {
    has_descriptor(process, "anon_inode:[io_uring]")
}

fn has_descriptor(process: &Process, kind: &str) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap().flatten();
    descriptors.filter_map(|fd| fs::read_link(fd.path()).ok()).any(|it| it.ends_with(kind))
}

#[test]
fn tasks_run_under_a_filter_against_any_part_of_io_uring() {
    for errno in [libc::EPERM, libc::ENOSYS] {
        for syscalls in [&URING[..], &URING[1..2], &URING[2..]] {
            let mut run = local("--count 20", &["echo", "{index}"]);
            forbid(run.env_remove("KAON_IO"), syscalls, errno);
            let ran = run.finish().exits(0);
            assert_eq!((ran.numbers(), &*ran.stderr), (Vec::from_iter(0..20), ""));
        }
    }
}

#[test]
fn a_daemon_says_once_why_it_runs_on_epoll() {
    let mut filtered = kaon(&[]);
    forbid(&mut filtered, &URING, libc::EPERM);
    let mut limited = Command::new("prlimit");
    limited.args(["--memlock=65536", KAON]);
    for (mut kaon, why) in [(filtered, "Operation not permitted"), (limited, "the limit is 64 KiB")] {
        kaon.env_remove("KAON_IO");
        let scratch = Scratch::new();
        let master = master(kaon, &scratch);
        let log = master.log();
        let lines = Vec::from_iter(log.lines().filter(|line| line.contains("epoll")));
        assert!(matches!(lines[..], [line] if line.contains(why)), "{log}");
    }
}

#[test]
fn io_uring_is_the_default_and_either_can_be_forced() {
    if let Err(why) = kaon_runtime::probe_uring() {
        return kaon_testbed::skip(&format!("io_uring ({why})"));
    }
    for (choice, is_uring) in [("", true), ("uring", true), ("epoll", false)] {
        let (mut kaon, scratch) = (kaon(&[]), Scratch::new());
        kaon.env("KAON_IO", choice);
        assert_eq!(has_ring(&master(kaon, &scratch)), is_uring, "{choice}");
    }
}

#[test]
fn a_shard_with_many_connections_stays_on_its_ring() {
    if let Err(why) = kaon_runtime::probe_uring() {
        return kaon_testbed::skip(&format!("io_uring ({why})"));
    }
    let cluster = Cluster::start_with_env(KAON, &["KAON_IO="]);
    let scraper = || Scraper::new(&cluster.http(), &cluster.load_access().token);
    let (mut client, mut early) = (cluster.client(), scraper());
    assert_eq!(early.get("/metrics").0, 200);
    // A larger host's master has more shards, and every agent dials the first.
    let fleet = Fleet::join(cluster.load_access(), 300, 1);
    cluster.kaon(&["run", "--count", "1000", "--", "true"]).finish().exits(0);
    assert_eq!((client.agents().unwrap().len(), fleet.joins()), (300, 300));
    assert_eq!((early.get("/metrics").0, scraper().get("/metrics").0), (200, 200));
    assert!(has_ring(&cluster.master) && !has_descriptor(&cluster.master, "anon_inode:[eventpoll]"));
}

#[test]
fn a_back_end_that_cant_be_had_is_refused_with_the_hint() {
    let mut forced = local("", &["true"]);
    forbid(forced.env("KAON_IO", "uring"), &URING, libc::EPERM);
    forced.finish().exits(125).says("Operation not permitted").says("unset KAON_IO");
    local("", &["true"]).env("KAON_IO", "kqueue").finish().exits(125).says("give uring or epoll");
}
