//! The paths and variables that tasks from Mesos and Marathon expect, and that only the launcher can fill in.
//!
//! The launcher is a process of its own, with no hook. Stored templates ask for these only by `sandbox` and `is_app`, so
//! the names can't come from `compat/`.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use kaon_schema::message::Task;
use kaon_schema::{JobId, Supervision};

/// Where a container sees its sandbox: a folder of its own, inside the scratch folder.
pub(super) const SANDBOX_MOUNT_POINT: &[u8] = b"/mnt/mesos/sandbox";
pub(super) const SANDBOX_VARIABLE: &[u8] = b"MESOS_SANDBOX=";
pub(super) const SANDBOX_HOST_PATH_VARIABLE: &[u8] = b"MESOS_DIRECTORY=";

/// The variables of a Marathon app's instance that depend on where it runs, and so can't be in its template.
pub(crate) fn app_variables(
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
    variables.extend(port_aliases(app, ports).into_iter().map(|(name, port)| (name, port.to_string())));
    variables
}

/// One variable for each port's number, and one for its name.
fn port_aliases(app: &Supervision, ports: &[u32]) -> BTreeMap<String, u32> {
    let mut aliases = BTreeMap::new();
    for (n, &port) in ports.iter().enumerate() {
        let declared = app.declared_ports.get(n).copied().filter(|&number| number > 0);
        aliases.insert(format!("PORT_{}", declared.unwrap_or(port)), port);
    }
    for (name, &port) in app.port_variables.iter().zip(ports).filter(|(name, _)| !name.is_empty()) {
        // Marathon keeps a name's dashes, and a shell can't read such a variable.
        aliases.extend([(name.replace('-', "_"), port), (name.clone(), port)]);
    }
    aliases
}
