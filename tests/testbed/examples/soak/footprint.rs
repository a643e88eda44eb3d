//! What the master and the steady agent hold while they have no work.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use kaon_testbed::{Cluster, Process, WAIT_LIMIT, children_of, status_bytes};

use crate::soak_cluster::STEADY;

/// Memory may grow by this much and a tenth. What the allocator keeps of large calls comes and goes by some 3 MiB.
const MEMORY_SLACK_KIB: u64 = 4096;
/// Leases and idle cgroups linger for less than this.
const SETTLING: Duration = Duration::from_secs(12);

#[derive(Clone)]
pub struct Footprint(Vec<Figure>);

#[derive(Clone)]
struct Figure {
    name: String,
    value: u64,
    /// The most that a later value may be.
    allowed: u64,
}

impl Footprint {
    /// Measures once the cluster has settled. What is beyond `first` gets some more time to go.
    pub fn at_rest(cluster: &Cluster, trees: &[String], first: Option<&Self>) -> Self {
        let deadline = Instant::now() + WAIT_LIMIT / 2;
        loop {
            std::thread::sleep(SETTLING);
            let now = Self::measure(cluster, trees);
            if first.is_none_or(|first| now.beyond(first).is_empty()) || Instant::now() > deadline {
                return now;
            }
        }
    }

    fn measure(cluster: &Cluster, trees: &[String]) -> Self {
        let (master, agent) = (cluster.master.pid(), cluster.agents[STEADY].pid());
        let exact = |name: String, value| Figure { name, value, allowed: value };
        let mut figures = Vec::new();
        for (name, pids) in
            [("master", vec![master]), ("agent", vec![agent]), ("launchers", children_of(agent))]
        {
            let entries = |dir| pids.iter().map(|pid| count_entries(format!("/proc/{pid}/{dir}"))).sum();
            let bytes: u64 = pids.iter().map(|&pid| status_bytes(pid, "RssAnon").expect("it runs")).sum();
            let value = bytes / 1024;
            let allowed = value + value / 10 + MEMORY_SLACK_KIB;
            figures.push(Figure { name: format!("{name} KiB"), value, allowed });
            figures.push(exact(format!("{name} descriptors"), entries("fd")));
            figures.push(exact(format!("{name} threads"), entries("task")));
        }
        let processes = [family(master), family(agent)].concat();
        figures.push(exact("processes".into(), processes.len() as u64));
        figures.push(exact("cgroups".into(), cgroups_in(trees)));
        figures.push(exact("mounts".into(), mounts(&processes, &cluster.state_dir())));
        Self(figures)
    }

    /// What has grown more than it may.
    pub fn beyond(&self, first: &Self) -> Vec<String> {
        let grown = self.0.iter().zip(&first.0).filter(|(now, first)| now.value > first.allowed);
        grown.map(|(now, first)| format!("{} from {} to {}", now.name, first.value, now.value)).collect()
    }
}

impl std::fmt::Display for Footprint {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let words = |row: &[Figure]| Vec::from_iter(row.iter().map(|it| format!("{} {}", it.name, it.value)));
        let rows = Vec::from_iter(self.0.chunks(3).map(|row| format!("  {}", words(row).join(", "))));
        out.write_str(&rows.join("\n"))
    }
}

/// The name of the cgroup under which an agent makes all its others.
pub fn tree_of(agent: &Process) -> String {
    let log = agent.log();
    let name = log.split(['/', '\n']).find(|word| word.starts_with("kaon-tasks-"));
    name.expect("the agent has cgroups").into()
}

/// Counts the cgroups of these trees, in every hierarchy.
pub fn cgroups_in(trees: &[String]) -> u64 {
    fn count(dir: &Path, trees: &[String]) -> u64 {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let is_ours = trees.iter().any(|tree| dir.to_string_lossy().contains(tree));
        u64::from(is_ours) + below.map(|entry| count(&entry.path(), trees)).sum::<u64>()
    }
    count(Path::new("/sys/fs/cgroup"), trees)
}

/// Counts the mounts that name the state directory, or that these processes have and this one hasn't.
fn mounts(pids: &[u32], state_dir: &Path) -> u64 {
    let table = |pid: u32| fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
    let (own, theirs) = (table(std::process::id()), String::from_iter(pids.iter().copied().map(table)));
    let made =
        theirs.lines().filter(|line| line.contains(&*state_dir.to_string_lossy()) || !own.contains(line));
    BTreeSet::from_iter(made).len() as u64
}

/// A process and its descendants.
fn family(pid: u32) -> Vec<u32> {
    children_of(pid).into_iter().flat_map(family).chain([pid]).collect()
}

fn count_entries(dir: String) -> u64 {
    fs::read_dir(dir).expect("its process runs").count() as u64
}
