//! What a change of leader keeps.

use kaon_schema::Message;
use kaon_schema::message::ListJobs;
use kaon_testbed::mesos::{Http, Scheduler, basic, script};
use kaon_testbed::{Scraper, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::*;

/// Long enough that a leader on a loaded machine doesn't lose its lease by accident.
const LEASE: &str = "--etcd-lease 4s";

/// Four tasks, of which two run and wait for the file `go`.
fn gated_job(cluster: &Cluster, scratch: &Scratch) -> String {
    let script =
        format!("echo {{index}} >> {}; {}; echo out {{index}}", scratch.file("ran"), scratch.gate("go"));
    let job = submitted(cluster, "--count 4 --shell", &[&script]);
    wait_until("two tasks to run", || scratch.lines("ran").len() == 2);
    job
}

#[track_caller]
fn assert_each_ran_once(cluster: &Cluster, scratch: &Scratch, job: &str) {
    about(cluster, &format!("wait {job}")).exits(0);
    assert_eq!(sh(&format!("cat {}", scratch.file("ran"))).numbers(), [0, 1, 2, 3]);
    assert_eq!(about(cluster, &format!("results {job} --json")).column("attempts"), [1; 4]);
    assert_eq!(about(cluster, &format!("logs {job} 3")).exits(0).stdout, "out 3\n");
}

#[test]
fn a_killed_leader_costs_no_task_no_output_no_service_and_no_token() {
    let Some(etcd) = etcd(3, &[]) else { return };
    let (mut cluster, scratch, sleep) = (elected(&etcd, 2, LEASE), Scratch::new(), Sleep::new());
    let early = submitted(&cluster, "--shell", &["seq 300000"]);
    about(&cluster, &format!("wait {early}")).exits(0);
    cluster.add_agent("b", &["--cpus", "0.1"]);
    let (job, ada) = (gated_job(&cluster, &scratch), user(&cluster, "ada", ""));
    about(&cluster, &format!("service start web -- {sleep}")).exits(0);
    sleep.wait_for(1);
    let waiter = cluster.kaon(&["wait", &job]).start();

    cluster.master.signal(Signal::KILL);
    scratch.create("go");
    assert_eq!(ada.about("jobs --json").exits(0).json().len(), 2);
    waiter.finish().exits(0);
    assert_each_ran_once(&cluster, &scratch, &job);
    assert_eq!(about(&cluster, &format!("logs {early}")).exits(0).stdout, sh("seq 300000").stdout);
    wait_until("its instance", || about(&cluster, "service list --json").column("running") == [1]);
    let service = about(&cluster, "service status web --json").json().remove(0);
    assert_eq!((sleep.running(), &service["members"][0]["restarts"]), (1, &json!(0)), "{service}");
}

#[test]
fn a_paused_leader_is_left_and_stands_by_when_it_wakes() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let (mut cluster, scratch) = (elected(&etcd, 1, &format!("{LEASE} --agent-timeout 1h")), Scratch::new());
    let job = gated_job(&cluster, &scratch);
    cluster.add_agent("b", &["--cpus", "0.5"]);
    // It has no timeout that would end its wait.
    let script = format!("echo >> {}; {}; echo out", scratch.file("attached"), scratch.gate("go"));
    let attached = on(&cluster, "--cpus 0.5 --count 3 --shell", &[&script]).start();
    scratch.wait_for("attached");

    cluster.master.signal(Signal::STOP);
    scratch.create("go");
    assert_each_ran_once(&cluster, &scratch, &job);
    assert_eq!((attached.finish().exits(0).stdout, scratch.lines("attached").len()), ("out\n".repeat(3), 3));
    cluster.master.signal(Signal::CONT);
    cluster.master.wait_for_log(&format!("stands by, and {} leads", cluster.standbys[0].logged("listen")));
    assert_each_ran_once(&cluster, &scratch, &job);

    // A leader that is told to stop hands over to a standby.
    cluster.standbys[0].signal(Signal::TERM);
    cluster.master.wait_for_log("epoch=3");
    on(&cluster, "", &["true"]).finish().exits(0);
}

