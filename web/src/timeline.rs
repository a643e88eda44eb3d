//! When a job's tasks ran: an even sample of them, and how many ended in each slice of time.

use std::sync::Arc;

use kaon_client::{TaskResult, TaskState};
use serde_json::{Value, json};

const MOST_SAMPLES: usize = 400;
const MOST_SLICES: u64 = 120;

struct Sample {
    index: u64,
    agent: Option<Arc<str>>,
    state: TaskState,
    times_us: [u64; 7],
}

/// When either part is full, it halves its resolution.
pub struct Timeline {
    seen: u64,
    /// One task in this many is a sample.
    stride: u64,
    samples: Vec<Sample>,
    slice_us: u64,
    /// Those that succeeded, and the others.
    ended: Vec<[u64; 2]>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { seen: 0, stride: 1, samples: Vec::new(), slice_us: 125, ended: Vec::new() }
    }
}

impl Timeline {
    pub fn add(&mut self, result: &TaskResult) {
        if let Some(times_us) = result.report.stages_us() {
            let (index, agent, state) = (result.report.index, result.agent.clone(), result.state());
            self.count(times_us[6], state);
            self.offer(Sample { index, agent, state, times_us });
        }
    }

    pub fn to_json(&self) -> Value {
        let sample = |it: &Sample| json!({"index": it.index, "agent": it.agent.as_deref(), "state": it.state.word(), "times_us": it.times_us});
        let samples = Vec::from_iter(self.samples.iter().map(sample));
        json!({"stride": self.stride, "samples": samples, "slice_us": self.slice_us, "ended": self.ended})
    }

    fn count(&mut self, at_us: u64, state: TaskState) {
        while at_us / self.slice_us >= MOST_SLICES {
            let merge = |pair: &[[u64; 2]]| [0, 1].map(|kind| pair.iter().map(|slice| slice[kind]).sum());
            (self.ended, self.slice_us) = (self.ended.chunks(2).map(merge).collect(), self.slice_us * 2);
        }
        let at = (at_us / self.slice_us) as usize;
        self.ended.resize(self.ended.len().max(at + 1), [0; 2]);
        self.ended[at][usize::from(state != TaskState::Succeeded)] += 1;
    }

    fn offer(&mut self, sample: Sample) {
        if self.seen.is_multiple_of(self.stride) {
            if self.samples.len() == MOST_SAMPLES {
                self.samples = self.samples.drain(..).step_by(2).collect();
                self.stride *= 2;
            }
            self.samples.push(sample);
        }
        self.seen += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_tasks_are_all_counted_and_evenly_sampled_in_bounded_space() {
        let mut timeline = Timeline::default();
        for index in 0..1_000_000 {
            let state = if index % 10 == 0 { TaskState::Failed } else { TaskState::Succeeded };
            timeline.count(index * 50, state);
            timeline.offer(Sample { index, agent: None, state, times_us: [0; 7] });
        }
        timeline.count(u64::MAX, TaskState::Succeeded);
        let sampled = Vec::from_iter(timeline.samples.iter().map(|it| it.index));
        assert_eq!(sampled, Vec::from_iter((0..1_000_000).step_by(4096)));
        assert!(timeline.ended.len() as u64 <= MOST_SLICES);
        assert_eq!(
            [0, 1].map(|kind| timeline.ended.iter().map(|it| it[kind]).sum::<u64>()),
            [900_001, 100_000]
        );
    }
}
