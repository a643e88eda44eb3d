//! Mesos frameworks.

mod calls;
mod clients;
mod executors;
mod failures;
mod health;
mod java;
mod marathon;
mod monitoring;
mod networks;
mod offers;
mod reloads;
mod roles;
mod tasks;

use kaon_testbed::Cluster;
use kaon_testbed::mesos::{Scheduler, script};
use serde_json::Value;

use crate::harness::*;

const MESOS: [&str; 2] = ["--mesos", "127.0.0.1:0"];

/// A master that serves frameworks, and an agent for each of these lists of flags, named `a`, `b` and so on.
fn mesos_cluster(agents: &[&str]) -> Cluster {
    let mut cluster = Cluster::start(KAON, &MESOS);
    for (name, flags) in ('a'..).zip(agents) {
        cluster.add_agent(&name.to_string(), &Vec::from_iter(flags.split_whitespace()));
    }
    cluster
}

/// Launches a task that sleeps, in the next offer, and waits until it runs.
#[track_caller]
fn start_sleeper(scheduler: &mut Scheduler, id: &str, sleep: &Sleep) -> Value {
    let (offer, before) = (scheduler.offer(), sleep.running());
    scheduler.launch(&offer, &[script(&offer, id, &format!("exec {sleep}"))], 0.0);
    let status = scheduler.update();
    assert_eq!(status["state"], "TASK_RUNNING", "{status}");
    sleep.wait_for(before + 1);
    status
}

/// A status update's state, its reason if it has one, and its message.
fn verdict(status: &Value) -> String {
    ["state", "reason", "message"].map(|key| status[key].as_str().unwrap_or_default()).join(" ")
}

#[track_caller]
fn assert_says(status: &Value, start: &str, words: &str) {
    assert!(
        verdict(status).starts_with(start) && verdict(status).contains(words),
        "{start} … {words}: {status}"
    );
}
