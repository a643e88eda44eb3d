//! Offers, filters, and sharing with others.

use kaon_testbed::mesos::*;
use kaon_testbed::wait_until;
use serde_json::json;

use super::*;

pub(super) fn decline(scheduler: &mut Scheduler, offer: &Value, seconds: f64) {
    scheduler.send("DECLINE", json!({"offer_ids": [offer["id"]], "filters": {"refuse_seconds": seconds}}));
}

fn wait_for_leased_cpus(cluster: &Cluster, cpus: u64) {
    wait_until("leases to change", || about(cluster, "agents --json").json()[0]["leased_cpus"] == cpus);
}

/// The answer to a reconciliation comes after any offer that was due, so no fixed wait is needed.
#[track_caller]
pub(super) fn assert_no_offer(scheduler: &mut Scheduler) {
    scheduler.send("RECONCILE", json!({"tasks": [{"task_id": {"value": "none"}}]}));
    scheduler.update();
    assert!(scheduler.passed.is_empty(), "{:?}", scheduler.passed);
}

#[test]
fn an_offer_has_all_that_is_free_and_a_freed_cpu_is_offered_despite_a_filter() {
    let (cluster, scratch) =
        (mesos_cluster(&["--cpus 2 --mem 1GiB --label rack=r1 --resource seats=3"]), Scratch::new());
    let mut scheduler = Scheduler::start(&cluster, json!({"role": "web"}));
    let offer = scheduler.offer();
    assert_eq!(["cpus", "mem", "seats"].map(|name| scalar(&offer, name)), [2.0, 1024.0, 3.0]);
    assert_eq!((&offer["hostname"], &offer["allocation_info"]["role"]), (&json!("a"), &json!("web")));
    assert_eq!(offer["attributes"], json!([{"name": "rack", "type": "TEXT", "text": {"value": "r1"}}]));
    let address = &offer["url"]["address"];
    assert_eq!(format!("{}:{}", address["ip"].as_str().unwrap(), address["port"]), cluster.http_of("a"));
    assert!(scalar(&offer, "disk") > 0.0 && offer.to_string().contains(r#"{"begin":31000,"end":32000}"#));

    let mut first = script(&offer, "first", &scratch.gate("go"));
    first["resources"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "ports", "ranges": {"range": [{"begin": 31000, "end": 31009}]}}));
    scheduler.launch(&offer, &[first], 0.0);
    let rest = scheduler.offer();
    assert!(scalar(&rest, "cpus") == 1.0 && rest.to_string().contains(r#""begin":31010"#), "{rest}");
    scheduler.launch(&rest, &[script(&rest, "second", &scratch.gate("never"))], 3600.0);
    scratch.create("go");
    assert_eq!(scalar(&scheduler.offer(), "cpus"), 1.0);
}

#[test]
fn what_is_declined_or_suppressed_is_free_for_others_until_a_revival() {
    let cluster = mesos_cluster(&["--cpus 2"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let offer = scheduler.offer();
    decline(&mut scheduler, &offer, 0.0);
    let offer = scheduler.offer();
    decline(&mut scheduler, &offer, 4294967295.0);
    on(&cluster, "--cpus 2", &["true"]).finish().exits(0);
    wait_for_leased_cpus(&cluster, 0);
    assert_no_offer(&mut scheduler);

    scheduler.send("REVIVE", json!(null));
    let offer = scheduler.offer();
    scheduler.send("SUPPRESS", json!(null));
    scheduler.launch(&offer, &[script(&offer, "t", "true")], 0.0);
    assert_says(&scheduler.end(), "TASK_FINISHED", "");
    wait_for_leased_cpus(&cluster, 0);
    assert_no_offer(&mut scheduler);
    scheduler.send("REVIVE", json!(null));
    assert_eq!(scalar(&scheduler.offer(), "cpus"), 2.0);
}

#[test]
fn an_offer_that_is_sat_on_is_rescinded_for_a_job_a_service_or_another_framework() {
    for rival in ["run --cpus 2 -- true", "service start web --cpus 2 --wait -- sleep 600", ""] {
        let cluster = mesos_cluster(&["--cpus 2"]);
        let mut scheduler = Scheduler::start(&cluster, json!({}));
        let offer = scheduler.offer();
        match rival {
            "" => assert_eq!(scalar(&Scheduler::start(&cluster, json!({})).offer(), "cpus"), 2.0),
            words => _ = about(&cluster, words).exits(0),
        }
        assert_eq!(scheduler.next("RESCIND")["offer_id"], offer["id"]);
        scheduler.launch(&offer, &[script(&offer, "late", "true")], 0.0);
        assert_says(&scheduler.update(), "TASK_LOST REASON_INVALID_OFFERS", "rescinded");
    }
}

#[test]
fn a_framework_gets_its_share_of_a_flood_and_stays_in_its_quota() {
    let cluster = mesos_cluster(&["--cpus 4"]);
    let user = cluster.add_user("ada", &["--role", "user", "--unix-user", "nobody", "--quota", "cpus=1"]);
    let flood = submitted(&cluster, "--count 1000000", &["sleep", "0.01"]);
    wait_for_leased_cpus(&cluster, 4);
    let token = kaon_runtime::Access::load(&user.access).unwrap().token;
    let mut scheduler = Scheduler::subscribe(&cluster.mesos_address(), &token, json!({}));
    for id in 0..5 {
        let offer = scheduler.offer();
        assert_eq!(scalar(&offer, "cpus"), 1.0);
        scheduler.launch(&offer, &[script(&offer, &id.to_string(), "true")], 0.0);
        assert_says(&scheduler.end(), "TASK_FINISHED", "");
        if id == 2 {
            about(&cluster, &format!("cancel {flood}")).exits(0);
        }
    }
}

#[test]
fn an_agent_with_gpus_goes_only_to_those_who_ask_and_a_draining_one_to_nobody() {
    let cluster = mesos_cluster(&["--cpus 1 --resource gpu=4,5"]);
    let mut plain = Scheduler::start(&cluster, json!({}));
    let mut scheduler = Scheduler::start(&cluster, json!({"capabilities": [{"type": "GPU_RESOURCES"}]}));
    let offer = scheduler.offer();
    let mut task = task(&offer, "t", &[("cpus", 1.0), ("gpus", 2.0)]);
    task["command"] = json!({"value": "[ $CUDA_VISIBLE_DEVICES = 4,5 ]"});
    scheduler.launch(&offer, &[task], 0.0);
    assert_says(&scheduler.end(), "TASK_FINISHED", "");
    assert_no_offer(&mut plain);
    let offer = scheduler.offer();
    about(&cluster, "drain a --wait").exits(0);
    assert_eq!(scheduler.next("RESCIND")["offer_id"], offer["id"]);
}

#[test]
fn what_a_service_leaves_unused_is_offered_as_revocable_and_taken_back() {
    if lacks_root() {
        return;
    }
    let (cluster, scratch, sleep) = (mesos_cluster(&["--cpus 1"]), Scratch::new(), Sleep::new());
    let idle_then_busy =
        format!("until [ -e {} ]; do sleep 0.5; done; while :; do :; done", scratch.file("go"));
    cluster
        .kaon(&["service", "start", "web", "--cpus", "1", "--wait", "--shell", "--", &idle_then_busy])
        .finish()
        .exits(0);
    let mut scheduler =
        Scheduler::start(&cluster, json!({"capabilities": [{"type": "REVOCABLE_RESOURCES"}]}));
    let offer = loop {
        let offer = scheduler.offer();
        let cpus = offer["resources"].as_array().unwrap().iter().find(|it| it["name"] == "cpus").unwrap();
        assert_eq!(cpus["revocable"], json!({}));
        if cpus["scalar"]["value"].as_f64() >= Some(0.95) {
            break offer;
        }
        decline(&mut scheduler, &offer, 0.0);
    };
    let mut task = task(&offer, "t", &[("cpus", 0.95)]);
    (task["resources"][0]["revocable"], task["command"]) =
        (json!({}), json!({"value": format!("exec {sleep}")}));
    scheduler.launch(&offer, &[task], 0.0);
    sleep.wait_for(1);
    scratch.create("go");
    assert_says(&scheduler.end(), "TASK_LOST REASON_CONTAINER_PREEMPTED", "");
    // On a busy host, a process of idle priority may take longer to die than the launcher waits.
    sleep.wait_for(0);
}

#[test]
fn an_agent_that_is_only_on_offer_is_idle() {
    let mut cluster = mesos_cluster(&[]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    cluster.start_agent(&[], "a", &["--idle-timeout", "1s"]);
    let offer = scheduler.offer();
    assert_eq!(scheduler.next("RESCIND")["offer_id"], offer["id"]);
    assert!(cluster.agents.get_mut("a").unwrap().wait().success());
}

#[test]
fn a_revocable_job_runs_in_what_is_only_offered_and_gives_way_to_a_launch() {
    let (cluster, [firm, revocable]) = (mesos_cluster(&["--cpus 1"]), [Sleep::new(), Sleep::new()]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let offer = scheduler.offer();
    let _running = on(&cluster, "--revocable --shell", &[&format!("exec {revocable}")]).start();
    revocable.wait_for(1);
    scheduler.launch(&offer, &[script(&offer, "t", &format!("exec {firm}"))], 0.0);
    firm.wait_for(1);
    revocable.wait_for(0);
    on(&cluster, "--revocable", &["true"]).start().process.wait_for_log("without --revocable");
    scheduler.send("KILL", json!({"task_id": {"value": "t"}}));
    revocable.wait_for(1);
}

#[test]
fn under_a_quota_of_memory_a_task_must_ask_for_some() {
    let cluster = mesos_cluster(&["--cpus 1"]);
    let token = user(&cluster, "ada", "--quota mem=256MiB").load_access().token;
    let mut scheduler = Scheduler::subscribe(&cluster.mesos_address(), &token, json!({}));
    for (mem, verdict, words) in [(0.0, "TASK_ERROR", "`mem`"), (64.0, "TASK_FINISHED", "")] {
        let offer = scheduler.offer();
        let mut task = script(&offer, "t", "true");
        task["resources"] = resources(&[("cpus", 0.01), ("mem", mem)]);
        scheduler.launch(&offer, &[task], 0.0);
        assert_says(&scheduler.end(), verdict, words);
    }
}

#[test]
fn one_decline_filters_the_offers_of_several_agents() {
    let cluster = mesos_cluster(&["--cpus 1", "--cpus 1"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let ids = [(); 2].map(|()| scheduler.offer()["id"].take());
    scheduler.send("DECLINE", json!({"offer_ids": ids, "filters": {"refuse_seconds": 600}}));
    assert_no_offer(&mut scheduler);
    wait_for_leased_cpus(&cluster, 0);
}
