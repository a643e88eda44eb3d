//! Where tasks' time went. Neither type here grows with the number of tasks.

mod timeline;

use std::sync::Arc;

use hdrhistogram::Histogram;
pub use kaon_schema::{SPANS, STAGES};
use serde_json::{Map, Value, json};

pub use self::timeline::Timeline;
use crate::TaskResult;

const SLOWEST: usize = 10;
/// A year.
const LONGEST_US: u64 = 365 * 86_400_000_000;

/// One of a job's slowest tasks.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Slow {
    pub index: u64,
    pub agent: Option<Arc<str>>,
    /// From the job's start.
    pub submitted_us: u64,
    /// By [`SPANS`].
    pub spans_us: [u64; 7],
    /// The same less its wait for a slot, which says how many were ahead of it and nothing of itself.
    pub own_us: u64,
}

/// The spread of each stage's time over a job's tasks, and the slowest of those.
pub struct Trace {
    spans: [Histogram<u64>; 7],
    slowest: Vec<Slow>,
}

impl Default for Trace {
    fn default() -> Self {
        let histogram = |_| Histogram::new_with_max(LONGEST_US, 3).expect("those bounds are valid");
        Self { spans: SPANS.map(histogram), slowest: Vec::new() }
    }
}

impl Trace {
    /// Leaves out a task that has no stages.
    pub fn add(&mut self, result: &TaskResult) {
        let Some(steps_us) = result.report.steps_us() else { return };
        let steps_us = steps_us.map(|step| step.min(LONGEST_US / 8));
        let (submitted_us, spans_us) = (steps_us[0], kaon_schema::spans_us(steps_us));
        self.spans.iter_mut().zip(spans_us).for_each(|(histogram, us)| histogram.saturating_record(us));
        let [_, _, received, _, exited, reported, _] = spans_us;
        let own_us = received + exited + reported;
        let place = self.slowest.partition_point(|slow| slow.own_us >= own_us);
        if place < SLOWEST {
            let (index, agent) = (result.report.index, result.agent.clone());
            self.slowest.insert(place, Slow { index, agent, submitted_us, spans_us, own_us });
            self.slowest.truncate(SLOWEST);
        }
    }

    /// How many tasks it has.
    pub fn tasks(&self) -> u64 {
        self.spans[0].len()
    }

    /// For each of the [`SPANS`], the time that this percentage of the tasks don't exceed.
    pub fn percentile_us(&self, percent: f64) -> [u64; 7] {
        self.spans.each_ref().map(|histogram| histogram.value_at_percentile(percent))
    }

    /// Slowest first.
    pub fn slowest(&self) -> &[Slow] {
        &self.slowest
    }

    /// As `kaon trace --json` prints it.
    pub fn to_json(&self) -> Value {
        let stages = SPANS.iter().zip(&self.spans).map(|(stage, histogram)| {
            let [p50, p90, p99, max] = [50.0, 90.0, 99.0, 100.0].map(|it| histogram.value_at_percentile(it));
            let mean = histogram.mean().round() as u64;
            json!({"stage": stage, "p50_us": p50, "p90_us": p90, "p99_us": p99, "max_us": max, "mean_us": mean})
        });
        let slowest = self.slowest.iter().map(|Slow { index, agent, spans_us, .. }| {
            let stages = Map::from_iter(
                SPANS[..6].iter().zip(spans_us).map(|(&stage, &us)| (stage.into(), us.into())),
            );
            json!({"index": index, "agent": agent.as_deref(), "total_us": spans_us[6], "stages_us": stages})
        });
        json!({"tasks": self.tasks(), "stages": Value::from_iter(stages), "slowest": Value::from_iter(slowest)})
    }
}
