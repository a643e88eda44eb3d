//! Sums the cpus that leases hold over time, for each user and for each agent.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use kaon_schema::MilliCpus;
use rustc_hash::FxHashMap;

struct MeterEntry {
    /// It outlasts the user or the agent.
    name: Arc<str>,
    held: MilliCpus,
    /// Thousandths of cpus times microseconds, up to `since`.
    sum: u128,
    since: Duration,
}

impl MeterEntry {
    fn advance(&mut self, now: Duration) {
        self.sum += u128::from(self.held.0) * now.saturating_sub(self.since).as_micros();
        self.since = now;
    }
}

/// It has an entry for each key that holds anything, or has since the last reading.
pub(in crate::allocator) struct CpuMeter<K>(FxHashMap<K, MeterEntry>);

impl<K: Eq + Hash> CpuMeter<K> {
    pub fn new() -> Self {
        Self(FxHashMap::default())
    }

    pub fn entries(&self) -> usize {
        self.0.len()
    }

    pub fn change(&mut self, key: K, name: &str, less: MilliCpus, more: MilliCpus, now: Duration) {
        let new = || MeterEntry { name: name.into(), held: MilliCpus(0), sum: 0, since: now };
        let entry = self.0.entry(key).or_insert_with(new);
        entry.advance(now);
        entry.held.0 = (entry.held.0 + more.0).saturating_sub(less.0);
    }

    /// Adds each name's cpus times microseconds since the last reading to `out`.
    pub fn read(&mut self, now: Duration, out: &mut Vec<(Arc<str>, u64)>) {
        self.0.retain(|_, entry| {
            entry.advance(now);
            if entry.sum >= 1000 {
                out.push((entry.name.clone(), (entry.sum / 1000).try_into().unwrap_or(u64::MAX)));
                entry.sum %= 1000;
            }
            entry.held.0 > 0
        });
    }
}
