//! From a single master into etcd, and out again.

use kaon_testbed::wait_until;
use rustix::process::Signal;

use super::*;

#[test]
fn a_cluster_moves_into_etcd_and_out_through_a_backup_with_its_tasks_running() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let (mut cluster, scratch, urls) = (cluster(&[2]), Scratch::new(), etcd.urls());
    let done = submitted(&cluster, "--shell", &["seq 400000"]);
    about(&cluster, &format!("wait {done}")).exits(0);
    let running = submitted(
        &cluster,
        "--shell",
        &[&format!("echo >> {}; {}", scratch.file("ran"), scratch.gate("go"))],
    );
    scratch.wait_for("ran");
    let (ada, state) = (user(&cluster, "ada", ""), cluster.state_dir().display().to_string());
    let transfer = |verb: &str, dir: &str, prefix: &str| {
        kaon(&["etcd", verb, dir, "--etcd", &urls, "--etcd-prefix", prefix]).finish()
    };
    let is_whole = |cluster: &Cluster| {
        assert_eq!(about(cluster, &format!("logs {done}")).exits(0).stdout, sh("seq 400000").stdout);
        assert_eq!(ada.about("jobs --json").exits(0).json().len(), 2);
        wait_until("the agent", || about(cluster, "agents --json").column("state") == ["up"]);
    };

    transfer("import", &state, "/kaon").exits(2).says("stop it first");
    transfer("backup", &scratch.file("backup"), "/kaon").exits(2).says("no cluster");
    cluster.master.signal(Signal::TERM);
    cluster.master.wait();
    let elected = kaon(&["master", "--etcd", &urls, "--state-dir", &state]).finish();
    elected.exits(2).says("kaon etcd import");
    transfer("import", &state, "/kaon").exits(0).says("MiB of output");
    transfer("import", &state, "/kaon").exits(2).says("has moved into etcd already");
    kaon(&["master", "--state-dir", &state]).finish().exits(2).says("give --etcd");
    cluster.restart_master_with(&["--etcd", &urls]);
    is_whole(&cluster);

    transfer("backup", &scratch.file("backup"), "/kaon").exits(0);
    transfer("backup", &scratch.file("backup"), "/kaon").exits(2).says("name a new directory");
    cluster.master.signal(Signal::TERM);
    cluster.master.wait();
    transfer("import", &scratch.file("backup"), "/kaon").exits(2).says("has a cluster under /kaon already");
    let elsewhere =
        kaon(&["master", "--etcd", &urls, "--etcd-prefix", "/other", "--state-dir", &state]).finish();
    elsewhere.exits(2).says("has nothing under /other");
    transfer("import", &scratch.file("backup"), "/other").exits(0);
    cluster.restart_master_with(&["--etcd", &urls, "--etcd-prefix", "/other"]);
    is_whole(&cluster);
    scratch.create("go");
    about(&cluster, &format!("wait {running}")).exits(0);
    assert_eq!(scratch.lines("ran").len(), 1);

    cluster.master.signal(Signal::TERM);
    cluster.master.wait();
    transfer("backup", &scratch.file("last"), "/other").exits(0);
    sh(&format!("rm {state}/seat.toml; rm -r {state}/output; cp -r {}/. {state}", scratch.file("last")))
        .exits(0);
    cluster.restart_master();
    cluster.agents["a"].wait_for_log("has replaced it");
    cluster.add_agent("a", &[]);
    is_whole(&cluster);
}

#[test]
fn a_leader_whose_etcd_has_gone_back_reads_it_anew_under_a_higher_epoch() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let cluster = elected(&etcd, 0, "--etcd-lease 2s");
    about(&cluster, &format!("wait {}", submitted(&cluster, "", &["true"]))).exits(0);
    // Epoch 1, at its first write.
    let fence = [0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1];
    let mut put = std::process::Command::new("etcdctl");
    put.args(["--endpoints", &etcd.urls(), "put", "/kaon/board/fence"]).feed(fence).finish().exits(0);
    about(&cluster, &format!("wait {}", submitted(&cluster, "", &["true"]))).exits(0);
    assert_eq!(cluster.master.logged("epoch"), "2");
}
