//! Several masters on a real etcd.

mod access;
mod compaction;
mod failover;
mod library;
mod limits;
mod reloads;
mod transfer;
mod usage;

use kaon_testbed::{Cluster, Etcd, Process};

use crate::harness::*;

fn etcd(members: usize, flags: &[&str]) -> Option<Etcd> {
    (!lacks_program("etcd") && !lacks_program("etcdctl")).then(|| Etcd::start(members, flags))
}

/// A leader, an agent named `a` with two cpus, and then that many standbys, which the agent's access file lacked.
fn elected(etcd: &Etcd, standbys: usize, flags: &str) -> Cluster {
    elected_with(standbys, &format!("--etcd {} {flags}", etcd.urls()))
}

/// The same, with flags that name etcd.
fn elected_with(standbys: usize, flags: &str) -> Cluster {
    let flags = Vec::from_iter(flags.split_whitespace());
    let mut cluster = Cluster::start(KAON, &flags);
    wait_for_lead(&cluster.master);
    cluster.add_agent("a", &["--cpus", "2"]);
    (0..standbys).for_each(|_| cluster.add_standby(&flags));
    cluster.standbys.iter().for_each(|standby| cluster.master.wait_for_log(&standby.logged("listen")));
    cluster
}

/// Turns authentication on, and gives the flags of a user who has only `/kaon/`. The password of `root` is `root`.
fn add_prefix_user(etcd: &Etcd, scratch: &Scratch) -> String {
    for words in [
        "user add root:root",
        "user grant-role root root",
        "user add kaon:secret",
        "role add kaon",
        "role grant-permission kaon --prefix readwrite /kaon/",
        "user grant-role kaon kaon",
        "auth enable",
    ] {
        assert!(etcd.ctl(&Vec::from_iter(words.split(' '))).status.success(), "{words}");
    }
    std::fs::write(scratch.path("right"), "\u{feff}secret\r\n").unwrap();
    format!("--etcd-user kaon --etcd-password-file {}", scratch.file("right"))
}

#[track_caller]
fn wait_for_lead(master: &Process) {
    master.wait_for_log("master is serving");
}

/// A master that is expected not to start.
fn master(scratch: &Scratch, flags: &str) -> Ran {
    let mut master = kaon(&["master", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]);
    master.args(["--state-dir", &scratch.file("state")]).args(flags.split_whitespace()).finish()
}
