//! How an agent keeps a service's tasks running.

use crate::pack::{choice, table};
use crate::{InvalidJob, JobId, limits};

choice! {
    /// How an instance's health is checked.
    #[allow(missing_docs)]
    CheckKind { Tcp, Http, Command, }
}

table! {
    /// One way to tell whether an instance works.
    HealthCheck, HealthCheckArgs {
        kind: CheckKind,
        /// An HTTP path, or a script for sh.
        target: String,
        /// A port on loopback. Without one, it is the instance's PORTn for n = port_index.
        port: Option<u32>,
        port_index: u32,
        interval_us: u64,
        timeout_us: u64,
        /// For this long after a start, failures don't count until the check has passed once.
        grace_us: u64,
        /// After this many failures in a row, the instance is started again.
        failures: u32,
    }
}

table! {
    /// Makes a template a service's: the agent keeps its tasks running.
    Supervision, SupervisionArgs {
        name: String,
        /// The master sets it.
        version: u32,
        checks: Vec<HealthCheck>,
        /// The pause before a restart. It doubles with each failure in a row, up to the next.
        backoff_us: u64,
        longest_backoff_us: u64,
        /// What each failure multiplies the pause by, in thousandths. It doubles, if absent.
        backoff_permille: Option<u32>,
        /// When the version was made, since 1970. The master sets it.
        made_us: u64,
        /// Its instances get the variables of a Marathon task.
        is_app: bool,
        /// Another variable for each port in turn, or an empty string.
        port_variables: Vec<String>,
    }
}

impl Supervision {
    /// The id that Marathon's API and `MESOS_TASK_ID` give to one run of an instance.
    pub fn task_id(
        name: &str,
        job: JobId,
        version: u32,
        (index, attempt): (u64, u32),
        agent: &str,
    ) -> String {
        format!("{name}.{}-{version}-{index}-{attempt}-{agent}", job.0)
    }

    /// For a template with that many ports.
    pub(crate) fn check(&self, ports: u32) -> Result<(), InvalidJob> {
        check_service_name(&self.name)?;
        let is_time = |us: u64| (limits::SERVICE_TIMES_US).contains(&us);
        if !is_time(self.backoff_us) || !is_time(self.longest_backoff_us) {
            return Err(InvalidJob::ServiceTime);
        }
        let is_variable = |name: &String| name.is_empty() || crate::is_agent_name(name);
        let are_variables =
            self.port_variables.len() <= ports as usize && self.port_variables.iter().all(is_variable);
        if !are_variables || self.backoff_permille.is_some_and(|it| it < 1000) {
            return Err(InvalidJob::Malformed);
        }
        if self.checks.len() > limits::HEALTH_CHECKS {
            return Err(InvalidJob::Check("a service may have at most 8"));
        }
        for check in &self.checks {
            if ![check.interval_us, check.timeout_us, check.grace_us].into_iter().all(is_time) {
                return Err(InvalidJob::ServiceTime);
            }
            check.fault(ports).map_or(Ok(()), |cure| Err(InvalidJob::Check(cure)))?;
        }
        Ok(())
    }
}

impl HealthCheck {
    fn fault(&self, ports: u32) -> Option<&'static str> {
        let has_port = self.port.map_or(self.port_index < ports, |port| (1..=65_535).contains(&port));
        let is_path = self.target.starts_with('/') && self.target.bytes().all(|byte| byte.is_ascii_graphic());
        Some(match self.kind {
            _ if self.failures == 0 => "it must allow at least 1 failure",
            _ if self.target.len() >= limits::PATH_BYTES => "its path or script must be under 4 KiB",
            CheckKind::Command if self.target.trim().is_empty() || self.target.contains('\0') => {
                "give it a script"
            }
            CheckKind::Command => return None,
            CheckKind::Http if !is_path => {
                "its path must start with /, and have spaces and the like percent-encoded"
            }
            _ if !has_port => "it has no port; give the service --ports, or the check a port from 1 to 65535",
            _ => return None,
        })
    }
}

/// Checks a service's name, which goes into variables, logs, tables and addresses.
pub fn check_service_name(name: &str) -> Result<(), InvalidJob> {
    let is_valid =
        crate::is_agent_name(name) && name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if is_valid { Ok(()) } else { Err(InvalidJob::ServiceName) }
}
