//! How the command ends when it can't do its job: an exit status, a cause and a cure.

use std::fmt::Display;
use std::io::Write;

use kaon_client::{Denial, Error, Options};
use kaon_runtime::LinkError;

/// The exit statuses.
pub mod status {
    pub const SUCCESS: u8 = 0;
    pub const TASK_FAILED: u8 = 1;
    pub const UNFIT_HOST: u8 = 1;
    pub const USAGE: u8 = 2;
    pub const REGRESSION: u8 = 3;
    pub const TIMED_OUT: u8 = 124;
    pub const CLUSTER: u8 = 125;
    pub const CANT_START: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
    /// A signal's number is added to this.
    pub const SIGNALED: u8 = 128;
    pub const INTERRUPTED: u8 = SIGNALED + libc::SIGINT as u8;
    pub const KILLED: u8 = SIGNALED + libc::SIGKILL as u8;
    pub const READER_LEFT: u8 = SIGNALED + libc::SIGPIPE as u8;
}

pub struct Failure {
    status: u8,
    /// Empty for an end that needs no words.
    message: String,
}

impl Failure {
    pub fn new(status: u8, cause: impl Display) -> Self {
        Self { status, message: cause.to_string() }
    }

    pub fn usage(cause: impl Display) -> Self {
        Self::new(status::USAGE, cause)
    }

    pub fn cluster(cause: impl Display) -> Self {
        Self::new(status::CLUSTER, cause)
    }

    /// For a master that let the client in, and then failed its first request.
    pub fn of_request(error: Error, options: &Options) -> Self {
        match (error, options.access_file()) {
            (Error::Link(LinkError::Refused(why)), Some(file)) => {
                Self::cluster(format!("the cluster that {} names refuses: {why}", file.display()))
            }
            (Error::Link(cause), Some(file)) => {
                Self::cluster(format!("can't use the cluster that {} names: {cause}", file.display()))
            }
            (error, _) => error.into(),
        }
    }

    pub fn hint(self, cure: impl Display) -> Self {
        Self { message: format!("{}\n  hint: {cure}", self.message.trim_end()), ..self }
    }

    /// Where no thread or process can start, an error says no more than that something is not permitted.
    pub fn or_its_cause(self) -> Self {
        match self.message.contains(&std::io::Error::from_raw_os_error(libc::EPERM).to_string()) {
            true => kaon_agent::launcher::check_threads().map_or_else(Self::cluster, |()| self),
            false => self,
        }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// Prints it, and returns the exit status.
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
            Error::Access(_) => Self::usage(error).hint(
                "use the access.toml in the master's state directory, or run on this host with --local",
            ),
            Error::NoCluster => Self::cluster(error)
                .hint("name an access file with --access or KAON_ACCESS; `kaon master` writes one"),
            Error::Unreachable { cause, .. } if cause.is_refusal() => Self::cluster(error)
                .hint(format!("{}; or run on this host with --local", Error::CURE_FOR_REFUSAL)),
            Error::Unreachable { .. } => {
                Self::cluster(error).hint("start its master, or run on this host with --local")
            }
            _ => Self::cluster(error),
        }
    }
}
