//! Agents and masters that come and go.

use std::io::{Read, Write};
use std::net::TcpStream;

use kaon_client::AgentState;
use kaon_testbed::{Cluster, wait_until};
use rustix::process::Signal;

use crate::harness::*;

#[test]
fn a_killed_agents_running_and_queued_tasks_run_elsewhere_without_retries() {
    let (cluster, sleep) = (cluster(&[2, 2]), Sleep::new());
    let script = format!("[ $KAON_AGENT = b -o {{index}} -lt 300 ] || {sleep}; echo {{index}}");
    let run = on(&cluster, "--count 3000 --shell", &[&script]).start();
    sleep.wait_for(2);
    cluster.agents["a"].signal(Signal::KILL);
    assert_eq!(run.finish().exits(0).numbers(), Vec::from_iter(0..3000));
    assert_eq!(cluster.kaon(&["agents", "--json"]).finish().column("state"), ["lost", "up"]);
}

#[test]
fn a_stopped_agents_task_runs_elsewhere_and_the_agent_rejoins_without_it() {
    let (mut cluster, sleep) = (Cluster::start(KAON, &["--agent-timeout", "2s"]), Sleep::new());
    cluster.add_agent("a", &["--cpus", "2"]);
    let run = on(&cluster, "--json --shell", &[&format!("[ $KAON_AGENT = b ] || {sleep}")]).start();
    sleep.wait_for(1);
    cluster.agents["a"].signal(Signal::STOP);
    cluster.add_agent("b", &["--cpus", "1"]);
    assert_eq!(run.finish().exits(0).column("attempts"), [2]);
    cluster.agents["a"].signal(Signal::CONT);
    cluster.wait_for_agent("a", AgentState::Up);
    sleep.wait_for(0);
    on(&cluster, "--cpus 2", &["true"]).finish().exits(0);
}

#[test]
fn a_task_that_kills_every_launcher_fails_and_the_cluster_lives() {
    let cluster = cluster(&[1, 1]);
    let ran = on(&cluster, "--json --shell", &["kill -9 $PPID; sleep 600"]).finish().exits(1);
    assert_eq!((ran.column("state"), ran.column("attempts")), (vec!["lost".into()], vec![4.into()]));
    on(&cluster, "--count 10", &["true"]).finish().exits(0);
}

#[test]
fn a_restarted_master_keeps_its_credentials_and_its_agents_come_back() {
    let mut cluster = cluster(&[1]);
    let before = std::fs::read(cluster.access()).unwrap();
    cluster.restart_master();
    assert_eq!(std::fs::read(cluster.access()).unwrap(), before);
    on(&cluster, "", &["true"]).finish().exits(0);
}

#[test]
fn an_agent_with_nothing_stored_connects_to_shard_0_only_for_work_or_to_retire() {
    let mut cluster = Cluster::start(KAON, &["--shards", "2"]);
    assert_eq!(["b", "d"].map(|name| kaon_schema::home_shard(name) % 2), [1, 1]);
    cluster.add_agent("b", &["--cpus", "1"]);
    let sockets = |cluster: &Cluster| {
        let open = std::fs::read_dir(format!("/proc/{}/fd", cluster.agents["b"].child.id())).unwrap();
        let targets = open.filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    };
    let run_detached = |cluster: &Cluster| {
        about(cluster, &format!("wait {}", submitted(cluster, "", &["true"]))).exits(0);
        wait_until("its lease to end", || cluster.client().agents().unwrap()[0].leases == 0);
    };
    run_detached(&cluster);
    let when_attached = sockets(&cluster);
    cluster.restart_master_with(&["--shards", "2"]);
    cluster.wait_for_agent("b", AgentState::Up);
    wait_until("one connection less", || sockets(&cluster) < when_attached);
    let when_rejoined = sockets(&cluster);
    run_detached(&cluster);
    assert!(sockets(&cluster) > when_rejoined);

    cluster.start_agent(&[], "d", &["--cpus", "1", "--idle-timeout", "500ms"]);
    assert_eq!(cluster.agents.get_mut("d").unwrap().wait().code(), Some(0));
}

#[test]
fn a_name_belongs_to_one_agent_across_its_restarts() {
    let (mut cluster, scratch) = (cluster(&[1]), Scratch::new());
    let second = |dir: &str| cluster.kaon(&["agent", "--name", "a", "--state-dir", dir]).finish();
    second(&scratch.file("state")).exits(125).says("another agent is named a");
    second(cluster.state_dir().to_str().unwrap()).exits(2).says("another kaon process holds it");
    cluster.add_agent("a", &["--cpus", "2.5"]);
    wait_until("the new size", || cluster.kaon(&["agents", "--json"]).finish().column("cpus") == [2.5]);
    assert!(
        cluster.kaon(&["agents"]).finish().stdout.lines().nth(1).unwrap().starts_with("a     up     2.5")
    );
}

#[test]
fn sigterm_stops_an_agent_with_nothing_left() {
    let (mut cluster, sleep) = (cluster(&[1]), Sleep::new());
    let _run = on(&cluster, "--shell", &[&format!("setsid {sleep} & {sleep}")]).start();
    sleep.wait_for(2);
    let agent = cluster.agents.get_mut("a").unwrap();
    agent.signal(Signal::TERM);
    assert_eq!((agent.wait().code(), sleep.running()), (Some(0), 0));
}

#[test]
fn a_master_and_an_agent_find_each_other_in_the_default_directory_and_serve_health() {
    let scratch = Scratch::new();
    let at_home = |args: &[&str]| kaon(args).env("XDG_STATE_HOME", scratch.path("")).start();
    let master = at_home(&["master", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]);
    master.process.wait_for_log("master is serving");
    let _agent = at_home(&["agent"]);
    let ran = at_home(&["run", "--json", "--", "true"]).finish().exits(0);
    let agents = at_home(&["agents", "--json"]).finish().exits(0);
    assert_eq!(agents.column("name"), ran.column("agent"));
    at_home(&["master", "--listen", "127.0.0.1:0"]).finish().exits(2).says("another kaon process holds it");

    let log = master.process.log();
    let of_master = log.split("http=").nth(1).unwrap().split_whitespace().next().unwrap();
    for address in [of_master, agents.json()[0]["http"].as_str().unwrap()] {
        let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        socket.write_all(b"GET /health HTTP/1.0\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");
    }
}
