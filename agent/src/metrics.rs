//! An agent's part of `/metrics`.

use std::sync::LazyLock;

use kaon_runtime::metrics::{
    IntCounter, IntCounterVec, IntGauge, IntGaugeVec, TaskMeter, TaskMetrics, counters, gauges,
};
use kaon_schema::Message;

/// What passes one shard's relay.
pub(crate) struct RelayMeter {
    tasks: TaskMeter<2>,
    calls: IntCounter,
    /// The commands that its launcher has.
    pub held: IntGauge,
    leases: IntGauge,
}

impl RelayMeter {
    pub fn new(shard: u32) -> Self {
        static FAMILIES: LazyLock<(TaskMetrics, IntCounterVec, IntGaugeVec, IntGaugeVec)> =
            LazyLock::new(|| {
                (
                    TaskMetrics::new("kaon_agent"),
                    counters("kaon_agent_calls_total", "Calls that executors have answered.", &["shard"]),
                    gauges("kaon_agent_tasks_held", "Commands that run or are queued here.", &["shard"]),
                    gauges("kaon_agent_leases", "Leases on this agent.", &["shard"]),
                )
            });
        let ((tasks, calls, held, leases), label) = (&*FAMILIES, &[format!("agent-{shard}")]);
        let (tasks, calls) = (tasks.meter(["spawned", "exited"]), calls.with_label_values(label));
        Self { tasks, calls, held: held.with_label_values(label), leases: leases.with_label_values(label) }
    }

    /// For a lease of commands.
    pub fn on_launcher_message(&mut self, message: &Message) {
        match message {
            Message::Returned(returned) => self.held.sub(returned.indexes.len() as i64),
            Message::Reports(reports) => {
                self.held.sub(reports.reports.len() as i64);
                reports.reports.iter().for_each(|it| self.tasks.count(it, Some([it.queued_us, it.run_us])));
            }
            _ => {}
        }
    }

    pub fn on_executor_message(&self, message: &Message) {
        if let Message::Reports(reports) = message {
            self.calls.inc_by(reports.reports.len() as u64);
        }
    }

    pub fn end_turn(&mut self, leases: usize) {
        self.tasks.flush();
        self.leases.set(leases as i64);
    }
}
