//! How many tasks to queue at an agent, so that the next starts as the last one ends.

use kaon_schema::limits;

/// The queue holds about this much work per slot, so a lease whose tasks are longer gets fewer, then none.
const WORK_US: u64 = 100_000;
const MOST_COMMANDS_PER_SLOT: u64 = 128;
/// After this many tasks, the mean has all but forgotten those before them.
pub(crate) const MEMORY_TASKS: u32 = 64;

/// A running mean of a job's task times.
#[derive(Default)]
pub(crate) struct Prefetch {
    mean_run_us: Option<u64>,
    /// Calls can be a thousand times shorter than commands.
    is_for_calls: bool,
}

impl Prefetch {
    pub fn new(is_for_calls: bool) -> Self {
        Self { mean_run_us: None, is_for_calls }
    }

    pub fn observe(&mut self, run_us: u64) {
        self.mean_run_us =
            Some(self.mean_run_us.map_or(run_us, |mean| mean.saturating_mul(7).saturating_add(run_us) / 8));
    }

    /// Nothing is queued until a task has been measured.
    pub fn depth(&self, slots: u32) -> u32 {
        let Some(mean_run_us) = self.mean_run_us else { return 0 };
        let slots = u64::from(slots);
        let most = if self.is_for_calls { u64::MAX } else { slots * MOST_COMMANDS_PER_SLOT };
        let depth = (slots * WORK_US / mean_run_us.max(1)).min(most);
        depth.min(limits::PREFETCH_TASKS.into()) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_follows_task_time_down_to_none() {
        let mut prefetch = Prefetch::default();
        assert_eq!(prefetch.depth(4), 0);
        prefetch.observe(1000);
        assert_eq!(prefetch.depth(4), 400);
        (0..2).for_each(|_| prefetch.observe(2_000_000));
        assert_eq!(prefetch.depth(4), 0);
    }
}
