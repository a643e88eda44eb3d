//! What `/metrics` serves. A shard counts in its own memory and adds that to atomics once a turn, so it takes no lock.
//! Every label has a few fixed values, or one for each shard.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use kaon_schema::{Durations, Report, STAGES, TaskState};
use prometheus::core::Collector;
use prometheus::local::LocalHistogram;
use prometheus::{Counter, CounterVec, HistogramOpts, HistogramVec, Opts, TextEncoder};
pub use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec};

/// In seconds.
const BUCKETS: [f64; 25] = [
    1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 3600.0,
];

/// All of this process's metrics, in Prometheus's text format.
pub fn render() -> String {
    let mut text =
        TextEncoder::new().encode_to_string(&prometheus::gather()).expect("a string takes any text");
    for histogram in MERGED.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        histogram.write(&mut text).expect("a string takes any text");
    }
    text
}

/// The host's load and memory, under the names that existing monitors know.
pub fn system() -> [(&'static str, f64); 6] {
    // A thread's affinity would give only the cpus that it may use.
    static CPUS: LazyLock<usize> = LazyLock::new(|| {
        let stat = std::fs::read_to_string("/proc/stat").unwrap_or_default();
        stat.lines().filter(|line| line.starts_with("cpu") && !line.starts_with("cpu ")).count()
    });
    let host = rustix::system::sysinfo();
    let loads = host.loads.map(|load| load as f64 / f64::from(1 << 16));
    let [total, free] = [host.totalram, host.freeram].map(|units| units as f64 * f64::from(host.mem_unit));
    [
        ("cpus_total", *CPUS as f64),
        ("load_1min", loads[0]),
        ("load_5min", loads[1]),
        ("load_15min", loads[2]),
        ("mem_total_bytes", total),
        ("mem_free_bytes", free),
    ]
}

fn registered<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("its name and labels are valid");
    prometheus::register(Box::new(metric.clone())).expect("each metric is made once");
    metric
}

/// Makes a family of gauges. Call it once for each name.
pub fn gauges(name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
    registered(IntGaugeVec::new(Opts::new(name, help), labels))
}

/// Makes a family of counters. Call it once for each name.
pub fn counters(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    registered(IntCounterVec::new(Opts::new(name, help), labels))
}

static MERGED: Mutex<Vec<&MergedHistogram>> = Mutex::new(Vec::new());

/// A histogram of times that clients have counted. The `prometheus` crate's can take only one time at a time.
pub struct MergedHistogram {
    name: &'static str,
    help: &'static str,
    /// For each of the `BUCKETS`, and for what is above them.
    counts: [AtomicU64; BUCKETS.len() + 1],
    sum_us: AtomicU64,
}

impl MergedHistogram {
    /// Call it once for each name.
    pub fn register(name: &'static str, help: &'static str) -> &'static Self {
        let histogram =
            Box::leak(Box::new(Self { name, help, counts: Default::default(), sum_us: 0.into() }));
        MERGED.lock().unwrap_or_else(PoisonError::into_inner).push(histogram);
        histogram
    }

    /// Adds these times.
    pub fn add(&self, times: &Durations) {
        for (ns, count) in times.buckets() {
            let bucket = BUCKETS.partition_point(|&bound| bound < ns as f64 / 1e9);
            self.counts[bucket].fetch_add(count, Ordering::Relaxed);
        }
        self.sum_us.fetch_add(times.sum_ns / 1000, Ordering::Relaxed);
    }

    fn write(&self, out: &mut String) -> std::fmt::Result {
        let (Self { name, help, .. }, mut count) = (self, 0u64);
        writeln!(out, "# HELP {name} {help}\n# TYPE {name} histogram")?;
        for (bound, more) in BUCKETS.iter().map(f64::to_string).chain(["+Inf".into()]).zip(&self.counts) {
            count = count.saturating_add(more.load(Ordering::Relaxed));
            writeln!(out, "{name}_bucket{{le=\"{bound}\"}} {count}")?;
        }
        writeln!(out, "{name}_sum {}\n{name}_count {count}", self.sum_us.load(Ordering::Relaxed) as f64 / 1e6)
    }
}

/// One daemon's metrics of the tasks that end.
pub struct TaskMetrics {
    finished: IntCounterVec,
    stages: HistogramVec,
}

impl TaskMetrics {
    /// Call it once for each prefix.
    pub fn new(prefix: &str) -> Self {
        let stages = HistogramOpts::new(
            format!("{prefix}_task_stage_seconds"),
            "The time to a stage from the one before.",
        );
        Self {
            finished: counters(
                &format!("{prefix}_tasks_finished_total"),
                "Tasks that have ended.",
                &["state"],
            ),
            stages: registered(HistogramVec::new(stages.buckets(BUCKETS.into()), &["stage"])),
        }
    }

    /// For one shard, which times these of the [`STAGES`], or `total`.
    pub fn meter<const N: usize>(&self, stages: [&str; N]) -> TaskMeter<N> {
        debug_assert!(stages.iter().all(|stage| STAGES.contains(stage) || *stage == "total"));
        let counter = |state: &TaskState| {
            state.is_final().then(|| self.finished.with_label_values(&[state.word()]).local())
        };
        let finished = TaskState::ALL.iter().map(counter).collect();
        TaskMeter {
            finished,
            stages: stages.map(|stage| self.stages.with_label_values(&[stage]).local()),
            is_dirty: false,
        }
    }
}

/// One shard's part of [`TaskMetrics`].
pub struct TaskMeter<const N: usize> {
    /// By state.
    finished: Vec<Option<prometheus::local::LocalIntCounter>>,
    stages: [LocalHistogram; N],
    is_dirty: bool,
}

impl<const N: usize> TaskMeter<N> {
    /// Counts a task, with its times if it has any.
    pub fn count(&mut self, report: &Report, times_us: Option<[u64; N]>) {
        self.is_dirty = true;
        if let Some(counter) = &self.finished[report.state() as usize] {
            counter.inc();
        }
        if let Some(times_us) = times_us {
            for (us, stage) in times_us.into_iter().zip(&self.stages) {
                stage.observe(us as f64 / 1e6);
            }
        }
    }

    /// Publishes what it has counted.
    pub fn flush(&mut self) {
        if std::mem::take(&mut self.is_dirty) {
            for counter in self.finished.iter().flatten() {
                counter.flush();
            }
            for stage in &self.stages {
                stage.flush();
            }
        }
    }
}

/// A shard's turns.
pub(crate) struct ShardLoad {
    busy: Counter,
    turns: IntCounter,
    stalls: IntCounter,
}

impl ShardLoad {
    pub fn of(shard: &str) -> Self {
        static FAMILIES: LazyLock<(CounterVec, IntCounterVec, IntCounterVec)> = LazyLock::new(|| {
            let busy =
                Opts::new("kaon_shard_busy_seconds_total", "The time that a shard has spent in turns.");
            (
                registered(CounterVec::new(busy, &["shard"])),
                counters("kaon_shard_turns_total", "A shard's turns.", &["shard"]),
                counters("kaon_shard_stalls_total", "Turns that held their core for too long.", &["shard"]),
            )
        });
        let ((busy, turns, stalls), label) = (&*FAMILIES, &[shard]);
        Self {
            busy: busy.with_label_values(label),
            turns: turns.with_label_values(label),
            stalls: stalls.with_label_values(label),
        }
    }

    pub fn on_turn(&self, took: Duration, is_stall: bool) {
        self.busy.inc_by(took.as_secs_f64());
        self.turns.inc();
        self.stalls.inc_by(is_stall.into());
    }
}
