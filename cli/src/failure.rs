//! The error that ends a command: an exit status, a message, and often a hint on how to fix it.

use std::fmt::Display;
use std::io::Write;

use kaon_client::{Denial, Error, Options};
use kaon_runtime::LinkError;

/// The exit statuses.
pub mod status {
    use kaon_client::{Outcome, Report};

    pub const SUCCESS: u8 = 0;
    pub const TASK_FAILED: u8 = 1;
    /// `kaon doctor` found an error on this host.
    pub const UNFIT_HOST: u8 = 1;
    pub const USAGE: u8 = 2;
    /// `kaon bench --fail-above` found a slowdown.
    pub const REGRESSION: u8 = 3;
    pub const TIMED_OUT: u8 = 124;
    pub const CLUSTER: u8 = 125;
    pub const CANT_START: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
    /// Plus the signal's number, as in a shell.
    pub const SIGNALED: u8 = 128;
    pub const INTERRUPTED: u8 = SIGNALED + libc::SIGINT as u8;
    pub const KILLED: u8 = SIGNALED + libc::SIGKILL as u8;
    /// Whatever read stdout has closed it.
    pub const READER_LEFT: u8 = SIGNALED + libc::SIGPIPE as u8;

    /// The status that a shell would give for a command that ended so.
    pub fn of_report(report: &Report) -> u8 {
        match report.outcome {
            Outcome::Exited => report.exit_code.unwrap_or(TASK_FAILED),
            Outcome::Signaled => SIGNALED.saturating_add(report.signal.unwrap_or(0)),
            Outcome::OutOfMemory => KILLED,
            Outcome::TimedOut => TIMED_OUT,
            Outcome::CommandNotFound => NOT_FOUND,
            outcome if outcome.is_launch_failure() => CANT_START,
            _ => TASK_FAILED,
        }
    }
}

pub struct Failure {
    status: u8,
    /// Empty if the command should exit silently.
    message: String,
    /// Whether an embedded cluster would avoid it. The message then ends with a hint.
    is_cured_by_local: bool,
}

impl Failure {
    pub fn new(status: u8, cause: impl Display) -> Self {
        Self { status, message: cause.to_string(), is_cured_by_local: false }
    }

    pub fn usage(cause: impl Display) -> Self {
        Self::new(status::USAGE, cause)
    }

    pub fn cluster(cause: impl Display) -> Self {
        Self::new(status::CLUSTER, cause)
    }

    /// For a request that failed after the connection was made. The message names the access file.
    pub fn of_request(error: Error, options: &Options) -> Self {
        match (error, options.access_file().filter(|_| !options.is_nested())) {
            (Error::Link(LinkError::Refused(why)), Some(file)) => {
                Self::cluster(format!("the cluster that {} names refuses: {why}", file.display()))
            }
            (Error::Link(cause), Some(file)) => {
                Self::cluster(format!("can't use the cluster that {} names: {cause}", file.display()))
            }
            (error, _) => error.into(),
        }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { message: format!("{}\n  hint: {hint}", self.message.trim_end()), ..self }
    }

    /// For the commands that have `--local`: adds that to a hint about the cluster.
    pub fn offer_local(mut self) -> Self {
        if self.is_cured_by_local {
            self.message += "; or run on this host with --local";
        }
        self
    }

    fn cured_by_local(self) -> Self {
        Self { is_cured_by_local: true, ..self }
    }

    /// If a seccomp filter forbids threads, the first error says only "Operation not permitted". This replaces it with
    /// the real cause.
    pub fn or_root_cause(self) -> Self {
        let not_permitted = std::io::Error::from_raw_os_error(libc::EPERM).to_string();
        if self.message.contains(&not_permitted)
            && let Err(cause) = kaon_agent::launcher::check_threads()
        {
            return Self::cluster(cause);
        }
        self
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// Prints the message, and returns the exit status.
    pub fn report(&self) -> u8 {
        if !self.message.is_empty() {
            let _ = writeln!(std::io::stderr(), "error: {}", self.message);
        }
        self.status
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match &error {
            Error::Denied { kind: Denial::Store | Denial::Forbidden, .. } => Self::cluster(error),
            Error::Job(_) | Error::Input(_) | Error::Denied { .. } => Self::usage(error),
            Error::LocalForbidden => Self::usage(error).hint("drop --local, or unset KAON_NO_LOCAL"),
            Error::Access(_) => Self::usage(error)
                .hint("use the access.toml in the master's state directory")
                .cured_by_local(),
            Error::NoCluster => Self::cluster(error)
                .hint("name an access file with --access or KAON_ACCESS; `kaon master` writes one"),
            Error::Unreachable { cause, .. } if cause.is_refusal() => {
                Self::cluster(error).hint(Error::HINT_FOR_REFUSAL).cured_by_local()
            }
            Error::Unreachable { .. } => Self::cluster(error).hint("start its master").cured_by_local(),
            _ => Self::cluster(error),
        }
    }
}