#[test]
fn while_etcd_is_away_work_goes_on_and_a_submit_says_why_it_fails() {
    let Some(mut etcd) = etcd(3, &[]) else { return };
    let (mut cluster, scratch) = (elected(&etcd, 1, ""), Scratch::new());
    let job = gated_job(&cluster, &scratch);
    etcd.members[0].signal(Signal::KILL);
    let other = submitted(&cluster, "", &["true"]);

    assert!(
        about(&cluster, "doctor")
            .stdout
            .contains(&format!("standing by: {}", cluster.standbys[0].logged("listen")))
    );
    etcd.members[1].signal(Signal::KILL);
    // The leader doesn't know yet, so this one's outcome is open until etcd is back.
    let mut under_way = submit(&cluster, "", &["true"]).start();
    wait_until("doctor to know", || about(&cluster, "doctor").stdout.contains("the leader can't reach etcd"));
    submit(&cluster, "", &["true"])
        .finish()
        .exits(125)
        .says("etcd at http")
        .says("more than half of etcd's members");
    cluster.add_agent("b", &["--cpus", "1"]);
    on(&cluster, "--count 10", &["true"]).finish().exits(0);
    about(&cluster, &format!("explain {job}")).exits(0);
    scratch.create("go");

    [0, 1].into_iter().for_each(|member| etcd.restart(member));
    assert_each_ran_once(&cluster, &scratch, &job);
    about(&cluster, &format!("wait {other}")).exits(0);
    let is_stored = under_way.process.wait().success();
    assert!(!under_way.process.log().contains("may yet take effect"), "{}", under_way.process.log());
    assert_eq!(about(&cluster, "jobs --json").json().len(), 2 + usize::from(is_stored));
}

#[test]
fn a_leader_that_may_be_cut_off_shows_nothing_stale() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let cluster = elected(&etcd, 1, "--etcd-lease 2s");
    submitted(&cluster, "", &["true"]);
    cluster.standbys[0].signal(Signal::STOP);
    etcd.members[0].signal(Signal::STOP);
    let mut link = cluster.load_access().dial(0).unwrap();
    let mut is_refused = || {
        link.send(ListJobs::default());
        matches!(link.receive(None).unwrap(), Message::Denied(denied) if denied.is_unsettled)
    };
    wait_until("it to refuse", &mut is_refused);
    let lister = cluster.kaon(&["jobs", "--json"]).start();
    // Its standby shows that nobody has taken over.
    cluster.standbys[0].signal(Signal::CONT);
    assert_eq!(lister.finish().exits(0).json().len(), 1);
    etcd.members[0].signal(Signal::CONT);
}

#[test]
fn a_client_learns_of_a_standby_that_starts_after_it() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let flags = format!("--etcd {} {LEASE} --agent-timeout 1h", etcd.urls());
    let (mut cluster, scratch) = (elected_with(0, &flags), Scratch::new());
    // The master's own file would come to list the standby.
    std::fs::copy(cluster.access(), scratch.path("access")).unwrap();
    let script = format!("echo >> {}; {}", scratch.file("ran"), scratch.gate("go"));
    let run =
        on(&cluster, &format!("--access {} --count 3 --shell", scratch.file("access")), &[&script]).start();
    scratch.wait_for("ran");
    cluster.add_agent("away", &["--cpus", "0.1"]);
    cluster.add_standby(&Vec::from_iter(flags.split(' ')));
    cluster.master.wait_for_log(&cluster.standbys[0].logged("listen"));
    about(&cluster, "agents").exits(0);

    cluster.agents["away"].signal(Signal::STOP);
    cluster.master.signal(Signal::STOP);
    scratch.create("go");
    wait_until("a to be back", || about(&cluster, "agents --json").column("state") == ["up", "reconnecting"]);
    cluster.agents["away"].signal(Signal::CONT);
    run.finish().exits(0);
    assert_eq!(scratch.lines("ran").len(), 3);
}

