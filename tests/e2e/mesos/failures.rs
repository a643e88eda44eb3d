//! What outlives a scheduler, a master and an agent.

use kaon_testbed::mesos::*;
use kaon_testbed::wait_until;
use rustix::process::Signal;
use serde_json::json;

use super::*;

#[test]
fn a_scheduler_that_comes_back_in_time_keeps_its_tasks_and_another_does_not() {
    let (cluster, sleep) = (mesos_cluster(&["--cpus 1"]), Sleep::new());
    let mut first = Scheduler::start(&cluster, json!({"failover_timeout": 3600}));
    start_sleeper(&mut first, "t", &sleep);
    let mut second = Scheduler::start(&cluster, json!({"id": first.id, "failover_timeout": 3600}));
    assert_eq!(first.next("ERROR")["message"], "Framework failed over");
    assert_eq!((first.events.event(), first.attempt("REVIVE", json!(null)).status), (None, 400));
    second.events = Http::connect(&cluster.mesos_address());
    kaon_testbed::wait_until("a refusal", || second.attempt("REVIVE", json!(null)).status == 403);

    let mut third = Scheduler::start(&cluster, json!({"id": first.id}));
    third.send("RECONCILE", json!({"tasks": []}));
    assert_says(&third.update(), "TASK_RUNNING REASON_RECONCILIATION", "");
    drop(third);
    sleep.wait_for(0);
    assert_eq!(
        Scheduler::start(&cluster, json!({"id": first.id})).next("ERROR")["message"],
        "Framework has been removed"
    );
    on(&cluster, "", &["true"]).finish().exits(0);
}

#[test]
fn a_teardown_ends_the_tasks_and_the_stream() {
    let (cluster, sleep) = (mesos_cluster(&["--cpus 2"]), Sleep::new());
    let mut scheduler = Scheduler::start(&cluster, json!({"failover_timeout": 3600}));
    start_sleeper(&mut scheduler, "t", &sleep);
    scheduler.send("TEARDOWN", json!(null));
    while scheduler.events.event().is_some() {}
    on(&cluster, "--cpus 2", &["true"]).finish().exits(0);
    assert_eq!(sleep.running(), 0);
}

#[test]
fn a_teardown_reaches_more_tasks_than_one_turn_does_though_no_update_was_acknowledged() {
    const COUNT: usize = 530;
    let (cluster, sleep) = (mesos_cluster(&["--cpus 6"]), Sleep::new());
    let mut scheduler = Scheduler::start(&cluster, json!({"failover_timeout": 3600}));
    let offer = scheduler.offer();
    let sleeper = |number: usize| {
        let mut task = task(&offer, &number.to_string(), &[("cpus", 0.01)]);
        task["command"] = json!({"value": format!("exec {sleep}")});
        task
    };
    scheduler.launch(&offer, &Vec::from_iter((0..COUNT).map(sleeper)), 0.0);
    sleep.wait_for(COUNT);
    scheduler.send("TEARDOWN", json!(null));
    on(&cluster, "--cpus 6", &["true"]).finish().exits(0);
    assert_eq!(sleep.running(), 0);
}

#[test]
fn tasks_and_their_updates_outlast_a_master() {
    let (mut cluster, sleep, scratch) = (mesos_cluster(&["--cpus 2"]), Sleep::new(), Scratch::new());
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    start_sleeper(&mut scheduler, "long", &sleep);
    let offer = scheduler.offer();
    scheduler.launch(&offer, &[script(&offer, "short", &scratch.gate("go"))], 0.0);
    let running = scheduler.unacknowledged();
    cluster.master.signal(Signal::KILL);
    scratch.create("go");
    cluster.agents["a"].signal(Signal::STOP);
    cluster.restart_master_with(&[&MESOS[..], &["--shards", "2"]].concat());

    let mut scheduler = Scheduler::start(&cluster, json!({"id": scheduler.id}));
    scheduler.send("RECONCILE", json!({"tasks": [{"task_id": {"value": "long"}}]}));
    cluster.agents["a"].signal(Signal::CONT);
    let mut heard = [(); 3].map(|()| scheduler.update());
    heard.sort_by_key(|status| status["task_id"]["value"].to_string());
    assert_says(&heard[0], "TASK_RUNNING REASON_RECONCILIATION", "");
    assert_eq!((&heard[1], &heard[2]["state"]), (&running, &json!("TASK_FINISHED")));
    assert_eq!(scalar(&scheduler.offer(), "cpus"), 1.0);
    scheduler.send("KILL", json!({"task_id": {"value": "long"}}));
    assert_says(&scheduler.update(), "TASK_KILLED", "");
    assert_eq!((scalar(&scheduler.offer(), "cpus"), sleep.running()), (1.0, 0));
}

