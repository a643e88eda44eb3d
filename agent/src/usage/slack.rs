//! What services leave unused, and whether the host is short of memory.

use std::fs::File;
use std::time::{Duration, Instant};

use kaon_launcher::cgroups::{CgroupUsage, text};
use kaon_runtime::saved::{As, Monotonic, Same};
use kaon_schema::{MilliCpus, Resources};
use serde::{Deserialize, Serialize};

/// How long a peak of use, or of pressure, counts after its end.
const PEAK_LIFETIME: Duration = Duration::from_secs(10);
/// Some task stalls on memory for this share of the time, in percent.
const HIGH_STALL: f64 = 10.0;
/// Less than one part in this many of the host's memory is available.
const LOW_MEMORY: u64 = 20;

/// The highest recent use of one resource, in tenths of what is reserved.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Peak(#[serde(with = "As::<Option<(Same, Monotonic)>>")] Option<(u64, Instant)>);

impl Peak {
    /// Takes a sample, and returns the tenths that the peak leaves unused.
    fn unused_tenths(&mut self, tenths: u64, now: Instant) -> u64 {
        self.0.take_if(|&mut (peak, until)| peak <= tenths || until <= now);
        let (peak, _) = *self.0.get_or_insert((tenths, now + PEAK_LIFETIME));
        10 - peak.min(10)
    }
}

/// Estimates what an instance leaves unused. Counting in tenths and by peaks makes the estimate change seldom, and fall
/// at once.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RecentPeaks {
    needs: Resources,
    /// The last sample's time and cpu time.
    #[serde(with = "As::<Option<(Monotonic, Same)>>")]
    last: Option<(Instant, u64)>,
    cpu: Peak,
    memory: Peak,
}

impl RecentPeaks {
    pub fn new(needs: Resources) -> Self {
        Self { needs, last: None, cpu: Peak::default(), memory: Peak::default() }
    }

    /// Nothing is unused until there are two samples.
    pub fn unused(&mut self, usage: &CgroupUsage, now: Instant) -> Resources {
        let cpu_us = usage.cpu_us[0] + usage.cpu_us[1];
        let Some((then, earlier_us)) = self.last.replace((now, cpu_us)) else { return Resources::default() };
        let milli_cpus = cpu_us.saturating_sub(earlier_us) * 1000 / (now - then).as_micros().max(1) as u64;
        let Resources { milli_cpus: MilliCpus(own_cpus), mem_bytes: own_bytes, .. } = self.needs;
        // Cpu comes back the moment that it is wanted, and memory only by an eviction. So memory gets a margin.
        let memory = self.memory.unused_tenths((usage.mem_bytes * 25 / 2).div_ceil(own_bytes.max(1)), now);
        let cpu = self.cpu.unused_tenths(milli_cpus * 10 / own_cpus.max(1), now);
        Resources::new(MilliCpus(own_cpus * cpu / 10), own_bytes / 10 * memory)
    }
}

pub(super) struct MemoryPressure {
    stalls: Option<File>,
    memory: Option<File>,
    until: Option<Instant>,
}

impl MemoryPressure {
    pub fn open() -> Self {
        let [stalls, memory] = ["/proc/pressure/memory", "/proc/meminfo"].map(|path| File::open(path).ok());
        Self { stalls, memory, until: None }
    }

    pub fn is_high(&mut self, now: Instant, buffer: &mut Vec<u8>) -> bool {
        let mut shows = |file: &Option<File>, is_high: fn(&str) -> Option<bool>| {
            file.as_ref().and_then(|file| is_high(text(file, buffer).ok()?)) == Some(true)
        };
        if shows(&self.stalls, stalls_much) || shows(&self.memory, is_short) {
            self.until = Some(now + PEAK_LIFETIME);
        }
        self.until.is_some_and(|until| now < until)
    }
}

fn stalls_much(pressure: &str) -> Option<bool> {
    Some(pressure.strip_prefix("some avg10=")?.split(' ').next()?.parse::<f64>().ok()? > HIGH_STALL)
}

fn is_short(meminfo: &str) -> Option<bool> {
    let field = |name| {
        meminfo
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    Some(field("MemAvailable:")? < field("MemTotal:")? / LOW_MEMORY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rise_in_use_counts_at_once_and_a_fall_only_later() {
        let (mut peaks, start) = (RecentPeaks::new(Resources::new(MilliCpus(2000), 1000)), Instant::now());
        let mut unused = |second, cpu_ms: u64, mem_bytes| {
            let usage = CgroupUsage { cpu_us: [cpu_ms * 1000, 0], mem_bytes, ..CgroupUsage::default() };
            let unused = peaks.unused(&usage, start + Duration::from_secs(second));
            (unused.milli_cpus.0, unused.mem_bytes)
        };
        assert_eq!([unused(0, 0, 0), unused(1, 10, 400)], [(0, 0), (2000, 500)]);
        assert_eq!([unused(2, 1510, 900), unused(3, 1510, 0)], [(600, 0), (600, 0)]);
        assert_eq!(unused(12, 1510, 0), (2000, 1000));
    }

    #[test]
    fn pressure_is_read_from_the_kernels_files() {
        assert_eq!(stalls_much("some avg10=12.50 avg60=0.00 avg300=0.00 total=1\n"), Some(true));
        assert_eq!(stalls_much("some avg10=0.31 avg60=40.00 avg300=0.00 total=1\n"), Some(false));
        assert_eq!(is_short("MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable:   49 kB\n"), Some(true));
        assert_eq!(is_short("MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable:  500 kB\n"), Some(false));
    }
}