#[test]
fn a_framework_is_sent_to_the_leader_and_hears_no_loss_from_a_deposed_one() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let (cluster, sleep) = (elected(&etcd, 1, &format!("{LEASE} --mesos 127.0.0.1:0")), Sleep::new());
    let (standby, token) = (&cluster.standbys[0], cluster.load_access().token);
    for (port, path) in [("mesos", "/api/v1/scheduler"), ("http", "/api/v1/jobs?limit=1")] {
        let reply = Http::connect(&standby.logged(port)).ask(&format!("POST {path}"), &[], "{}");
        let location = format!("//{}{path}", cluster.master.logged(port));
        assert_eq!((reply.status, reply.header("Location")), (307, Some(&*location)));
        assert_eq!(Http::connect(&standby.logged(port)).ask("GET /health", &[], "").status, 200);
    }
    let app = json!({"id": "app", "cmd": "true", "instances": 0}).to_string();
    let headers = [&*basic(&token), "Content-Type: application/json"];
    assert_eq!(Http::connect(&standby.logged("mesos")).ask("POST /v2/apps", &headers, &app).status, 201);
    for (master, leads) in [(&cluster.master, 1), (standby, 0)] {
        let mut scraper = Scraper::new(&master.logged("http"), &token);
        assert!(
            String::from_utf8_lossy(scraper.get("/metrics").1)
                .contains(&format!("\nkaon_master_leads {leads}\n"))
        );
    }
    let mut first = Scheduler::start(&cluster, json!({"failover_timeout": 3600}));
    let offer = first.offer();
    first.launch(&offer, &[script(&offer, "t", &format!("exec {sleep}"))], 3600.0);
    assert_eq!(first.update()["state"], "TASK_RUNNING");

    cluster.master.signal(Signal::STOP);
    wait_for_lead(standby);
    let mut second = Scheduler::subscribe(&standby.logged("mesos"), &token, json!({"id": first.id}));
    second.send("RECONCILE", json!({"tasks": [{"task_id": {"value": "t"}}]}));
    assert_eq!(second.update()["state"], "TASK_RUNNING");
    cluster.master.signal(Signal::CONT);
    while let Some(event) = first.events.event() {
        assert!(!["UPDATE", "FAILURE"].contains(&event["type"].as_str().unwrap()), "{event}");
    }
    assert_eq!(sleep.running(), 1);
}

#[test]
fn a_direct_run_and_sent_files_in_a_shared_library_outlast_a_leader() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let scratch = Scratch::new();
    let mut cluster = elected(&etcd, 1, &format!("{LEASE} --library-dir {}", scratch.file("library")));
    std::fs::write(scratch.path("sent"), "hello\n").unwrap();
    let job = submitted(&cluster, &format!("--on name=b --send {}", scratch.file("sent")), &["cat", "sent"]);
    let script = format!("touch {}; {}", scratch.file("began"), scratch.gate("go"));
    let direct = on(&cluster, "--direct --count 6 --shell", &[&script]).start();
    scratch.wait_for("began");

    cluster.master.signal(Signal::STOP);
    wait_for_lead(&cluster.standbys[0]);
    cluster.add_agent("b", &["--cpus", "1"]);
    scratch.create("go");
    direct.finish().exits(0);
    assert_eq!(about(&cluster, &format!("logs {job} --follow")).exits(0).stdout, "hello\n");
}

#[test]
fn sent_and_returned_files_outlast_a_leader_and_its_disk() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let (mut cluster, dir, shared) = (elected(&etcd, 1, LEASE), Scratch::new(), noise(3 << 20));
    dir.write("shared", &shared);
    dir.write("own0", "own");
    let flags = "--name late --on name=b --send shared --send own{index} --return both --shell";
    dir.run(submit(&cluster, flags, &["cat shared own0 > both"])).exits(0);
    dir.run(submit(&cluster, "--name early --return made --wait", &["touch", "made"])).exits(0);
    cluster.master.signal(Signal::KILL);
    std::fs::remove_dir_all(cluster.state_dir().join("parcels")).unwrap();
    wait_for_lead(&cluster.standbys[0]);
    about(&cluster, "jobs").exits(0);
    cluster.add_agent("b", &["--cpus", "1"]);
    about(&cluster, "wait late").exits(0);
    for job in ["late", "early"] {
        dir.run(cluster.kaon(&["fetch", job])).exits(0);
    }
    assert!(std::fs::read(dir.path("both")).unwrap() == [&shared[..], b"own"].concat());
    assert!(dir.path("made").exists());
}
