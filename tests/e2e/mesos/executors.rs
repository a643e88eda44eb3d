//! Frameworks' own executors.

use kaon_testbed::mesos::*;
use kaon_testbed::wait_until;
use serde_json::json;

use super::*;

/// A task whose name tells the executor what to do.
pub(super) fn executor_task(offer: &Value, name: &str, arguments: &[&str]) -> Value {
    let arguments = [&["python3", "-c", include_str!("executor.py")], arguments].concat();
    let command = json!({"shell": false, "value": "python3", "arguments": arguments});
    let mut task = task(offer, name, &[("cpus", 0.5), ("gpus", 0.0)]);
    task["executor"] =
        json!({"executor_id": {"value": "e"}, "command": command, "resources": resources(&[("cpus", 0.25)])});
    task
}

/// The executor's process, and the address that it calls.
fn whereabouts(running: &Value) -> (String, String) {
    running["message"]
        .as_str()
        .and_then(|it| it.split_once(' '))
        .map(|(pid, address)| (pid.into(), address.into()))
        .unwrap()
}

#[test]
fn tasks_share_their_executor_which_is_charged_once_and_gets_all_data_whole() {
    let cluster = mesos_cluster(&["--cpus 1.25"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let offer = scheduler.offer();
    let mut large = executor_task(&offer, "large", &[]);
    large["data"] = "QUJD".repeat(3 << 20).into();
    scheduler.launch(&offer, &[executor_task(&offer, "stay", &[]), large.clone()], 0.0);
    let [stay, other, finished] = [(); 3].map(|()| scheduler.update());
    assert_eq!((whereabouts(&stay), &stay["agent_id"]), (whereabouts(&other), &offer["agent_id"]));
    assert!(finished["state"] == "TASK_FINISHED" && finished["data"] == large["data"]);

    let offer = scheduler.offer();
    assert_eq!((scalar(&offer, "cpus"), &offer["executor_ids"]), (0.5, &json!([{"value": "e"}])));
    scheduler.launch(&offer, &[executor_task(&offer, "unlike", &["0"])], 9.0);
    assert_says(&scheduler.update(), "TASK_ERROR", "another ExecutorInfo");
    let message = json!({"agent_id": offer["agent_id"], "executor_id": {"value": "e"}, "data": "aGk="});
    scheduler.send("MESSAGE", message.clone());
    assert_eq!(scheduler.next("MESSAGE"), message);
    scheduler.send("KILL", json!({"task_id": {"value": "stay"}}));
    assert_says(&scheduler.update(), "TASK_KILLED", "");

    scheduler.send("SHUTDOWN", message);
    assert_eq!(scheduler.next("FAILURE")["status"], 0);
    wait_until("its port to close", || std::net::TcpStream::connect(whereabouts(&stay).1).is_err());
}

#[test]
fn an_executor_that_ends_fails_its_tasks_and_frees_its_resources() {
    let cluster = mesos_cluster(&["--cpus 0.75"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    for (program, reason, status) in
        [("python3", "EXECUTOR_TERMINATED", 7 << 8), ("/no/such", "CONTAINER_LAUNCH_FAILED", -1)]
    {
        let offer = scheduler.offer();
        let mut task = executor_task(&offer, "crash", &[]);
        task["executor"]["command"]["value"] = program.into();
        scheduler.launch(&offer, &[task], 0.0);
        assert_says(&scheduler.end(), &format!("TASK_FAILED REASON_{reason}"), "");
        assert_eq!(
            scheduler.next("FAILURE"),
            json!({"agent_id": offer["agent_id"], "executor_id": {"value": "e"}, "status": status})
        );
    }
}

#[test]
fn an_executor_outlasts_a_master_and_ends_with_its_framework() {
    let mut cluster = mesos_cluster(&["--cpus 1.25"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let offer = scheduler.offer();
    scheduler.launch(&offer, &[executor_task(&offer, "stay", &[])], 9.0);
    let before = whereabouts(&scheduler.update());
    cluster.restart_master_with(&MESOS);
    let mut scheduler = Scheduler::start(&cluster, json!({"id": scheduler.id}));
    let offer = scheduler.offer();
    scheduler.launch(&offer, &[executor_task(&offer, "later", &[])], 9.0);
    let running =
        std::iter::repeat_with(|| scheduler.update()).find(|it| it["task_id"]["value"] == "later").unwrap();
    assert_eq!(whereabouts(&running), before);
    scheduler.send("TEARDOWN", json!(null));
    on(&cluster, "--cpus 1.25", &["test", "!", "-e", &format!("/proc/{}", before.0)]).finish().exits(0);
}

#[test]
fn only_an_account_that_the_executor_runs_as_speaks_for_it() {
    if lacks_root() {
        return;
    }
    let cluster = mesos_cluster(&["--cpus 1"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let offer = scheduler.offer();
    scheduler.launch(&offer, &[executor_task(&offer, "stay", &["65534"])], 9.0);
    let (_, address) = whereabouts(&scheduler.update());
    let mut message = call("MESSAGE", json!({"data": "aGk="}));
    (message["framework_id"], message["executor_id"]) = (scheduler.id.clone(), json!({"value": "e"}));
    let code = "import http.client, os, sys; c = http.client.HTTPConnection(sys.argv[1]); sys.argv[1].encode('idna'); os.setuid(int(sys.argv[2])); \
        c.request('POST', '/api/v1/executor', sys.argv[3], {'Content-Type': 'application/json'}); print(c.getresponse().status)";
    let status_as = |uid| {
        std::process::Command::new("python3")
            .args(["-c", code, &address, uid, &message.to_string()])
            .finish()
            .exits(0)
            .stdout
    };
    assert_eq!(["1", "65534"].map(status_as), ["403\n", "202\n"]);
}

#[test]
fn a_task_that_a_broken_stream_swallowed_is_lost_and_a_port_is_not_given_twice() {
    let cluster = mesos_cluster(&["--cpus 0.75"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let offer = scheduler.offer();
    let port =
        json!({"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 31000, "end": 31000}]}});
    let mut twice = executor_task(&offer, "twice", &[]);
    twice["resources"].as_array_mut().unwrap().push(port.clone());
    twice["executor"]["resources"].as_array_mut().unwrap().push(port);
    scheduler.launch(&offer, &[twice, executor_task(&offer, "missed", &[])], 0.0);
    assert_says(&scheduler.update(), "TASK_ERROR", "a port that its executor names too");
    assert_says(&scheduler.update(), "TASK_LOST", "stream broke");
    assert_eq!(scalar(&scheduler.offer(), "cpus"), 0.5);
}

#[test]
fn updates_wait_for_a_scheduler_that_reads_slowly() {
    let cluster = mesos_cluster(&["--cpus 3.25"]);
    let mut scheduler = Scheduler::start(&cluster, json!({"failover_timeout": 60}));
    let offer = scheduler.offer();
    let tasks = Vec::from_iter((0..6).map(|number| executor_task(&offer, &format!("talk{number}"), &[])));
    scheduler.launch(&offer, &tasks, 60.0);
    let running = [(); 6].map(|()| scheduler.unacknowledged());
    on(&cluster, "--cpus 3", &["true"]).finish().exits(0);
    // Together they are more than a connection holds, and none is read until all are due.
    running.iter().for_each(|status| scheduler.acknowledge(status));
    let finished = std::iter::repeat_with(|| scheduler.update()).filter(|it| it["state"] == "TASK_FINISHED");
    assert_eq!(Vec::from_iter(finished.take(6).map(|it| it["data"].as_str().unwrap().len())), [48 << 20; 6]);
}

#[test]
fn the_state_at_the_executors_port_shows_a_caller_only_its_own_executors() {
    if lacks_root() {
        return;
    }
    let cluster = mesos_cluster(&["--cpus 2"]);
    let ann = user(&cluster, "ann", "").load_access().token;
    let mut schedulers = [cluster.load_access().token, ann].map(|token| {
        let mut scheduler = Scheduler::subscribe(&cluster.mesos_address(), &token, json!({}));
        let offer = scheduler.offer();
        scheduler.launch(&offer, &[executor_task(&offer, "stay", &[])], 600.0);
        scheduler
    });
    let [running, _] = schedulers.each_mut().map(|scheduler| scheduler.update());
    assert_eq!(running["container_status"]["executor_pid"].to_string(), whereabouts(&running).0);
    let reply = Http::connect(&whereabouts(&running).1).ask("GET /state", &[], "");
    let state: Value = serde_json::from_str(&reply.body).unwrap();
    assert_eq!((&state["id"], &state["resources"]["cpus"]), (&running["agent_id"]["value"], &json!(2.0)));
    let [framework] = &state["frameworks"].as_array().unwrap()[..] else { panic!("{state}") };
    assert_eq!(framework["id"], schedulers[0].id["value"]);
    assert_eq!(framework["executors"][0]["tasks"][0]["state"], "TASK_RUNNING");
}