#[test]
fn new_questions_do_not_put_off_one_that_waits_for_an_agent() {
    let (mut cluster, sleep) = (mesos_cluster(&["--cpus 2"]), Sleep::new());
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    start_sleeper(&mut scheduler, "long", &sleep);
    cluster.master.signal(Signal::KILL);
    cluster.agents["a"].signal(Signal::STOP);
    cluster.restart_master_with(&MESOS);

    let mut scheduler = Scheduler::start(&cluster, json!({"id": scheduler.id}));
    let ask = |scheduler: &mut Scheduler, id| {
        scheduler.send("RECONCILE", json!({"tasks": [{"task_id": {"value": id}}]}))
    };
    ask(&mut scheduler, "long");
    cluster.agents["a"].signal(Signal::CONT);
    // Until its recovery is over the master has no answers, and a wait for one would be a pause.
    let (mut client, mut observations) = (cluster.client(), 0);
    wait_until("the agent to have been up a while", || {
        ask(&mut scheduler, "none");
        observations +=
            client.agents().unwrap().iter().filter(|it| it.state == kaon_client::AgentState::Up).count();
        observations == 50
    });
    let is_answered = (0..500).any(|_| {
        ask(&mut scheduler, "none");
        let status = scheduler.update();
        status["task_id"]["value"] == "long" && status["reason"] == "REASON_RECONCILIATION"
    });
    assert!(is_answered, "later questions went first");
}

#[test]
fn the_tasks_of_an_agent_that_was_lost_come_back_only_to_one_that_knows_of_partitions() {
    for is_aware in [false, true] {
        let (mut cluster, sleep) =
            (Cluster::start(KAON, &[&MESOS[..], &["--agent-timeout", "2s"]].concat()), Sleep::new());
        cluster.add_agent("a", &["--cpus", "2"]);
        let capabilities = json!([{"type": if is_aware { "PARTITION_AWARE" } else { "NOVEL" }}]);
        let mut scheduler = Scheduler::start(&cluster, json!({"capabilities": capabilities}));
        let agent = start_sleeper(&mut scheduler, "t", &sleep)["agent_id"].clone();
        let offer = scheduler.offer();
        cluster.agents["a"].signal(Signal::STOP);
        assert_says(
            &scheduler.update(),
            if is_aware { "TASK_UNREACHABLE" } else { "TASK_LOST" },
            "REASON_AGENT_REMOVED",
        );
        assert_eq!(scheduler.next("RESCIND")["offer_id"], offer["id"]);
        assert_eq!(scheduler.next("FAILURE"), json!({"agent_id": agent}));
        cluster.agents["a"].signal(Signal::CONT);
        assert_eq!(scheduler.offer()["agent_id"], agent);
        if is_aware {
            assert_says(&scheduler.update(), "TASK_RUNNING REASON_AGENT_REREGISTERED", "back");
            cluster.add_agent("a", &["--cpus", "2"]);
            let states = std::iter::repeat_with(|| scheduler.end()["state"].clone());
            assert_eq!(Vec::from_iter(states.take(2)), ["TASK_UNREACHABLE", "TASK_GONE"]);
        }
        sleep.wait_for(0);
    }
}
