//! Countable and indexed resources.

use std::fs;

use kaon_client::Named;
use kaon_testbed::wait_until;

use crate::calls;
use crate::harness::*;

const SHOW: &str = "echo ${CUDA_VISIBLE_DEVICES-unset}";

#[test]
fn a_task_sees_its_own_gpus_and_no_others() {
    let mut cluster = cluster(&[]);
    cluster.add_agent("a", &["--cpus", "4", "--resource", "gpu=3,5", "--resource", "disk=/a,"]);
    let shown =
        |flags: &str, script| on(&cluster, &format!("--shell {flags}"), &[script]).finish().exits(0).stdout;
    assert_eq!(shown("", SHOW), "\n");
    assert_eq!(shown("--resource gpu=2", SHOW), "3,5\n");
    assert_eq!(
        shown("--resource gpu=1 --env CUDA_VISIBLE_DEVICES=5", "env | grep ^CUDA_VIS"),
        "CUDA_VISIBLE_DEVICES=3\n"
    );
    assert_eq!(shown("--resource disk=1 --direct", "echo $KAON_RESOURCE_DISK"), "/a\n");
    assert_eq!(shown("", "echo ${KAON_RESOURCE_DISK-unset}"), "unset\n");
}

#[test]
fn no_two_tasks_share_an_item_whichever_launcher_starts_them() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    cluster.add_agent("a", &["--cpus", "8", "--shards", "2", "--resource", "gpu=0,1,2"]);
    let held = scratch.file("$CUDA_VISIBLE_DEVICES");
    let script = format!("mkdir {held} && sleep 0.01 && rmdir {held} && {SHOW}");
    let runs = ["", "--direct", "--direct", "--direct"]
        .map(|how| on(&cluster, &format!("--count 20 --shell --resource gpu=1 {how}"), &[&script]).start());
    let mut used = Vec::from_iter(runs.into_iter().flat_map(|run| run.finish().exits(0).numbers()));
    assert_eq!(used.len(), 80);
    used.sort_unstable();
    used.dedup();
    assert_eq!(used, [0, 1, 2]);
}

#[test]
fn a_countable_resource_bounds_how_many_run() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    fs::write(scratch.path("agent.toml"), "resource = ['seats=1']\n").unwrap();
    cluster.add_agent("a", &["--cpus", "4", "--config", &scratch.file("agent.toml")]);
    let script = format!(
        "mkdir {0} && sleep 0.01 && rmdir {0} && echo ${{KAON_RESOURCE_SEATS-none}}",
        scratch.file("seat")
    );
    let ran = on(&cluster, "--count 8 --shell --resource seats=1", &[&script]).finish().exits(0);
    assert_eq!(ran.stdout, "none\n".repeat(8));
}

#[test]
fn an_agent_offers_the_gpus_that_are_visible_to_it() {
    let mut cluster = cluster(&[]);
    cluster.add_wrapped_agent(&["CUDA_VISIBLE_DEVICES=6,2"], "a", &[]);
    cluster.add_wrapped_agent(&["CUDA_VISIBLE_DEVICES=-1"], "b", &[]);
    assert_eq!(on(&cluster, "--shell --resource gpu=2", &[SHOW]).finish().exits(0).stdout, "6,2\n");
    assert_eq!(on(&cluster, "--shell --on name=b", &[SHOW]).finish().exits(0).stdout, "\n");
    let embedded = local("--shell --resource gpu=1", &[SHOW]).env("CUDA_VISIBLE_DEVICES", "4").finish();
    assert_eq!(embedded.exits(0).stdout, "4\n");
}

#[test]
fn executors_and_instances_hold_their_gpus() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    cluster.add_agent("a", &["--cpus", "4", "--resource", "gpu=0,1,2"]);
    let script = format!("{SHOW} >> {}; exec sleep 600", scratch.file("seen"));
    let file = format!("name = 'filed'\nshell = true\ncommand = '{script}'\nresources = {{ gpu = 1 }}\n");
    fs::write(scratch.path("service.toml"), file).unwrap();
    about(&cluster, &format!("service apply {}", scratch.file("service.toml"))).exits(0);
    cluster
        .kaon(&["service", "start", "flagged", "--resource", "gpu=1", "--shell", "--", &script])
        .finish()
        .exits(0);
    wait_until("both instances", || scratch.lines("seen").len() == 2);
    let mut job = calls::job();
    job.needs.named = Named::new([Named::parse_need("gpu=1").unwrap()]).unwrap();
    let pool = cluster.client().into_pool(&job).unwrap();
    let mut seen = scratch.lines("seen");
    seen.push(calls::text(pool.call(format!("sh {SHOW}"))).trim().into());
    seen.sort();
    assert_eq!(seen, ["0", "1", "2"]);
}

#[test]
fn a_task_with_several_cpus_is_told_how_many_threads_to_run() {
    let threads = |flags: &str, inherited: Option<&str>| {
        let mut run = local(&format!("-j 4 --shell {flags}"), &["echo ${OMP_NUM_THREADS-unset}"]);
        run.env_remove("OMP_NUM_THREADS").envs(inherited.map(|count| ("OMP_NUM_THREADS", count)));
        run.finish().exits(0).stdout
    };
    assert_eq!(threads("", None), "unset\n");
    assert_eq!(threads("--cpus 3.5", None), "3\n");
    assert_eq!(threads("--cpus 3 --env OMP_NUM_THREADS=7", None), "7\n");
    assert_eq!(threads("--cpus 3", Some("8")), "8\n");
}

#[test]
fn a_bad_offer_is_refused_with_its_cure() {
    kaon(&["agent", "--resource", "gpu=0,0"]).finish().exits(2).says("give each item once");
    let twice = ["agent", "--access", "unused", "--resource", "a=1", "--resource", "a=2"];
    kaon(&twice).finish().exits(2).says("give each resource once");
}
