//! The variables that a task gets by default.

use std::time::{Duration, UNIX_EPOCH};

use kaon_schema::message::Task;
use kaon_schema::{JobId, Supervision};

/// The start of the entry that tells a task how many cpus it has.
pub(super) const THREADS: &[u8] = b"OMP_NUM_THREADS=";

/// Whether an entry of an environment is for the variable of this name.
pub(super) fn sets(entry: &[u8], name: &str) -> bool {
    entry.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"="))
}

pub(super) fn port_variables(ports: &[u32]) -> Vec<(String, String)> {
    let Some(first) = ports.first() else { return Vec::new() };
    let all = Vec::from_iter(ports.iter().map(u32::to_string));
    let mut variables = vec![("PORT".into(), first.to_string()), ("PORTS".into(), all.join(","))];
    variables.extend(all.into_iter().enumerate().map(|(n, port)| (format!("PORT{n}"), port)));
    variables
}

/// The variables of a Marathon app's instance that depend on where it runs, and so can't be in its template.
pub(super) fn app_variables(
    app: &Supervision,
    job: JobId,
    agent: &str,
    task: &Task,
    ports: &[u32],
) -> Vec<(String, String)> {
    let id = Supervision::task_id(&app.name, job, app.version, (task.index, task.attempt), agent);
    let version =
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_micros(app.made_us.min(1 << 57)));
    let mut variables = vec![
        ("MESOS_TASK_ID".into(), id),
        ("MARATHON_APP_VERSION".into(), version.to_string()),
        ("HOST".into(), agent.to_owned()),
    ];
    variables.extend(app.port_aliases(ports).into_iter().map(|(name, port)| (name, port.to_string())));
    variables
}
