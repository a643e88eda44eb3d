//! The master's part of `/metrics`.

use std::sync::LazyLock;

use kaon_dispatch::{DispatchAction, JobEvent};
use kaon_runtime::latency::LatencyRecorder;
use kaon_runtime::metrics::{
    IntCounter, IntGauge, IntGaugeVec, MergedHistogram, TaskMeter, TaskMetrics, counters, gauges,
};
use kaon_schema::message::CallStats;
use kaon_schema::{SPANS, spans_us};

/// The metrics of one shard's jobs.
pub(crate) struct JobsMeter {
    tasks: TaskMeter<7>,
    latency: LatencyRecorder,
    /// The numbers of tasks that wait at the master, and that are on agents.
    depths: [IntGauge; 2],
}

impl JobsMeter {
    pub fn new(shard: u32) -> Self {
        static TASKS: LazyLock<TaskMetrics> = LazyLock::new(|| TaskMetrics::new("kaon"));
        static DEPTHS: LazyLock<[IntGaugeVec; 2]> = LazyLock::new(|| {
            [
                gauges("kaon_tasks_waiting", "Tasks that wait at the master.", &["shard"]),
                gauges("kaon_tasks_out", "Tasks that run or are queued on agents.", &["shard"]),
            ]
        });
        let tasks = TASKS.meter(SPANS);
        Self {
            tasks,
            latency: LatencyRecorder::default(),
            depths: DEPTHS.each_ref().map(|it| it.with_label_values(&[format!("master-{shard}")])),
        }
    }

    /// Counts the tasks that finished in a dispatcher's step, and the change in its queue depths.
    pub fn on_step(&mut self, actions: &[DispatchAction], before: [u64; 2], after: [u64; 2]) {
        for action in actions {
            let DispatchAction::Tell(JobEvent::Finished(_, reports)) = action else { continue };
            for report in reports {
                self.tasks.count(report, report.steps_us().map(spans_us));
            }
            self.latency.record(reports);
        }
        for at in (0..2).filter(|&at| before[at] != after[at]) {
            self.depths[at].add(after[at].wrapping_sub(before[at]) as i64);
        }
    }

    pub fn flush(&mut self) {
        self.tasks.flush();
    }
}

/// The calls that pools have reported.
pub(crate) struct CallsMeter {
    finished: IntCounter,
    run: &'static MergedHistogram,
    latency: &'static MergedHistogram,
}

impl CallsMeter {
    pub fn get() -> &'static Self {
        static METER: LazyLock<CallsMeter> = LazyLock::new(|| CallsMeter {
            finished: counters("kaon_calls_finished_total", "Calls that have ended.", &[])
                .with_label_values::<&str>(&[]),
            run: MergedHistogram::register("kaon_call_run_seconds", "How long calls have run."),
            latency: MergedHistogram::register(
                "kaon_call_latency_seconds",
                "The time from a call being ready to its answer.",
            ),
        });
        &METER
    }

    pub fn add(&self, calls: &CallStats) {
        self.finished.inc_by(calls.run.count());
        self.run.add(&calls.run);
        self.latency.add(&calls.latency);
    }
}

/// The allocator's gauges.
pub(crate) struct AllocatorMeter {
    pub agents: IntGauge,
    /// Those that are not revocable, and those that are.
    pub leases: [IntGauge; 2],
}

impl AllocatorMeter {
    pub fn get() -> &'static Self {
        static METER: LazyLock<AllocatorMeter> = LazyLock::new(|| {
            let leases = gauges("kaon_leases", "Leases on all agents.", &["class"]);
            AllocatorMeter {
                agents: gauges("kaon_agents", "Agents in the cluster.", &["state"])
                    .with_label_values(&["up"]),
                leases: ["firm", "revocable"].map(|class| leases.with_label_values(&[class])),
            }
        });
        &METER
    }
}

/// The gauges of a master that is one of several.
pub(crate) struct ElectionMeter {
    pub leads: IntGauge,
    pub epoch: IntGauge,
    pub reaches_etcd: IntGauge,
    pub etcd_bytes: IntGauge,
}

impl ElectionMeter {
    pub fn get() -> &'static Self {
        static METER: LazyLock<ElectionMeter> = LazyLock::new(|| ElectionMeter {
            leads: single("kaon_master_leads", "Whether this master leads."),
            epoch: single("kaon_master_epoch", "The highest epoch that this master has seen."),
            reaches_etcd: single("kaon_etcd_up", "Whether etcd served this master's last read."),
            etcd_bytes: single(
                "kaon_etcd_used_bytes",
                "How much of etcd's quota is used, as the leader sees it.",
            ),
        });
        &METER
    }
}

fn single(name: &str, help: &str) -> IntGauge {
    gauges(name, help, &[]).with_label_values::<&str>(&[])
}
