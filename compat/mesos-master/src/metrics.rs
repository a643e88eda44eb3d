//! The gateway's part of `/metrics`.

use std::sync::LazyLock;

use kaon_runtime::metrics::{IntGauge, gauges};

pub(crate) struct FrameworkGauges {
    pub subscribed: IntGauge,
    /// The frameworks that have disconnected and may come back.
    pub away: IntGauge,
    pub offers: IntGauge,
    pub tasks: IntGauge,
}

pub(crate) static GAUGES: LazyLock<FrameworkGauges> = LazyLock::new(|| {
    let frameworks = gauges("kaon_mesos_frameworks", "Mesos frameworks.", &["state"]);
    let unlabelled = |name, help| gauges(name, help, &[]).with_label_values::<&str>(&[]);
    FrameworkGauges {
        subscribed: frameworks.with_label_values(&["subscribed"]),
        away: frameworks.with_label_values(&["away"]),
        offers: unlabelled("kaon_mesos_offers", "Offers that frameworks have not answered."),
        tasks: unlabelled("kaon_mesos_tasks", "Frameworks' tasks, until their end is acknowledged."),
    }
});
