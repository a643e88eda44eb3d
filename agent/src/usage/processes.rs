//! What the kernel says of a task's processes, and of the host's load.
//!
//! A task's cgroup would be cheaper to read. But a plain task is moved there late, and what it used until then stays behind.

use kaon_launcher::orphans::visit_descendants;
use rustix::process::Pid;

/// `/proc` counts time in `USER_HZ`, which is 100 wherever kaon runs.
const TICK_US: u64 = 10_000;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct ProcessUsage {
    /// This includes the children that have been waited for.
    pub cpu_us: u64,
    pub rss_bytes: u64,
}

impl ProcessUsage {
    /// Adds up a process and its descendants, but for the first `skipped`. There is none once they have all gone.
    pub fn of_tree(first: u32, skipped: u32) -> Option<Self> {
        let mut pids = vec![Pid::from_raw(first as i32)?];
        visit_descendants(pids[0], |pid| pids.push(pid));
        let read = |pid: &Pid| Self::parse(&std::fs::read(format!("/proc/{pid}/stat")).ok()?);
        pids.iter().skip(skipped as usize).filter_map(read).reduce(|sum, it| Self {
            cpu_us: sum.cpu_us + it.cpu_us,
            rss_bytes: sum.rss_bytes + it.rss_bytes,
        })
    }

    /// The fields are numbered as in proc_pid_stat(5). The second is a name in brackets, and may hold any bytes.
    fn parse(stat: &[u8]) -> Option<Self> {
        let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let field = |number: usize| after_name.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
        let ticks = (14..=17).map(field).sum::<Option<u64>>()?;
        Some(Self { cpu_us: ticks * TICK_US, rss_bytes: field(24)? * rustix::param::page_size() as u64 })
    }
}

/// The load average over a minute, in thousandths.
pub(crate) fn host_milli_load() -> u32 {
    /// `sysinfo` gives it with 16 binary places.
    const SHIFT: u32 = 16;
    ((rustix::system::sysinfo().loads[0] * 1000) >> SHIFT) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_looks_like_fields_changes_nothing() {
        let stat = b"7 (a) S 1 \xff) R 1 7 7 0 -1 0 0 0 0 0 100 20 3 4 20 0 1 0 55 999 5 0\n";
        let rss_bytes = 5 * rustix::param::page_size() as u64;
        assert_eq!(ProcessUsage::parse(stat), Some(ProcessUsage { cpu_us: 1_270_000, rss_bytes }));
    }
}
