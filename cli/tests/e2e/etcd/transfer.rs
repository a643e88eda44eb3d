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
    transfer("import", &state, "/kaon").exits(2).says("has a cluster under /kaon already");
    cluster.restart_master_with(&["--etcd", &urls]);
    is_whole(&cluster);

    transfer("backup", &scratch.file("backup"), "/kaon").exits(0);
    transfer("backup", &scratch.file("backup"), "/kaon").exits(2).says("name a new directory");
    cluster.master.signal(Signal::TERM);
    cluster.master.wait();
    kaon(&["master", "--state-dir", &state]).finish().exits(2).says("give --etcd");
    let elsewhere =
        kaon(&["master", "--etcd", &urls, "--etcd-prefix", "/other", "--state-dir", &state]).finish();
    elsewhere.exits(2).says("has nothing under /other");
    transfer("import", &scratch.file("backup"), "/other").exits(0);
    cluster.restart_master_with(&["--etcd", &urls, "--etcd-prefix", "/other"]);
    is_whole(&cluster);

    cluster.master.signal(Signal::TERM);
    cluster.master.wait();
    transfer("backup", &scratch.file("last"), "/other").exits(0);
    sh(&format!("rm {state}/seat.toml; rm -r {state}/output; cp -r {}/. {state}", scratch.file("last")))
        .exits(0);
    cluster.restart_master();
    is_whole(&cluster);
    scratch.create("go");
    about(&cluster, &format!("wait {running}")).exits(0);
    assert_eq!(scratch.lines("ran").len(), 1);
}
