//! Real clients of Mesos and Marathon, as `tests/mesos-clients` installs them.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use kaon_testbed::skip;
use kaon_testbed::{TestUser, wait_until};

use super::*;
use crate::cluster::hosts::Host;

/// With pymesos 0.3.9 and all the others, and with pymesos 0.3.15.
const PYTHONS: [&str; 2] = ["bin/python", "newer/bin/python"];
const EXAMPLE: &str = include_str!("../../../examples/mesos_framework.py");

/// The folder of one of the parts that `tests/mesos-clients` installs.
fn home(part: &str) -> String {
    let all = std::env::var("KAON_MESOS_CLIENTS").unwrap_or("/var/cache/kaon-mesos-clients".into());
    format!("{all}/{part}")
}

/// The same, unless the test has to be skipped.
pub(super) fn installed(part: &str) -> Option<String> {
    let is_there = Path::new(&home(part)).join("recipe").exists();
    if !is_there {
        skip(&format!("what `tests/mesos-clients {part}` installs"));
    }
    is_there.then(|| home(part))
}

fn lacks_clients() -> bool {
    installed("pymesos").is_none()
}

/// Runs a script that takes the master's address and a token, from a copy in `scratch` that any account can read.
fn client(
    python: &str,
    cluster: &Cluster,
    user: &TestUser,
    scratch: &Scratch,
    (name, source): (&str, &str),
) -> Command {
    fs::write(scratch.path(name), source).unwrap();
    let mut client = Command::new(Path::new(&home("pymesos")).join(python));
    client.args([scratch.file(name), cluster.mesos_address()]).stdin(Stdio::null());
    client.env_clear().env("MESOS_SECRET", user.load_access().token);
    client
}

#[test]
fn pymesos_runs_commands_with_a_token_and_not_without() {
    if lacks_clients() {
        return;
    }
    let cluster = mesos_cluster(&["--cpus 2", "--cpus 3"]);
    let ann = user(&cluster, "ann", "");
    for python in PYTHONS {
        let scratch = Scratch::shared();
        let example = || client(python, &cluster, &ann, &scratch, ("example.py", EXAMPLE));
        let script = format!("echo $MESOS_TASK_ID >> {}; test $MESOS_TASK_ID != 7", scratch.file("ran"));
        let ran = example().args(["40", "sh", "-c", &script]).finish().exits(1);
        assert_eq!(
            ran.says("task 7: TASK_FAILED: Command exited with status 1").stdout,
            "39 of 40 tasks finished\n"
        );
        assert_eq!(sh(&format!("cat {}", scratch.file("ran"))).numbers(), Vec::from_iter(0..40));

        let refused = example().args(["1", "true"]).env("MESOS_SECRET", "wrong").finish();
        assert_ne!(refused.says("send a kaon token").code, Some(0));
    }
}

#[test]
fn pymesos_rides_through_a_restart_of_the_master() {
    if lacks_clients() {
        return;
    }
    for python in PYTHONS {
        let (mut cluster, scratch) = (mesos_cluster(&["--cpus 2"]), Scratch::new());
        let script = format!("echo $MESOS_TASK_ID >> {}; {}", scratch.file("ran"), scratch.gate("go"));
        let mut example = client(python, &cluster, &cluster.admin(), &scratch, ("example.py", EXAMPLE));
        let example = example.args(["6", "sh", "-c", &script]).start();
        wait_until("two tasks to run", || scratch.lines("ran").len() == 2);
        cluster.restart_master_with(&["--mesos", &cluster.mesos_address()]);
        scratch.create("go");
        assert_eq!(example.finish().exits(0).stdout, "6 of 6 tasks finished\n");
        assert_eq!(sh(&format!("cat {}", scratch.file("ran"))).numbers(), Vec::from_iter(0..6));
    }
}

#[test]
fn a_pymesos_executor_gets_tasks_messages_and_kills_and_ends_with_its_framework() {
    if lacks_clients() {
        return;
    }
    let (cluster, scratch) = (mesos_cluster(&["--cpus 1"]), Scratch::shared());
    let (ann, script) = (user(&cluster, "ann", ""), ("shouter.py", include_str!("clients/shouter.py")));
    for python in PYTHONS {
        let heard = client(python, &cluster, &ann, &scratch, script).finish().exits(0).stdout;
        assert_eq!(
            heard,
            "stay TASK_RUNNING\nlarge TASK_RUNNING\nlarge TASK_FINISHED\nHELLO\nstay TASK_KILLED\n"
        );
        on(&cluster, "--cpus 1", &["true"]).finish().exits(0);
    }
}

#[test]
fn mesoshttp_launches_reconciles_and_kills_with_a_token() {
    if lacks_clients() {
        return;
    }
    let (cluster, scratch) = (mesos_cluster(&["--cpus 1"]), Scratch::new());
    let script = ("plain_http.py", include_str!("clients/plain_http.py"));
    let ran = client(PYTHONS[0], &cluster, &user(&cluster, "ann", ""), &scratch, script).finish().exits(0);
    let heard = [
        "short TASK_RUNNING",
        "short TASK_FINISHED",
        "long TASK_RUNNING",
        "long TASK_RUNNING REASON_RECONCILIATION",
        "long TASK_KILLED",
    ];
    assert_eq!(Vec::from_iter(ran.stdout.lines()), heard, "{}", ran.stderr);
    cluster.master.wait_for_log("is torn down");
}

