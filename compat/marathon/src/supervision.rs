//! How an app's tasks are checked, restarted and replaced.

use std::time::Duration;

use kaon_schema::limits;
use serde_json::json;

use super::Service;
use super::fields::JsonFields;
use kaon_client::services::{Check, Probe};

/// Returns the backoff's factor, in thousandths.
pub(super) fn read(app: &mut JsonFields<'_>, service: &mut Service) -> u32 {
    service.backoff = time(app, "backoffSeconds", 1.0);
    service.max_backoff = time(app, "maxLaunchDelaySeconds", 300.0);
    service.kill_grace = Some(time(app, "taskKillGracePeriodSeconds", 3.0));
    service.checks = app.objects("healthChecks", |fields| check(fields, service.ports));
    if !app.has("upgradeStrategy") {
        app.keep("upgradeStrategy", json!({"minimumHealthCapacity": 1.0, "maximumOverCapacity": 1.0}));
    }
    service.stop_first = app.object("upgradeStrategy", stops_first).unwrap_or(false);
    let factor = app.or("backoffFactor", 1.15);
    if factor < 1.0 {
        app.reject("backoffFactor", "give 1 or more");
    }
    (factor * 1000.0).round() as u32
}

/// No time is shorter than a service's may be.
fn time(fields: &mut JsonFields<'_>, key: &str, default: f64) -> Duration {
    let (micros, (&least, &most)) =
        (fields.or(key, default) * 1e6, (limits::SERVICE_TIMES_US.start(), limits::SERVICE_TIMES_US.end()));
    if !(0.0..=most as f64).contains(&micros) {
        fields.reject(key, "give from 0 to 86400 seconds");
    }
    Duration::from_micros((micros as u64).max(least))
}

fn stops_first(strategy: &mut JsonFields<'_>) -> bool {
    let [health, over] = ["minimumHealthCapacity", "maximumOverCapacity"].map(|key| {
        let share = strategy.or(key, 1.0);
        if !(0.0..=1.0).contains(&share) {
            strategy.reject(key, "give a number from 0 to 1");
        }
        share
    });
    let stops_first = over == 0.0 && health < 1.0;
    if stops_first && health > 0.75 {
        let hint =
            "an update replaces a quarter at a time; give at most 0.75, or allow some `maximumOverCapacity`";
        strategy.reject("minimumHealthCapacity", hint);
    }
    stops_first
}

fn check(fields: &mut JsonFields<'_>, ports: u32) -> Check {
    fields.refuse(&["ipProtocol"], &[json!("IPv4"), json!("IPv6")], "give IPv4 or IPv6");
    let script = fields.object("command", |command| command.or("value", String::new()));
    let path = fields.optional::<String>("path").unwrap_or_default();
    let probe = match (&*fields.or("protocol", String::from("HTTP")), script) {
        ("HTTP" | "MESOS_HTTP", None) => Probe::Http(format!("/{}", path.strip_prefix('/').unwrap_or(&path))),
        ("TCP" | "MESOS_TCP", None) => Probe::Tcp,
        ("COMMAND", Some(script)) => Probe::Command(script),
        _ => {
            fields.reject(
                "protocol",
                "give HTTP or TCP with no `command`, or COMMAND with one, which can check HTTPS",
            );
            Probe::Command(String::new())
        }
    };
    let (port, port_index) = (fields.optional("port"), fields.optional("portIndex").unwrap_or(0));
    if !matches!(probe, Probe::Command(_)) && port.is_none() && port_index >= ports {
        fields.reject(
            "portIndex",
            format!("the app has {ports} ports; add to `portDefinitions`, or give `port`"),
        );
    }
    let mut check = Check::new(probe);
    check.port = port;
    check.port_index = port_index;
    check.interval = time(fields, "intervalSeconds", 60.0);
    check.timeout = time(fields, "timeoutSeconds", 20.0);
    check.grace = time(fields, "gracePeriodSeconds", 300.0).max(time(fields, "delaySeconds", 0.0));
    check.failures = match fields.or("maxConsecutiveFailures", 3) {
        // With 0, Marathon never ends a task for its health.
        0 => u32::MAX,
        failures => failures,
    };
    check
}
