//! The master's throughput, latency and load over the last ten minutes, from a reading of its metrics each second.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use kaon_runtime::latency::{self, SpanDurations};
use kaon_schema::{Durations, SPANS};
use serde_json::{Value, json};

pub const MAX_SECONDS: u64 = 600;
const MAX_POINTS: u64 = 120;

/// The counters and gauges at one moment.
struct Reading {
    at: Instant,
    tasks: f64,
    calls: f64,
    /// Of tasks.
    failures: f64,
    /// By shard.
    busy_seconds: Vec<f64>,
    tasks_out: f64,
    tasks_waiting: f64,
    leases: f64,
}

impl Reading {
    fn take() -> Self {
        let families = prometheus::gather();
        let series = |name: &'static str| {
            families.iter().filter(move |family| family.name() == name).flat_map(|family| family.get_metric())
        };
        let gauge = |name| series(name).fold(0.0, |sum, it| sum + it.get_gauge().get_value());
        let counts = |name| series(name).map(|it| (it.get_label(), it.get_counter().get_value()));
        let (mut tasks, mut failures) = (0.0, 0.0);
        for (labels, count) in counts("kaon_tasks_finished_total") {
            tasks += count;
            if labels.iter().any(|label| ["failed", "timed_out", "lost"].contains(&label.value())) {
                failures += count;
            }
        }
        Self {
            at: Instant::now(),
            tasks,
            calls: counts("kaon_calls_finished_total").fold(0.0, |sum, (_, count)| sum + count),
            failures,
            busy_seconds: counts("kaon_shard_busy_seconds_total").map(|(_, seconds)| seconds).collect(),
            tasks_out: gauge("kaon_tasks_out"),
            tasks_waiting: gauge("kaon_tasks_waiting"),
            leases: gauge("kaon_leases"),
        }
    }
}

/// What happened between two readings.
struct Interval {
    number: u64,
    end: Instant,
    seconds: f64,
    tasks: f64,
    calls: f64,
    failures: f64,
    /// The share of the time that the busiest shard spent working.
    load: f64,
    /// For each of the [`SPANS`], only the [buckets](Durations::buckets) that aren't empty.
    latency: [Vec<(u64, u64)>; SPANS.len()],
}

pub struct History {
    last: Reading,
    intervals: VecDeque<Interval>,
}

impl History {
    /// Starts the thread that keeps it, for the rest of the process's life.
    pub fn start() -> io::Result<Arc<Mutex<Self>>> {
        let history = Arc::new(Mutex::new(Self { last: Reading::take(), intervals: VecDeque::new() }));
        let shared = history.clone();
        kaon_runtime::spawn_pinned("history".into(), None, move || {
            loop {
                std::thread::sleep(Duration::from_secs(1));
                let (reading, latency) = (Reading::take(), latency::take());
                shared.lock().unwrap_or_else(PoisonError::into_inner).add(reading, &latency);
            }
        })?;
        Ok(history)
    }

    fn add(&mut self, reading: Reading, latency: &SpanDurations) {
        let (old, new) = (std::mem::replace(&mut self.last, reading), &self.last);
        let seconds = (new.at - old.at).as_secs_f64();
        let busy = old.busy_seconds.iter().zip(&new.busy_seconds).map(|(old, new)| new - old);
        let number = self.intervals.back().map_or(0, |last| last.number + 1);
        if self.intervals.len() as u64 == MAX_SECONDS {
            self.intervals.pop_front();
        }
        self.intervals.push_back(Interval {
            number,
            end: new.at,
            seconds,
            tasks: new.tasks - old.tasks,
            calls: new.calls - old.calls,
            failures: new.failures - old.failures,
            load: (busy.fold(0.0, f64::max) / seconds).min(1.0),
            latency: latency.each_ref().map(|span| span.buckets().collect()),
        });
    }

    /// The last `seconds`. The points have the percentiles of one of the [`SPANS`].
    pub fn to_json(&self, seconds: u64, span: usize) -> Value {
        let ago = |interval: &Interval| (self.last.at - interval.end).as_secs_f64();
        let recent = Vec::from_iter(self.intervals.iter().filter(|it| ago(it) < seconds as f64));
        // An interval stays in the same point as time passes, so that a plot only moves along.
        let step = seconds.div_ceil(MAX_POINTS);
        let points = recent.chunk_by(|one, other| one.number / step == other.number / step).map(|group| {
            let sum = |amount: fn(&Interval) -> f64| group.iter().map(|it| amount(it)).sum::<f64>();
            let mut point = percentiles(group, span);
            point["seconds_ago"] = rounded(ago(group[group.len() - 1]));
            point["tasks_per_second"] = rounded(sum(|it| it.tasks) / sum(|it| it.seconds));
            point["calls_per_second"] = rounded(sum(|it| it.calls) / sum(|it| it.seconds));
            point["failures_per_second"] = rounded(sum(|it| it.failures) / sum(|it| it.seconds));
            point
        });
        let stages = SPANS.iter().enumerate().map(|(span, &name)| {
            let mut stage = percentiles(&recent, span);
            stage["stage"] = name.into();
            stage
        });
        json!({
            "points": Value::from_iter(points), "stages": Value::from_iter(stages),
            "tasks_out": self.last.tasks_out as u64, "tasks_waiting": self.last.tasks_waiting as u64,
            "leases": self.last.leases as u64, "load": recent.last().map(|last| rounded(last.load)),
        })
    }
}

fn percentiles(intervals: &[&Interval], span: usize) -> Value {
    let mut times = Durations::default();
    for &(ns, count) in intervals.iter().flat_map(|it| &it.latency[span]) {
        times.record(ns, count);
    }
    let [p50, p90, p99] =
        [50.0, 90.0, 99.0].map(|it| (times.count() > 0).then(|| (times.percentile_ns(it) + 500) / 1000));
    json!({"p50_us": p50, "p90_us": p90, "p99_us": p99})
}

fn rounded(value: f64) -> Value {
    ((value * 1000.0).round() / 1000.0).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_leaves_ten_minutes_whose_points_have_the_rates_of_their_time() {
        let start = Instant::now();
        let reading = |second: u64| Reading {
            at: start + Duration::from_secs(second),
            tasks: 7.0 * second as f64,
            calls: 0.0,
            failures: 2.0 * second as f64,
            busy_seconds: vec![0.0, 0.25 * second as f64],
            tasks_out: 1.0,
            tasks_waiting: 2.0,
            leases: 3.0,
        };
        let mut history = History { last: reading(0), intervals: VecDeque::new() };
        for second in 1..=3600 {
            let mut latency = SpanDurations::default();
            latency[0].record(if second > 3540 { 9000 } else { 5000 }, 7);
            history.add(reading(second), &latency);
        }
        assert_eq!(history.intervals.len(), 600);
        for (seconds, points, median) in [(60, 60, 9), (600, 120, 5)] {
            let answer = history.to_json(seconds, 0);
            assert_eq!(answer["points"].as_array().unwrap().len(), points);
            assert_eq!([&answer["stages"][0]["p50_us"], &answer["load"]], [&json!(median), &json!(0.25)]);
            let last = json!({
                "seconds_ago": 0.0, "tasks_per_second": 7.0, "calls_per_second": 0.0, "failures_per_second": 2.0,
                "p50_us": 9, "p90_us": 9, "p99_us": 9,
            });
            assert_eq!(answer["points"][points - 1], last);
        }
    }
}
