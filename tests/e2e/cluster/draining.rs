//! Taking agents out of service: by an operator's order, and by their own terms.

use kaon_client::AgentState;
use kaon_testbed::{Cluster, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

#[track_caller]
fn results(cluster: &Cluster, job: &str) -> Ran {
    about(cluster, &format!("wait {job}")).exits(0);
    about(cluster, &format!("results {job} --json")).exits(0)
}

#[track_caller]
fn agents_of(cluster: &Cluster, flags: &str) -> Vec<Value> {
    let mut agents = on(cluster, &format!("--json {flags}"), &["true"]).finish().exits(0).column("agent");
    agents.dedup();
    agents
}

#[test]
fn a_drained_agent_finishes_its_task_and_gets_no_other() {
    let (mut cluster, scratch) = (cluster(&[1]), Scratch::new());
    let script = format!("touch {}; {}", scratch.file("began"), scratch.gate("go"));
    let job = submitted(&cluster, "--count 4 --shell", &[&script]);
    scratch.wait_for("began");
    let mut drain = cluster.kaon(&["drain", "a", "--wait"]).start();
    cluster.wait_for_agent("a", AgentState::Draining);
    assert_eq!(about(&cluster, "agents --json").json()[0]["state"], "draining");
    assert!(status(&cluster, &job)["note"].as_str().unwrap().contains("draining"));
    cluster.add_agent("b", &["--cpus", "1"]);
    assert!(drain.process.status().is_none());
    scratch.create("go");
    drain.finish().exits(0);
    let results = results(&cluster, &job);
    assert_eq!(results.column("agent"), ["a", "b", "b", "b"]);
    assert_eq!(results.column("attempts"), [1; 4]);
}

#[test]
fn a_drain_outlasts_the_agent_and_the_master() {
    let mut cluster = cluster(&[2, 1]);
    about(&cluster, "drain a").exits(0);
    cluster.restart_master();
    cluster.wait_for_agent("a", AgentState::Draining);
    assert_eq!(agents_of(&cluster, "--count 50"), ["b"]);
    cluster.start_agent(&[], "a", &["--cpus", "2"]);
    cluster.wait_for_agent("a", AgentState::Draining);
    assert_eq!(agents_of(&cluster, "--count 50 --direct"), ["b"]);
    assert_eq!(agents_of(&cluster, "--count 50 --revocable"), ["b"]);
    let waiting = on(&cluster, "--cpus 2", &["true"]).start();
    waiting.process.wait_for_log("kaon undrain a");
    about(&cluster, "undrain a").exits(0);
    waiting.finish().exits(0);
    cluster.restart_master();
    cluster.wait_for_agent("a", AgentState::Up);
    assert_eq!(agents_of(&cluster, "--cpus 2"), ["a"]);
    about(&cluster, "drain nobody").exits(2).says("no agent is named nobody");
}

#[test]
fn a_service_moves_off_a_drained_agent_once_its_successor_is_healthy() {
    let (mut cluster, scratch, sleep) = (cluster(&[1]), Scratch::new(), Sleep::new());
    let check = format!("test -e {}$KAON_AGENT", scratch.file("healthy-"));
    scratch.create("healthy-a");
    let mut start = cluster.kaon(&["service", "start", "web", "--health-command", &check]);
    start.args("--health-interval 20ms --health-timeout 1m --health-grace 10m --shell --".split(' '));
    start.arg(format!("exec {sleep}")).finish().exits(0);
    let web = |cluster: &Cluster| about(cluster, "service status web --json").exits(0).json().remove(0);
    about(&cluster, "drain a").exits(0);
    wait_for("a note", || web(&cluster)["note"].as_str().map(|note| assert!(note.contains("draining"))));
    cluster.add_agent("b", &["--cpus", "1"]);
    sleep.wait_for(2);
    assert_eq!(web(&cluster)["running"], 1);
    scratch.create("healthy-b");
    about(&cluster, "drain a --wait").exits(0);
    let members = web(&cluster)["members"].as_array().unwrap().clone();
    let running = members.iter().filter(|it| it["state"] == "running").map(|it| &it["agent"]);
    assert_eq!((Vec::from_iter(running), sleep.running()), (vec![&Value::from("b")], 1));
}

#[test]
fn agents_that_come_and_go_by_their_terms_cost_no_task_an_attempt() {
    let mut cluster = cluster(&[]);
    let job = submitted(&cluster, "--count 400 --at-most-once", &["sleep", "0.01"]);
    let direct = on(&cluster, "--count 400 --direct --json", &["sleep", "0.01"]).start();
    for name in ["a", "b", "c"] {
        cluster.start_agent(&[], name, &["--cpus", "4", "--lifetime", "300ms"]);
        assert!(cluster.agents.get_mut(name).unwrap().wait().success());
    }
    cluster.start_agent(&[], "d", &["--cpus", "8", "--idle-timeout", "3s"]);
    assert_eq!(results(&cluster, &job).column("attempts"), [1; 400]);
    assert_eq!(direct.finish().exits(0).column("attempts"), [1; 400]);
    assert!(cluster.agents.get_mut("d").unwrap().wait().success());
    wait_until("no agent to be listed", || cluster.client().agents().unwrap().is_empty());
    assert!(!cluster.master.log().contains("is lost"));
}

#[test]
fn an_agent_that_retires_keeps_its_result_until_a_master_has_it() {
    let (mut cluster, scratch) = (cluster(&[1]), Scratch::new());
    let script =
        format!("touch {}; {}; touch {}", scratch.file("began"), scratch.gate("go"), scratch.file("done"));
    let job = submitted(&cluster, "--at-most-once --shell", &[&script]);
    scratch.wait_for("began");
    cluster.agents["a"].signal(Signal::USR1);
    cluster.wait_for_agent("a", AgentState::Draining);
    cluster.master.signal(Signal::KILL);
    scratch.create("go");
    scratch.wait_for("done");
    cluster.restart_master();
    assert_eq!(results(&cluster, &job).column("state"), ["succeeded"]);
    assert!(cluster.agents.get_mut("a").unwrap().wait().success());
}

#[test]
fn instances_that_stop_first_move_only_once_there_is_room() {
    let (mut cluster, sleep) = (cluster(&[2]), Sleep::new());
    let mut start =
        cluster.kaon(&["service", "start", "web", "--instances", "2", "--cpus", "1", "--stop-first"]);
    start.args(["--shell", "--", &format!("exec {sleep}")]).finish().exits(0);
    cluster.add_agent("b", &["--cpus", "2"]);
    about(&cluster, "service start full --cpus 2 --on name=b -- sleep 600").exits(0);
    let web = || about(&cluster, "service status web --json").exits(0).json().remove(0);
    let agents = || {
        Vec::from_iter(
            web()["members"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["state"] == "running")
                .map(|it| it["agent"].clone()),
        )
    };
    wait_until("both to run on a", || agents() == ["a", "a"]);
    let drain = cluster.kaon(&["drain", "a", "--wait"]).start();
    drain.process.wait_for_log("until another has room");
    assert_eq!(agents(), ["a", "a"]);
    about(&cluster, "service stop full").exits(0);
    drain.finish().exits(0);
    wait_until("both to run on b", || agents() == ["b", "b"]);
    assert_eq!(sleep.running(), 2);
}

#[test]
fn a_restart_of_the_master_does_not_end_the_wait_for_a_drain() {
    let (mut cluster, scratch) = (cluster(&[1]), Scratch::new());
    submitted(&cluster, "--shell", &[&format!("touch {}; {}", scratch.file("began"), scratch.gate("go"))]);
    scratch.wait_for("began");
    about(&cluster, "drain a").exits(0);
    cluster.agents["a"].signal(Signal::STOP);
    cluster.restart_master_with(&["--agent-timeout", "10m"]);
    let drain = cluster.kaon(&["drain", "a", "--wait"]).start();
    drain.process.wait_for_log("still has work");
    cluster.agents["a"].signal(Signal::CONT);
    scratch.create("go");
    drain.finish().exits(0);
}
