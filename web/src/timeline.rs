//! When a job's tasks ran: an even sample of them, and how many ended in each slice of time.

use std::sync::Arc;

use kaon_client::{TaskResult, TaskState};
use serde_json::{Value, json};

const MAX_SAMPLES: usize = 400;
const MAX_SLICES: u64 = 120;

struct TaskSample {
    index: u64,
    agent: Option<Arc<str>>,
    state: TaskState,
    times_us: [u64; 7],
}

/// How many tasks ended in one slice of time. In JSON it is a pair of numbers.
#[derive(Clone, Copy, Default)]
struct EndedCounts {
    succeeded: u64,
    unsuccessful: u64,
}

/// When the samples or the slices reach their limit, their resolution is halved.
pub struct SampledTimeline {
    seen: u64,
    /// One task in this many is a sample.
    stride: u64,
    samples: Vec<TaskSample>,
    slice_us: u64,
    ended: Vec<EndedCounts>,
}

impl Default for SampledTimeline {
    fn default() -> Self {
        Self { seen: 0, stride: 1, samples: Vec::new(), slice_us: 125, ended: Vec::new() }
    }
}

impl SampledTimeline {
    pub fn add(&mut self, result: &TaskResult) {
        if let Some(times_us) = result.report.stages_us() {
            let (index, agent, state) = (result.report.index, result.agent.clone(), result.state());
            self.count(times_us[6], state);
            self.offer(TaskSample { index, agent, state, times_us });
        }
    }

    pub fn to_json(&self) -> Value {
        let sample = |it: &TaskSample| json!({"index": it.index, "agent": it.agent.as_deref(), "state": it.state.word(), "times_us": it.times_us});
        let samples = Vec::from_iter(self.samples.iter().map(sample));
        let ended = Vec::from_iter(self.ended.iter().map(|slice| [slice.succeeded, slice.unsuccessful]));
        json!({"stride": self.stride, "samples": samples, "slice_us": self.slice_us, "ended": ended})
    }

    fn count(&mut self, at_us: u64, state: TaskState) {
        while at_us / self.slice_us >= MAX_SLICES {
            let merge = |pair: &[EndedCounts]| EndedCounts {
                succeeded: pair.iter().map(|slice| slice.succeeded).sum(),
                unsuccessful: pair.iter().map(|slice| slice.unsuccessful).sum(),
            };
            self.ended = self.ended.chunks(2).map(merge).collect();
            self.slice_us *= 2;
        }
        let at = (at_us / self.slice_us) as usize;
        self.ended.resize(self.ended.len().max(at + 1), EndedCounts::default());
        if state == TaskState::Succeeded {
            self.ended[at].succeeded += 1;
        } else {
            self.ended[at].unsuccessful += 1;
        }
    }

    fn offer(&mut self, sample: TaskSample) {
        if self.seen.is_multiple_of(self.stride) {
            if self.samples.len() == MAX_SAMPLES {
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
        let mut timeline = SampledTimeline::default();
        for index in 0..1_000_000 {
            let state = if index % 10 == 0 { TaskState::Failed } else { TaskState::Succeeded };
            timeline.count(index * 50, state);
            timeline.offer(TaskSample { index, agent: None, state, times_us: [0; 7] });
        }
        timeline.count(u64::MAX, TaskState::Succeeded);
        let sampled = Vec::from_iter(timeline.samples.iter().map(|it| it.index));
        assert_eq!(sampled, Vec::from_iter((0..1_000_000).step_by(4096)));
        assert!(timeline.ended.len() as u64 <= MAX_SLICES);
        let sum = |count: fn(&EndedCounts) -> u64| timeline.ended.iter().map(count).sum::<u64>();
        assert_eq!([sum(|it| it.succeeded), sum(|it| it.unsuccessful)], [900_001, 100_000]);
    }
}
