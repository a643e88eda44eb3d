//! An agent that executes its binary anew, while its work goes on.

mod calls;
mod commands;
mod process;
mod services;

use kaon_testbed::{Cluster, Process, children_of};

use crate::harness::*;

/// A cluster whose connections use TLS, and one that uses Unix sockets. Each has an agent `a` with these flags.
fn both_routes(flags: &str) -> impl Iterator<Item = Cluster> {
    [false, true].into_iter().map(move |is_local| {
        let mut cluster = Cluster::start(KAON, &["--shards", "2"]);
        if is_local {
            cluster.stay_local();
        }
        cluster.add_agent("a", &Vec::from_iter(flags.split_whitespace()));
        cluster
    })
}

fn launchers(agent: &Process) -> Vec<u32> {
    children_of(agent.pid())
}

/// One of the HTTP pages of the agent `a`.
fn page(cluster: &Cluster, path: &str) -> String {
    String::from_utf8_lossy(cluster.scraper("a").get(path).1).into()
}

/// How many processes the agent `a` measures.
pub fn measured(cluster: &Cluster) -> usize {
    serde_json::from_str::<Vec<serde_json::Value>>(&page(cluster, "/monitor/statistics"))
        .map_or(0, |all| all.len())
}

/// No agent has left the cluster, or has logged any other trouble.
#[track_caller]
pub fn assert_undisturbed(cluster: &Cluster) {
    for log in cluster.agents.values().map(Process::log) {
        assert!(log.matches(" joined ").count() == 1 && !log.contains("ERROR"), "{log}");
    }
}
