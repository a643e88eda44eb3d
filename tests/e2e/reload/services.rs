//! Services and containers.

use kaon_testbed::{wait_for, wait_until};
use serde_json::{Value, json};

use super::*;

#[track_caller]
fn member(cluster: &Cluster) -> Value {
    about(cluster, "service status web --json").exits(0).json().remove(0)["members"][0].clone()
}

#[test]
fn an_instance_keeps_its_process_its_log_and_its_checks() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    scratch.write("server.py", include_str!("../services/server.py"));
    let server =
        format!("python3 -IS {} 127.0.0.1 $PORT {}", scratch.file("server.py"), scratch.file("status"));
    let script = format!("{server} & {}; seq 200000; wait", scratch.gate("go"));
    let flags = "--wait --ports 1 --health-http /ready --health-interval 10ms --health-timeout 1m --shell";
    cluster.kaon(&["service", "start", "web"]).args(flags.split(' ')).args(["--", &script]).finish().exits(0);
    cluster.while_reloading(|| {
        scratch.create("go");
        wait_until("its log", || about(&cluster, "service logs web").stdout.ends_with("200000\n"));
    });
    let log = about(&cluster, "service logs web").stdout;
    assert!(
        log.lines()
            .map(|line| line.rsplit(['\t', ' ']).next().unwrap().parse::<u32>().unwrap())
            .eq(1..=200_000)
    );
    assert_eq!(json!(["restarts", "health"].map(|key| member(&cluster)[key].clone())), json!([0, "healthy"]));
    scratch.write("status", "500");
    wait_until("its check to fail", || member(&cluster)["restarts"] != 0);
    assert_undisturbed(&cluster);
}

#[test]
fn containers_go_on_and_new_ones_start() {
    let Some(cluster) = with_busybox("--cpus 2", |image| image) else { return };
    let (sleep, agent) = (Sleep::new(), &cluster.agents["a"]);
    let flags =
        format!("--wait --instances 5 --health-interval 20ms --health-timeout 1m --mem 64MiB -- {sleep}");
    start_in_container(&cluster, "true", &flags).finish().exits(0);
    let first = launchers(agent)[0];
    let containers = wait_for("no check to run", || Some(children_of(first)).filter(|all| all.len() == 5));
    let ran = cluster.while_reloading(|| in_container(&cluster, "--count 40", "echo {index}"));
    assert_eq!(ran.exits(0).numbers(), Vec::from_iter(0..40));
    assert!(
        containers.iter().all(|pid| children_of(first).contains(pid)) && member(&cluster)["restarts"] == 0
    );
    about(&cluster, "service stop web --wait").exits(0);
    wait_until("the old launchers to end", || launchers(agent).len() == 1);
    in_container(&cluster, "--mem 64MiB", "true").exits(0);
    assert_undisturbed(&cluster);
}
