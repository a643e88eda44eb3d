//! A flame graph of the daemons under the benchmarks.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kaon_stats::flame::{self, Profile};

/// Set for the copy of this program that `perf` runs.
const UNDER_PERF: &str = "KAON_PERF_PROFILED";
const HERTZ: u32 = 997;
/// How the names of the daemons' threads begin. Clients, floors, peers and tasks are left out.
const THREADS: &[&str] = &[
    "master-",
    "allocator",
    "store",
    "blob",
    "agent-",
    "kaon-launcher",
    "collector",
    "provisioner",
    "fetch",
    "logs",
    "prober",
    "supervisor",
    "dialer",
    "acceptor",
    "alarm",
    "http",
];

pub fn is_under_way() -> bool {
    std::env::var_os(UNDER_PERF).is_some()
}

/// Runs this program again under `perf`, which follows every process that a benchmark starts.
pub fn record(file: &Path) -> Result<()> {
    let profile = Profile::new()?;
    let unwritable = || format!("can't write {}; name a file in a writable directory", file.display());
    std::fs::File::options().append(true).create(true).open(file).with_context(unwritable)?;
    let recorder = profile.recorder(HERTZ);
    let mut perf = Command::new(&recorder[0]);
    perf.args(&recorder[1..]).arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
    ensure!(perf.env(UNDER_PERF, "1").status()?.success(), "the benchmarks failed under perf");
    let stacks = profile.stacks()?;
    let is_a_daemons = |stack: &&str| THREADS.iter().any(|name| stack.starts_with(name));
    let stacks: String = stacks.split_inclusive('\n').filter(is_a_daemons).collect();
    std::fs::write(file, flame::draw("kaon's daemons", &stacks)?).with_context(unwritable)
}
