//! The master's part of `/metrics`.

use std::sync::LazyLock;

use kaon_dispatch::{Action, News};
use kaon_runtime::metrics::{IntGauge, IntGaugeVec, TaskMeter, TaskMetrics, gauges};
use kaon_schema::{SPANS, spans_us};

/// A shard's jobs.
pub(crate) struct JobsMeter {
    tasks: TaskMeter<7>,
    /// Of the tasks that wait, and of those that are out.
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
        Self { tasks, depths: DEPTHS.each_ref().map(|it| it.with_label_values(&[format!("master-{shard}")])) }
    }

    /// For what a dispatcher did in a step, and its depths before and after.
    pub fn on_step(&mut self, actions: &[Action], before: [u64; 2], after: [u64; 2]) {
        for action in actions {
            let Action::Tell(News::Finished(_, reports)) = action else { continue };
            for report in reports {
                self.tasks.count(report, report.steps_us().map(spans_us));
            }
        }
        for at in (0..2).filter(|&at| before[at] != after[at]) {
            self.depths[at].add(after[at].wrapping_sub(before[at]) as i64);
        }
    }

    pub fn flush(&mut self) {
        self.tasks.flush();
    }
}

/// The allocator's accounts.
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

/// The gateway's accounts.
pub(crate) struct FrameworksMeter {
    /// Those that are subscribed, and those that may come back.
    pub frameworks: [IntGauge; 2],
    pub offers: IntGauge,
    pub tasks: IntGauge,
}

impl FrameworksMeter {
    pub fn get() -> &'static Self {
        static METER: LazyLock<FrameworksMeter> = LazyLock::new(|| {
            let frameworks = gauges("kaon_mesos_frameworks", "Mesos frameworks.", &["state"]);
            FrameworksMeter {
                frameworks: ["subscribed", "away"].map(|state| frameworks.with_label_values(&[state])),
                offers: single("kaon_mesos_offers", "Offers that frameworks have not answered."),
                tasks: single("kaon_mesos_tasks", "Frameworks' tasks, until their end is acknowledged."),
            }
        });
        &METER
    }
}

/// Those of one of several masters.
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