#[test]
fn the_marathon_client_creates_lists_scales_restarts_and_deletes_an_app() {
    if lacks_clients() {
        return;
    }
    let (cluster, scratch, sleep) = (mesos_cluster(&["--cpus 2"]), Scratch::shared(), Sleep::new());
    let script = ("apps.py", include_str!("clients/apps.py"));
    let mut apps = client(PYTHONS[0], &cluster, &user(&cluster, "ann", ""), &scratch, script);
    apps.arg(format!("echo $MARATHON_APP_ID $A >> {}; exec {sleep}", scratch.file("ran"))).finish().exits(0);
    assert_eq!(scratch.lines("ran"), ["/web b"; 6]);
    sleep.wait_for(0);
}

#[test]
fn dpark_counts_words_with_a_shuffle_between_three_agents() {
    if lacks_root() || lacks_clients() {
        return;
    }
    // Its executors listen on every interface.
    let ([host], scratch) = (Host::network(), Scratch::shared());
    let text: String =
        (0..6000).map(|line| format!("all {} w{}\n", ["even", "odd"][line % 2], line % 3)).collect();
    fs::write(scratch.path("words"), text).unwrap();
    fs::write(scratch.path("conf"), format!("DPARK_WORK_DIR = {:?}", scratch.file("work"))).unwrap();
    fs::write(scratch.path("word_count.py"), include_str!("clients/word_count.py")).unwrap();
    // Its processes find each other by their hosts' names, and each locks its host's work folder.
    let setup = format!(r#"hostname $0; mount -t tmpfs tmpfs {}; exec "$@""#, scratch.file("work"));
    let as_host = |name| ["unshare", "--uts", "--mount", "sh", "-ec", &setup, name];
    fs::create_dir(scratch.path("work")).unwrap();
    let counts = host.within(|| {
        let mut cluster = Cluster::start(KAON, &[&MESOS[..], &["--mesos-no-auth"]].concat());
        for name in ["127.0.0.2", "127.0.0.3", "127.0.0.4"] {
            cluster.add_wrapped_agent(&as_host(name), name, &["--cpus", "1.5", "--mem", "1G"]);
        }
        let [unshare, rest @ ..] = as_host("127.0.0.1");
        let mut dpark = Command::new(unshare);
        dpark.args(rest).args(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", "-i"]);
        dpark.args([
            "DPARK_CONF=conf",
            &format!("{}/{}", home("pymesos"), PYTHONS[0]),
            &scratch.file("word_count.py"),
        ]);
        dpark.args(["-m", &cluster.mesos_address()]).current_dir(scratch.path("")).stdin(Stdio::null());
        dpark.finish().exits(0).stdout
    });
    assert_eq!(counts, "all 6000\neven 3000\nodd 3000\nw0 2000\nw1 2000\nw2 2000\n");
}

#[test]
fn toil_runs_a_workflow_on_two_agents_and_retries_a_job_that_fails() {
    let Some(toil) = installed("toil").filter(|_| !lacks_root()) else { return };
    let ([host], scratch) = (Host::network(), Scratch::shared());
    scratch.write("workflow.py", include_str!("clients/workflow.py"));
    let ran = host.within(|| {
        let mut cluster = Cluster::start(KAON, &[&MESOS[..], &["--mesos-no-auth"]].concat());
        // Toil starts its executor by its bare name, and looks up its agents' names.
        let (path, home) = (format!("PATH={toil}/bin:/usr/bin:/bin"), format!("HOME={}", scratch.file("")));
        for name in ["127.0.0.2", "127.0.0.3"] {
            cluster
                .add_agent(name, &["--cpus", "1", "--mem", "1G", "--mesos-env", &path, "--mesos-env", &home]);
        }
        let mut leader = Command::new("setpriv");
        leader.args(["--reuid=65534", "--regid=65534", "--clear-groups", "env", "-i", &path, &home]);
        leader.args(["python", "workflow.py", "./store", "--batchSystem", "mesos", "--mesosRole", "genomes"]);
        leader.args(["--mesosEndpoint", &cluster.mesos_address(), "--retryCount", "1"]);
        leader.current_dir(scratch.path("")).stdin(Stdio::null()).finish()
    });
    assert_eq!(ran.exits(0).stdout, "13 on 127.0.0.2 127.0.0.3 as genomes\n");
    assert!(scratch.path("failed-once").exists());
}

#[test]
fn a_mesos_go_scheduler_and_its_executor_speak_protobuf() {
    let Some(go) = installed("go") else { return };
    let cluster = mesos_cluster(&["--cpus 1.5 --label rack=r1"]);
    let mut shouter = Command::new(format!("{go}/shouter"));
    shouter.arg(cluster.mesos_address()).env("MESOS_SECRET", user(&cluster, "ann", "").load_access().token);
    let ran = shouter.finish().exits(0);
    let mut heard = Vec::from_iter(ran.stdout.lines());
    heard.sort_unstable();
    let wanted = [
        "checked TASK_KILLED Command was killed",
        "checked TASK_RUNNING false 127.0.0.1",
        "checked TASK_RUNNING true 127.0.0.1",
        "executor 0",
        "large TASK_FINISHED true größe",
        "master 1.11.0",
        "message HELLO",
        "offer a 1.5 1001 r1 /slave(1)",
        "refused TASK_ERROR kaon does not support `linux_info`; leave it out",
    ];
    assert_eq!(heard, wanted);
    cluster.master.wait_for_log("is torn down");
}
