//! The collector, and the agent's pages for monitors.

use std::fs;

use kaon_testbed::{Scraper, wait_for, wait_until};
use serde_json::{Value, json};

use crate::harness::*;

fn page(scraper: &mut Scraper, path: &str) -> Value {
    let (status, body) = scraper.get(path);
    assert_eq!(status, 200, "{path}");
    serde_json::from_slice(body).unwrap()
}

fn entries(scraper: &mut Scraper) -> Vec<Value> {
    serde_json::from_value(page(scraper, "/monitor/statistics")).unwrap()
}

#[test]
fn the_pages_need_the_admins_token_and_have_mesoss_other_names() {
    let cluster = cluster(&[2]);
    let (address, agent_token) =
        (cluster.http_of("a"), kaon_runtime::Access::load(&cluster.agent_access()).unwrap().token);
    let mut scraper = cluster.scraper("a");
    wait_until("the first snapshot", || scraper.get("/state").0 == 200);
    for token in ["", "wrong", &agent_token] {
        let status = |path| Scraper::new(&address, token).get(path).0;
        assert_eq!(["/health", "/state", "/monitor/statistics", "/other"].map(status), [200, 401, 401, 404]);
    }
    for prefix in ["", "/slave(1)", "/slave%281%29"] {
        for suffix in ["", ".json"] {
            assert_eq!(page(&mut scraper, &format!("{prefix}/monitor/statistics{suffix}?x=1")), json!([]));
            let state = page(&mut scraper, &format!("{prefix}/state{suffix}"));
            assert_eq!(
                (&state["pid"], &state["resources"]["cpus"]),
                (&json!(format!("slave(1)@{address}")), &json!(2.0))
            );
        }
    }
}

#[test]
fn a_services_use_is_measured_and_both_pages_name_it_alike() {
    if lacks_root() {
        return;
    }
    let (cluster, sleep) = (cluster(&[2]), Sleep::new());
    let script = format!("x=$(head -c 20000000 /dev/zero | tr '\\0' x); {sleep} & {sleep} & wait");
    cluster
        .kaon(&[
            "service", "start", "web", "--cpus", "0.5", "--mem", "256MiB", "--ports", "1", "--shell", "--",
            &script,
        ])
        .finish()
        .exits(0);
    sleep.wait_for(2);
    let mut scraper = cluster.scraper("a");
    let entry = wait_for("a sample", || {
        entries(&mut scraper).pop().filter(|it| {
            it["statistics"]["processes"] == 3
                && it["statistics"]["mem_rss_bytes"].as_u64() > Some(20_000_000)
        })
    });
    let number =
        |key: &str| entry["statistics"][key].as_f64().unwrap_or_else(|| panic!("no {key} in {entry}"));
    assert_eq!(
        ["cpus_limit", "mem_limit_bytes", "threads", "cpus_nr_throttled"].map(number),
        [0.5, 268_435_456.0, 3.0, 0.0]
    );
    assert!(
        number("cpus_user_time_secs") + number("cpus_system_time_secs") > 0.0 && number("timestamp") > 1e9
    );
    assert!(number("mem_total_bytes") >= number("mem_rss_bytes"));

    let framework = page(&mut scraper, "/state")["frameworks"][0].take();
    let (executor, task) = (&framework["executors"][0], &framework["executors"][0]["tasks"][0]);
    assert_eq!(
        [&framework["id"], &executor["id"], &task["id"]],
        ["framework_id", "executor_id", "source"].map(|key| &entry[key])
    );
    assert_eq!(
        (&framework["name"], &task["state"], &task["resources"]["mem"]),
        (&json!("web"), &json!("TASK_RUNNING"), &json!(256.0))
    );
    about(&cluster, "service remove web").exits(0);
    wait_until("its end", || {
        entries(&mut scraper).is_empty() && page(&mut scraper, "/state")["frameworks"] == json!([])
    });
}

#[test]
fn a_plain_task_is_measured_with_its_children_once_it_has_turned_out_long() {
    if lacks_root() {
        return;
    }
    let (cluster, sleep) = (cluster(&[1]), Sleep::new());
    let _running = on(&cluster, "--shell", &[&format!("{sleep} & setsid {sleep} & wait")]).start();
    let mut scraper = cluster.scraper("a");
    wait_until("a sample", || {
        entries(&mut scraper).pop().is_some_and(|it| it["statistics"]["processes"] == 3)
    });
}

#[test]
fn tasks_that_end_under_the_collector_are_no_error_and_leave_no_file_open() {
    let cluster = cluster(&[40]);
    let (mut scraper, agent) = (cluster.scraper("a"), &cluster.agents["a"]);
    for flags in ["", "--mem 16MiB"] {
        let mut running = on(&cluster, &format!("--array 200-399 {flags}"), &["sleep", "0.{index}"]).start();
        wait_until("the job's end", || {
            (entries(&mut scraper), running.process.child.try_wait().unwrap().is_some()).1
        });
        running.finish().exits(0);
    }
    let files = || {
        fs::read_dir(format!("/proc/{}/fd", agent.child.id()))
            .unwrap()
            .flatten()
            .flat_map(|it| fs::read_link(it.path()))
    };
    wait_until("an empty page", || {
        entries(&mut scraper).is_empty() && !files().any(|file| file.starts_with("/sys/fs/cgroup"))
    });
    assert!(!agent.log().contains("ERROR"), "{}", agent.log());
}
