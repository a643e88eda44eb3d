//! What the master records of its users: their usage, and the audit log.

use kaon_testbed::{Cluster, wait_until};
use serde_json::Value;

use super::calls::{job, text};
use crate::harness::*;

/// The cpu seconds of each key.
#[track_caller]
pub fn usage(cluster: &Cluster, by: &str, flags: &str) -> Vec<(String, f64)> {
    let rows = about(cluster, format!("usage --json --by {by} {flags}").trim()).exits(0).json();
    let pair = |row: &Value| (row[by].as_str().unwrap().into(), row["cpu_seconds"].as_f64().unwrap());
    rows.iter().map(pair).collect()
}

/// Waits until nothing is leased, so that usage stands still.
pub fn wait_for_rest(cluster: &Cluster) {
    let mut client = cluster.client();
    wait_until("the leases to end", || client.agents().unwrap().iter().all(|agent| agent.leases == 0));
}

#[test]
fn usage_counts_every_kind_of_work_and_outlasts_jobs_tokens_and_masters() {
    let (mut cluster, sleep) = (cluster(&[2]), Sleep::new());
    let [submitter, runner, direct, server] = ["b", "c", "d", "e"].map(|name| user(&cluster, name, ""));
    text(cluster.client().into_pool(&job()).unwrap().call("sh sleep 0.2"));
    let job = submitter.submitted("--cpus 2", "sleep 0.1");
    submitter.about(&format!("wait {job}")).exits(0);
    runner.shell("run", "sleep 0.2").finish().exits(0);
    direct.shell("run --direct", "sleep 0.2").finish().exits(0);
    server.shell("service start web --cpus 2", format!("sleep 0.1; exec {sleep}")).finish().exits(0);
    sleep.wait_for(1);
    server.about("service stop web").exits(0);
    wait_for_rest(&cluster);

    let users = usage(&cluster, "user", "");
    assert!(users.len() == 5 && users.iter().all(|(_, seconds)| *seconds >= 0.2), "{users:?}");
    let sum = |rows: Vec<(String, f64)>| rows.iter().map(|(_, seconds)| seconds).sum::<f64>();
    for by in ["agent", "day"] {
        assert!((sum(usage(&cluster, by, "--since 7d")) - sum(users.clone())).abs() < 0.01, "{by}");
    }
    assert_eq!(usage(&cluster, "user", "--user c"), users[2..3]);
    about(&cluster, "usage --by agent --user c").exits(2).says("all users together");
    about(&cluster, "usage --by week").exits(2).says("user, agent or day");

    about(&cluster, &format!("forget {job}")).exits(0);
    about(&cluster, "token revoke c").exits(0);
    cluster.restart_master();
    assert_eq!(usage(&cluster, "user", ""), users);
}

#[test]
fn each_change_has_one_audit_line_with_who_asked_and_how_it_ended() {
    let cluster = cluster(&[1]);
    let (ada, bob) = (user(&cluster, "ada", ""), user(&cluster, "bob", ""));
    let job = ada.submitted("--cpus 9", "echo \"a\nb\"");
    bob.about(&format!("cancel {job}")).exits(125);
    bob.about("drain a").exits(125);
    for words in [
        "cancel 1",
        "retry 1",
        "cancel 1 --index 0",
        "forget 1",
        "jobs",
        "ps",
        "service start web --cpus 9 -- true",
        "service stop web",
    ] {
        ada.about(words).exits(0);
    }
    for words in ["drain a", "undrain a", "token update bob --weight 2", "token revoke bob"] {
        about(&cluster, words).exits(0);
    }
    let expected = [
        ("admin", "token create", "ada", "done"),
        ("admin", "token create", "bob", "done"),
        ("ada", "submit", "1", "done"),
        ("bob", "cancel", "1", "refused"),
        ("bob", "drain", "a", "refused"),
        ("ada", "cancel", "1", "done"),
        ("ada", "retry", "1", "done"),
        ("ada", "cancel", "1", "done"),
        ("ada", "forget", "1", "done"),
        ("ada", "service apply", "web", "done"),
        ("ada", "service stop", "web", "done"),
        ("admin", "drain", "a", "done"),
        ("admin", "undrain", "a", "done"),
        ("admin", "token update", "bob", "done"),
        ("admin", "token revoke", "bob", "done"),
    ];
    cluster.master.wait_for_log("action=\"token revoke\"");
    let log = cluster.master.log();
    let lines = Vec::from_iter(log.lines().filter(|line| line.contains(" audit ")));
    assert_eq!(lines.len(), expected.len(), "{log}");
    for (line, (user, action, subject, outcome)) in lines.iter().zip(expected) {
        let start = format!("user={user:?} action={action:?} subject={subject:?}");
        assert!(line.contains(&start) && line.contains(&format!("outcome=\"{outcome}")), "{start}: {line}");
    }
    assert!(!log.contains(&ada.load_access().token));
}
