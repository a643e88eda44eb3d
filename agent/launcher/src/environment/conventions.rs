//! The launcher's hook: the paths and variables that another scheduler's tasks expect, and that only the launcher can
//! fill in. A template asks for them by `sandbox` and `is_app`.

use std::sync::OnceLock;

use kaon_schema::message::Task;
use kaon_schema::{JobId, Supervision};

/// What the program gives to [`run`](crate::run).
#[derive(Clone, Copy)]
pub struct TaskConventions {
    /// Where a container sees its sandbox: a folder of its own, inside the scratch folder.
    pub sandbox_mount_point: &'static str,
    /// The variable that says where a task sees its sandbox.
    pub sandbox_variable: &'static str,
    /// The variable that says where that is on the host.
    pub sandbox_host_path_variable: &'static str,
    /// The names and values that depend on where an app's instance runs, and so can't be in its template.
    pub app_variables: fn(&AppInstance<'_>) -> Vec<(String, String)>,
}

/// One run of an instance of a service that `is_app`.
#[allow(missing_docs)]
pub struct AppInstance<'a> {
    pub app: &'a Supervision,
    pub job: JobId,
    pub agent: &'a str,
    pub task: &'a Task,
    pub ports: &'a [u32],
}

static CONVENTIONS: OnceLock<TaskConventions> = OnceLock::new();

impl TaskConventions {
    pub(crate) fn install(self) {
        CONVENTIONS.get_or_init(|| self);
    }

    pub(crate) fn get() -> &'static Self {
        CONVENTIONS.get().expect("a launcher installs them before it reads a message")
    }
}
