//! Where each task of a job stands, by position. Neighbours that stand alike take one entry, in memory and in the store.

use std::ops::Range;

use kaon_dispatch::History;
use kaon_schema::{AgentId, Report, TaskState};
use rangemap::RangeMap;

use crate::store::rows::Run;

/// Positions in one stored row.
pub(crate) const PAGE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub state: TaskState,
    pub history: History,
    /// Of a running task.
    pub agent: AgentId,
}

impl Mark {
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
pub(crate) struct Marks {
    /// It has every position.
    runs: RangeMap<u64, Mark>,
    /// By state.
    pub counts: [u64; TaskState::ALL.len()],
}

impl Marks {
    pub fn new(tasks: u64) -> Self {
        let mut marks = Self { runs: RangeMap::new(), counts: Default::default() };
        marks.set(0..tasks, Mark::waiting(History::FRESH));
        marks
    }

    /// `None` if the pages make no sense.
    pub fn load(tasks: u64, pages: &[(u64, Vec<Run>)]) -> Option<Self> {
        let mut marks = Self::new(tasks);
        for (page, runs) in pages {
            let mut end = page.checked_mul(PAGE).filter(|&start| start < tasks)?;
            for &Run { skipped, count, state, attempt, retries_used, crashes, agent } in runs {
                end = Some(end + u64::from(skipped) + u64::from(count))
                    .filter(|&end| end <= tasks && attempt > 0)?;
                let (state, history) =
                    (*TaskState::ALL.get(usize::from(state))?, History { attempt, retries_used, crashes });
                marks.set(end - u64::from(count)..end, Mark { state, history, agent: AgentId(agent) });
            }
        }
        Some(marks)
    }

    pub fn page(&self, page: u64) -> Vec<Run> {
        let mut end = page * PAGE;
        let marked = self.within(end..end + PAGE).filter(|(_, mark)| *mark != Mark::waiting(History::FRESH));
        let run = |(range, Mark { state, history: History { attempt, retries_used, crashes }, agent }): (
            Range<u64>,
            Mark,
        )| {
            let skipped = (range.start - std::mem::replace(&mut end, range.end)) as u16;
            Run {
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
    pub fn get(&self, position: u64) -> Mark {
        *self.runs.get(&position).expect("every position has a mark")
    }

    /// The runs in a range, cut to it.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, Mark)> {
        let Range { start, end } = range;
        let runs = (start < end).then(|| self.runs.overlapping(range)).into_iter().flatten();
        runs.map(move |(run, &mark)| (run.start.max(start)..run.end.min(end), mark))
    }

    pub fn set(&mut self, range: Range<u64>, mark: Mark) {
        if range.is_empty() {
            return;
        }
        let mut counts = self.counts;
        self.within(range.clone()).for_each(|(run, old)| counts[old.state as usize] -= run.end - run.start);
        counts[mark.state as usize] += range.end - range.start;
        self.counts = counts;
        self.runs.insert(range, mark);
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
        fn marks_read_back_from_their_pages(changes in prop::collection::vec((0..9000u64, 0..5000u64, 0..8usize, 1..3u32), 0..9)) {
            let mut marks = Marks::new(9000);
            for (start, length, state, attempt) in changes {
                let mark = Mark { state: TaskState::ALL[state], ..Mark::waiting(History { attempt, ..History::FRESH }) };
                marks.set(start..(start + length).min(9000), mark);
            }
            let loaded = Marks::load(9000, &Vec::from_iter((0..3).map(|page| (page, marks.page(page))))).unwrap();
            prop_assert_eq!((&loaded.runs, loaded.counts, loaded.counts.iter().sum::<u64>()), (&marks.runs, marks.counts, 9000));
        }
    }
}
