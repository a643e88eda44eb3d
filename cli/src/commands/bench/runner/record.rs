//! What a runner measured, before any statistics.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The measurements of one [`BenchPlan`](super::Plan).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BenchRecord {
    /// The runner's [`VERSION`](super::VERSION).
    pub version: u32,
    /// One for each contender, in the plan's order.
    pub series: Vec<Series>,
    /// Where they were measured.
    pub environment: BenchEnvironment,
}

/// One command's runs. The lists have an entry for each round.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Series {
    /// From just before the spawn to the end of the wait.
    pub wall_ns: Vec<u64>,
    /// Its own cpu time, and that of the children that it waited for.
    pub user_ns: Vec<u64>,
    /// As `user_ns`, in the kernel.
    pub system_ns: Vec<u64>,
    /// The peak of its largest process.
    pub max_rss_bytes: Vec<u64>,
    /// How many of the runs ended while a process that they had started ran on.
    #[serde(default)]
    pub runs_that_left_a_process: u32,
    /// Hardware events in one further run, by name.
    pub counters: BTreeMap<String, u64>,
    /// Folded stacks, if a profile was asked for.
    pub stacks: String,
}

/// The host, and its state during a comparison.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BenchEnvironment {
    pub host: String,
    pub kernel: String,
    pub architecture: String,
    pub cpu_model: String,
    /// The cpus that the commands could run on.
    pub cpus: Vec<usize>,
    /// Those cpus' frequency governors, where the host shows any.
    pub governors: Vec<String>,
    /// The load average over the minute before the start.
    pub load_average: Option<f64>,
    pub kaon_version: String,
    /// Seconds since 1970.
    pub started: u64,
    /// How long the timed rounds took.
    pub elapsed_seconds: f64,
    /// How long a hypervisor kept each of those cpus waiting meanwhile, on average.
    pub steal_seconds: Option<f64>,
    /// How long each of them ran other processes, likewise.
    pub others_seconds: Option<f64>,
    /// Linux counts the runner's own memory toward a child's peak, so none reads lower than about this.
    pub memory_floor_bytes: u64,
    /// What the agent could not do to give the commands their cores alone, in sentences.
    pub shared: Vec<String>,
}
