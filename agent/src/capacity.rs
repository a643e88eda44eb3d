//! What tasks may really use on this host: its cpus and memory, less what masks and cgroups withhold.

use std::fs;
use std::path::{Path, PathBuf};

use kaon_schema::{MilliCpus, Resources};

/// The cpus of a mask with that many in it, or the cgroups' quota if that is less.
pub fn usable_cpus(in_mask: usize) -> MilliCpus {
    let quotas = own_cgroups("cpu").into_iter().filter_map(|dir| {
        let v1 = || Some(format!("{} {}", read(&dir, "cpu.cfs_quota_us")?, read(&dir, "cpu.cfs_period_us")?));
        let limit = read(&dir, "cpu.max").or_else(v1)?;
        let (quota, period) = limit.split_once(' ')?;
        quota.parse::<u64>().ok()?.saturating_mul(1000).checked_div(period.parse().ok()?)
    });
    // With less than one cpu, a task of the default size could never run.
    MilliCpus(quotas.fold(in_mask as u64 * 1000, u64::min).max(1000))
}

/// The host's memory, or the cgroups' limit if that is less.
pub fn usable_mem_bytes() -> u64 {
    let host = rustix::system::sysinfo();
    let limits = own_cgroups("memory").into_iter().filter_map(|dir| {
        read(&dir, "memory.max").or_else(|| read(&dir, "memory.limit_in_bytes"))?.parse::<u64>().ok()
    });
    limits.fold(host.totalram.saturating_mul(host.mem_unit.into()), u64::min).min(Resources::MAX_MEM_BYTES)
}

fn read(dir: &Path, file: &str) -> Option<String> {
    Some(fs::read_to_string(dir.join(file)).ok()?.trim().to_owned())
}

/// The directories of this process's cgroup for a controller, and of those above it, where hosts mount them.
fn own_cgroups(controller: &str) -> Vec<PathBuf> {
    directories(&fs::read_to_string("/proc/self/cgroup").unwrap_or_default(), controller)
}

fn directories(membership: &str, controller: &str) -> Vec<PathBuf> {
    let lines = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    // Version 2 lists no controllers.
    let relevant =
        lines.filter(|(names, _)| names.is_empty() || names.split(',').any(|name| name == controller));
    let with_ancestors = relevant.flat_map(|(names, path)| {
        let mount = Path::new("/sys/fs/cgroup").join(names);
        Path::new(path.trim_start_matches('/')).ancestors().map(move |path| mount.join(path))
    });
    with_ancestors.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_looked_for_in_both_versions_and_all_the_way_up() {
        let found = directories("3:cpuset:/x\n2:cpu,cpuacct:/a/b\n0::/c\n", "cpu");
        let wanted = ["cpu,cpuacct/a/b", "cpu,cpuacct/a", "cpu,cpuacct", "c", ""];
        assert_eq!(found, wanted.map(|path| Path::new("/sys/fs/cgroup").join(path)));
    }
}
