//! What tasks may really use on this host: its cpus and memory, less what masks and cgroups withhold.

use kaon_launcher::cgroups::{Controller, MemoryLimit, ancestry, read};
use kaon_schema::{MilliCpus, Resources};

/// The number of cpus in the affinity mask, or the cgroups' quota if that is less.
pub fn usable_cpus(in_mask: usize) -> MilliCpus {
    let quotas = ancestry(Controller::Cpu).into_iter().filter_map(|dir| {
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
    let limits = MemoryLimit::all().into_iter().map(|limit| limit.bytes);
    limits.fold(host.totalram.saturating_mul(host.mem_unit.into()), u64::min).min(Resources::MAX_MEM_BYTES)
}
