//! The flags that choose a cluster, and the connection to its master.

use std::path::PathBuf;
use std::time::Duration;

use bpaf::{Bpaf, Parser};
use kaon_client::{Error, Options, Pause, RetryingConnection};

use crate::failure::Failure;
use crate::output::sink;

/// How long a command such as `wait` or `logs --follow` keeps trying to reconnect to the master.
pub const LONG_RECONNECT_TIMEOUT: Duration = Duration::from_secs(3600);
/// The user is told once the master has been unreachable for this long.
const WARN_AFTER: Duration = Duration::from_secs(1);

#[derive(Bpaf)]
pub struct ClusterFlags {
    #[bpaf(external)]
    pub access: Option<PathBuf>,
    /// Print JSON, one object per line
    #[bpaf(long)]
    pub json: bool,
}

pub fn access() -> impl Parser<Option<PathBuf>> {
    let help =
        "The cluster's access file [default: $KAON_ACCESS, else access.toml in the default state directory]";
    bpaf::long("access").help(help).argument("FILE").optional()
}

impl ClusterFlags {
    pub fn options(&self) -> Result<Options, Failure> {
        options(self.access.clone(), false)
    }

    pub fn connect(&self, what: &str) -> Result<RetryingConnection, Failure> {
        connect(&self.options()?, what)
    }
}

/// Connects to a configured cluster, never an embedded one. `what` names the thing that needs it, such as "a service".
pub fn connect(options: &Options, what: &str) -> Result<RetryingConnection, Failure> {
    RetryingConnection::connect(options).map(warn_when_disconnected).map_err(|error| explain(error, what))
}

/// Adds a hint to an error of connecting for `what`.
pub fn explain(error: Error, what: &str) -> Failure {
    match error {
        Error::NoCluster => Failure::cluster(format!(
            "no cluster is configured, and {what} needs a master to keep it"
        ))
        .hint("start `kaon master` and `kaon agent`, or name an access file with --access or KAON_ACCESS"),
        other => other.into(),
    }
}

/// The client's options for `--access` and `--local`.
pub fn options(access: Option<PathBuf>, local: bool) -> Result<Options, Failure> {
    if local && access.is_some() {
        return Err(Failure::usage("--local and --access name two clusters").hint("give one"));
    }
    let mut options = Options::default();
    options.access = access;
    options.local = local;
    options.program = Some("/proc/self/exe".into());
    Ok(options)
}

/// Makes the connection print a warning each time that it loses the master.
pub fn warn_when_disconnected(mut connection: RetryingConnection) -> RetryingConnection {
    let mut was_away = Duration::MAX;
    connection.on_pause(move |pause| {
        if let Pause::Redialing(away) = pause
            && (std::mem::replace(&mut was_away, away)..away).contains(&WARN_AFTER)
        {
            sink::warn("lost the master; waiting for it to come back");
        }
        true
    });
    connection
}
