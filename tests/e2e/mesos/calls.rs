//! The scheduler API's HTTP, and who may call it.

use kaon_testbed::Cluster;
use kaon_testbed::mesos::*;
use serde_json::json;

use super::*;

#[test]
fn a_call_that_is_not_taken_gets_the_status_that_mesos_gives() {
    let cluster = mesos_cluster(&[]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let (auth, stream) = (scheduler.headers[1].clone(), scheduler.headers[2].clone());
    let revive = json!({"type": "REVIVE", "framework_id": scheduler.id}).to_string();
    let subscribe = call("SUBSCRIBE", json!({"framework_info": {"name": "n", "user": "u"}})).to_string();
    let stranger = json!({"type": "REVIVE", "framework_id": {"value": "x"}}).to_string();
    let protobuf = "Content-Type: application/x-protobuf";
    for (line, headers, body, status, words) in [
        (SCHEDULER, vec![JSON, &auth, &stream], &*revive, 202, ""),
        (SCHEDULER, vec![JSON, &stream], &revive, 202, ""),
        (SCHEDULER, vec![JSON], &subscribe, 401, "token"),
        (SCHEDULER, vec![JSON, &basic("wrong"), &stream], &revive, 401, "token"),
        (SCHEDULER, vec![JSON, "Mesos-Stream-Id: x"], &revive, 401, "token"),
        (SCHEDULER, vec![JSON, &auth], &revive, 400, "Mesos-Stream-Id"),
        (SCHEDULER, vec![JSON, &auth, &stream], &subscribe, 400, "Mesos-Stream-Id"),
        (SCHEDULER, vec![JSON, &auth, &stream], &stranger, 400, "no framework x"),
        (SCHEDULER, vec![JSON, &auth, &stream], "{", 400, "not a call"),
        (SCHEDULER, vec![&auth], &subscribe, 400, "Content-Type"),
        (SCHEDULER, vec![protobuf, &auth], &subscribe, 400, "not a call"),
        (SCHEDULER, vec![protobuf, &auth], "\x10\x7f", 501, "the call UNKNOWN"),
        (SCHEDULER, vec!["Content-Type: text/xml", &auth], "", 415, "protobuf"),
        (SCHEDULER, vec![JSON, &auth, "Accept: text/xml"], &subscribe, 406, "protobuf"),
        ("GET /api/v1/scheduler", vec![&auth], "", 405, "POST"),
        ("GET /master/state", vec![], "", 401, "token"),
        ("GET /version", vec![], "", 200, "1.11.0"),
    ] {
        let reply = Http::connect(&cluster.mesos_address()).ask(line, &headers, body);
        assert!(reply.status == status && reply.body.contains(words), "{headers:?} {body}: {reply:?}");
    }
    for (name, body, status, words) in [
        ("RECONCILE_OPERATIONS", json!({}), 501, "RECONCILE_OPERATIONS"),
        ("ACCEPT", json!({"operations": [{"type": "RESERVE"}]}), 501, "RESERVE"),
        ("KILL", json!(null), 400, "`kill`"),
        ("KILL", json!({}), 400, "task_id"),
    ] {
        let reply = scheduler.attempt(name, body);
        assert!(reply.status == status && reply.body.contains(words), "{name}: {reply:?}");
    }
}

#[test]
fn only_those_who_run_tasks_subscribe_and_each_has_their_own_frameworks() {
    let cluster = mesos_cluster(&[]);
    let token =
        |role| kaon_runtime::Access::load(&cluster.add_user(role, &["--role", role]).access).unwrap().token;
    let subscribe = |token: &str| {
        let credentials = json!([{"principal": "p", "secret": token}]);
        let body = call("SUBSCRIBE", json!({"framework_info": {"name": "n"}, "credentials": credentials}));
        Http::connect(&cluster.mesos_address()).ask(SCHEDULER, &[JSON], &body.to_string()).status
    };
    let (user, agent) = (token("user"), kaon_runtime::Access::load(&cluster.agent_access()).unwrap().token);
    assert_eq!([&token("viewer"), &agent, &user].map(|token| subscribe(token)), [403, 403, 200]);

    let mut admins = Scheduler::start(&cluster, json!({}));
    let mut users = Scheduler::subscribe(&cluster.mesos_address(), &user, json!({"id": admins.id}));
    users.headers[2].clone_from(&admins.headers[2]);
    assert_eq!(users.attempt("TEARDOWN", json!(null)).status, 400);
    admins.send("REVIVE", json!(null));
    about(&cluster, "token revoke user").exits(0);
    assert!(users.next("ERROR")["message"].as_str().unwrap().contains("revoked"));
}

#[test]
fn without_authentication_tasks_run_as_the_mesos_user() {
    kaon(&["master", "--mesos-no-auth"]).finish().exits(2).says("--mesos");
    if lacks_root() {
        return;
    }
    let mut cluster =
        Cluster::start(KAON, &[&MESOS[..], &["--mesos-no-auth", "--mesos-user", "daemon"]].concat());
    cluster.add_agent("a", &["--cpus", "3"]);
    let mut scheduler = Scheduler::subscribe(&cluster.mesos_address(), "an old secret", json!({}));
    let offer = scheduler.offer();
    let (mut fetching, mut rooted) = (script(&offer, "fetch", "true"), script(&offer, "root", "true"));
    fetching["command"]["uris"] = json!([{"value": cluster.state_dir().join("access.toml")}]);
    rooted["command"]["user"] = "root".into();
    scheduler.launch(
        &offer,
        &[script(&offer, "id", "[ $(id -un) = daemon ] && touch made"), fetching, rooted],
        9.0,
    );
    let mut ends = [(); 3].map(|()| scheduler.end());
    ends.sort_by_key(|status| status["task_id"]["value"].to_string());
    assert_says(&ends[0], "TASK_FAILED REASON_CONTAINER_LAUNCH_FAILED", "Permission denied");
    assert_says(&ends[1], "TASK_FINISHED", "");
    assert_says(&ends[2], "TASK_ERROR REASON_TASK_UNAUTHORIZED", "command.user");
}
