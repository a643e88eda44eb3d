//! The master's files: old, damaged, and on a disk that fills.

use std::fs::{self, File};
use std::path::Path;

use kaon_testbed::{Cluster, wait_until};
use rustix::process::Signal;

use crate::harness::*;

const SEGMENT: &str = "output/00000001.out";

/// A cluster with the finished job 1, whose master has been ended so.
fn stopped_after_a_job(signal: Signal) -> Cluster {
    let mut cluster = cluster(&[1]);
    submitted(&cluster, "--count 20 --name needle", &["echo", "{index}"]);
    about(&cluster, "wait 1").exits(0);
    // Later commits, so that the job's are old ones.
    submitted(&cluster, "", &["true"]);
    about(&cluster, "wait last").exits(0);
    cluster.master.signal(signal);
    cluster.master.wait();
    cluster
}

fn cut(path: &Path, bytes: u64) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() - bytes).unwrap();
}

fn refusal(cluster: &Cluster) -> Ran {
    kaon(&[
        "master",
        "--listen",
        "127.0.0.1:0",
        "--http",
        "127.0.0.1:0",
        "--state-dir",
        cluster.state_dir().to_str().unwrap(),
    ])
    .finish()
    .exits(2)
}

#[test]
fn files_that_have_lost_their_ends_are_recovered() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut cluster = stopped_after_a_job(signal);
        ["jobs.redb", SEGMENT].into_iter().for_each(|file| cut(&cluster.state_dir().join(file), 2));
        cluster.restart_master();
        assert_eq!(about(&cluster, "results 1 --json").exits(0).column("state"), ["succeeded"; 20]);
        about(&cluster, "logs 1").exits(1).says("00000001.out is cut short");
        submitted(&cluster, "", &["echo", "more"]);
        assert_eq!(about(&cluster, "logs last --follow").exits(0).stdout, "more\n");
    }
}

#[test]
fn a_flipped_byte_is_named() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut cluster = stopped_after_a_job(signal);
        let (store, segment) = (cluster.state_dir().join("jobs.redb"), cluster.state_dir().join(SEGMENT));
        let (sound, mut output) = (fs::read(&store).unwrap(), fs::read(&segment).unwrap());
        let mut damaged = sound.clone();
        (0..sound.len()).filter(|&at| sound[at..].starts_with(b"needle")).for_each(|at| damaged[at] ^= 1);
        fs::write(&store, damaged).unwrap();
        refusal(&cluster).says("jobs.redb is damaged");
        fs::remove_file(&store).unwrap();
        refusal(&cluster).says("jobs.redb");

        output[8] ^= 1;
        fs::write(&store, sound).and_then(|()| fs::write(&segment, output)).unwrap();
        cluster.restart_master();
        about(&cluster, "logs 1").exits(1).says("00000001.out is damaged");
    }
}

/// A small disk, which is taken away again.
struct Disk(Scratch);

impl Drop for Disk {
    fn drop(&mut self) {
        sh(&format!("umount --lazy {}", self.0.file("")));
    }
}

#[test]
fn a_full_disk_refuses_jobs_loses_none_and_recovers() {
    if lacks_root() {
        return;
    }
    let (disk, scratch) = (Disk(Scratch::new()), Scratch::new());
    sh(&format!("mount -t tmpfs -o size=16m tmpfs {}", disk.0.file("")));
    let mut cluster = Cluster::start_in(KAON, &disk.0.path(""), &[]);
    cluster.add_agent("a", &["--cpus", "2"]);
    let script = format!(
        "echo {{index}} >> {}; {}; head -c 50000 /dev/zero",
        scratch.file("marks"),
        scratch.gate("go")
    );
    let job = submitted(&cluster, "--count 20 --shell", &[&script]);
    wait_until("two to run", || scratch.lines("marks").len() == 2);
    sh(&format!("! cat /dev/zero > {}", disk.0.file("filler")));
    scratch.create("go");
    cluster.master.wait_for_log("No space left on device");
    submit(&cluster, "", &["true"]).finish().exits(125).says("No space left on device");
    assert!(status(&cluster, &job)["note"].as_str().unwrap().contains("No space left"));
    on(&cluster, "", &["true"]).finish().exits(0);

    fs::remove_file(disk.0.path("filler")).unwrap();
    about(&cluster, &format!("wait {job}")).exits(0);
    assert_eq!(
        (about(&cluster, "logs last").exits(0).bytes.len(), scratch.lines("marks").len()),
        (1_000_000, 20)
    );
    assert_ne!(submitted(&cluster, "", &["true"]), job);
    assert_eq!(about(&cluster, "jobs --json").json().len(), 2);
}

/// `cli/tests/stores/README.md` says how each was made.
fn open_format(format: u32) -> Cluster {
    let mut cluster = cluster(&[]);
    let _ = (cluster.master.child.kill(), cluster.master.wait());
    sh(&format!(
        "tar -xzf {}/tests/stores/{format}.tar.gz -C {}",
        env!("CARGO_MANIFEST_DIR"),
        cluster.state_dir().display()
    ));
    cluster.restart_master_with(&["--keep-jobs", "1000years", "--agent-timeout", "2s"]);
    let results = about(&cluster, "results ended --json");
    assert_eq!(
        (results.column("input"), results.column("state")),
        (
            vec!["a".into(), "b".into(), "c".into()],
            vec!["succeeded".into(), "failed".into(), "skipped".into()]
        )
    );
    assert_eq!(about(&cluster, "logs ended 0").exits(0).stdout, "a\n".repeat(20_000));
    assert_eq!(
        about(&cluster, "tasks unfinished 1-5:2 --json").column("state"),
        ["succeeded", "running", "waiting"]
    );
    cluster.add_agent("new", &[]);
    assert_eq!(about(&cluster, "logs unfinished --follow").exits(0).numbers(), [1, 3, 5]);
    assert_eq!(about(&cluster, "results unfinished --json").column("agent"), ["old", "new", "new"]);
    cluster
}

#[test]
fn a_state_directory_of_format_1_opens_whole() {
    assert_eq!(status(&open_format(1), "ended")["user"], "admin");
}

#[test]
fn a_state_directory_of_format_2_opens_whole() {
    let cluster = open_format(2);
    assert_eq!(about(&cluster, "logs graph --follow").exits(0).numbers(), [4, 5]);
    assert_eq!(status(&cluster, "graph/b")["priority"], 7);
    let users = about(&cluster, "token list --json").json();
    assert!(users.iter().any(|it| it["name"] == "ada" && it["weight"] == 3 && it["quota"]["cpus"] == 2));
}
