//! The state of each task of a job, by position: its state, its attempt and, while it runs, its agent.
//!
//! Neighbouring tasks with equal entries are one run, in memory and in the store. So a job of any size is a few rows until
//! it runs.

use std::ops::Range;

use kaon_dispatch::History;
use kaon_schema::{AgentId, Report, TaskState};
use rangemap::RangeMap;

use crate::store::rows::TaskStateRun;

/// How many positions one stored row covers.
pub(crate) const PAGE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TaskEntry {
    pub state: TaskState,
    pub history: History,
    /// The agent that runs the task, or 0.
    pub agent: AgentId,
}

impl TaskEntry {
    pub fn waiting(history: History) -> Self {
        Self { state: TaskState::Waiting, history, agent: AgentId(0) }
    }

    pub fn ended(report: &Report) -> Self {
        Self { state: report.state(), ..Self::waiting(History { attempt: report.attempt, ..History::FRESH }) }
    }

    /// The attempts that have begun.
    pub fn attempts(self) -> u32 {
        self.history.attempt.saturating_sub((self.state == TaskState::Waiting).into())
    }
}

#[derive(Clone)]
pub(crate) struct TaskStateMap {
    /// Covers every position.
    runs: RangeMap<u64, TaskEntry>,
    /// How many tasks are in each state.
    pub counts: [u64; TaskState::ALL.len()],
}

impl TaskStateMap {
    pub fn new(tasks: u64) -> Self {
        let mut task_states = Self { runs: RangeMap::new(), counts: Default::default() };
        task_states.set(0..tasks, TaskEntry::waiting(History::FRESH));
        task_states
    }

    /// Returns `None` if the pages are damaged.
    pub fn load(tasks: u64, pages: &[(u64, Vec<TaskStateRun>)]) -> Option<Self> {
        let mut task_states = Self::new(tasks);
        for (page, runs) in pages {
            let mut end = page.checked_mul(PAGE).filter(|&start| start < tasks)?;
            for &TaskStateRun { skipped, count, state, attempt, retries_used, crashes, agent } in runs {
                end = Some(end + u64::from(skipped) + u64::from(count))
                    .filter(|&end| end <= tasks && attempt > 0)?;
                let (state, history) =
                    (*TaskState::ALL.get(usize::from(state))?, History { attempt, retries_used, crashes });
                task_states
                    .set(end - u64::from(count)..end, TaskEntry { state, history, agent: AgentId(agent) });
            }
        }
        Some(task_states)
    }

    pub fn page(&self, page: u64) -> Vec<TaskStateRun> {
        let mut end = page * PAGE;
        let marked =
            self.within(end..end + PAGE).filter(|(_, entry)| *entry != TaskEntry::waiting(History::FRESH));
        let run = |(
            range,
            TaskEntry { state, history: History { attempt, retries_used, crashes }, agent },
        ): (Range<u64>, TaskEntry)| {
            let skipped = (range.start - std::mem::replace(&mut end, range.end)) as u16;
            TaskStateRun {
                skipped,
                count: (range.end - range.start) as u16,
                state: state as u8,
                attempt,
                retries_used,
                crashes,
                agent: agent.0,
            }
        };
        marked.map(run).collect()
    }

    /// The position must be one of the job's.
    pub fn get(&self, position: u64) -> TaskEntry {
        *self.runs.get(&position).expect("every position has an entry")
    }

    /// The runs in a range, cut to it.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, TaskEntry)> {
        let Range { start, end } = range;
        let runs = (start < end).then(|| self.runs.overlapping(range)).into_iter().flatten();
        runs.map(move |(run, &entry)| (run.start.max(start)..run.end.min(end), entry))
    }

    pub fn set(&mut self, range: Range<u64>, entry: TaskEntry) {
        if range.is_empty() {
            return;
        }
        let mut counts = self.counts;
        for (run, old) in self.within(range.clone()) {
            counts[old.state as usize] -= run.end - run.start;
        }
        counts[entry.state as usize] += range.end - range.start;
        self.counts = counts;
        self.runs.insert(range, entry);
    }

    pub fn count(&self, state: TaskState) -> u64 {
        self.counts[state as usize]
    }

    /// Tasks that have a result other than success.
    pub fn failures(&self) -> u64 {
        self.counts[TaskState::Failed as usize..].iter().sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn task_states_read_back_from_their_pages(changes in prop::collection::vec((0..9000u64, 0..5000u64, 0..8usize, 1..3u32), 0..9)) {
            let mut task_states = TaskStateMap::new(9000);
            for (start, length, state, attempt) in changes {
                let entry = TaskEntry { state: TaskState::ALL[state], ..TaskEntry::waiting(History { attempt, ..History::FRESH }) };
                task_states.set(start..(start + length).min(9000), entry);
            }
            let loaded = TaskStateMap::load(9000, &Vec::from_iter((0..3).map(|page| (page, task_states.page(page))))).unwrap();
            prop_assert_eq!((&loaded.runs, loaded.counts, loaded.counts.iter().sum::<u64>()), (&task_states.runs, task_states.counts, 9000));
        }
    }
}
