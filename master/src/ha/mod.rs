//! One of several masters, which share a store in etcd and elect a leader there.
//!
//! A process stands by until it wins, and then leads until it is deposed. It never goes back: it starts anew instead, so
//! that nothing of its old view of the cluster can last.

mod board;
mod candidate;
mod compactor;
mod gauge;
mod keys;
mod lease;
mod space;
pub(crate) mod standby;
mod transfer;

use std::path::Path;
use std::time::{Duration, Instant};

use kaon_etcd::{Error, Members};
use kaon_runtime::{StartError, state};
use kaon_schema::message::{Endpoint, Masters};

use self::board::{Board, View};
use self::candidate::Candidate;
pub use self::transfer::{Moved, back_up, import};
use crate::daemon::state_dir::{self, Seat, Secrets, Stored};
use crate::{Config, ServeError};

/// How often a master looks at the board. A watch would be quicker by half of this, and could go silent unnoticed.
const TICK: Duration = Duration::from_millis(200);

/// A cluster's place in etcd.
#[derive(Clone)]
pub struct EtcdConfig {
    /// Where etcd is.
    pub members: Members,
    /// What all of its keys start with.
    pub prefix: String,
    /// How long a leader that is silent keeps its place.
    pub lease: Duration,
    /// As etcd's `--quota-backend-bytes`.
    pub quota_bytes: u64,
    /// Whether the leader compacts etcd's history.
    pub compaction: Compaction,
}

/// When a leader compacts etcd's history, which is one for all programs' keys.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Compaction {
    /// Only where it can see that all keys, and all of the history, are this cluster's.
    #[default]
    Auto,
    /// Whatever else is there.
    Always,
    /// It is left to etcd or its operator.
    Never,
}

impl EtcdConfig {
    fn name(&self) -> String {
        format!("etcd at {}", self.members.name())
    }

    /// Output shares the quota with all that must not be dropped.
    fn most_output_bytes(&self) -> u64 {
        self.quota_bytes / 4
    }

    fn failure(&self, error: &Error) -> ServeError {
        ServeError::Etcd(format!("can't use {}: {error}", self.name()), keys::cure(error))
    }
}

/// The process that a master runs in.
pub trait Host {
    /// Whether it has been told to end.
    fn is_stopping(&mut self) -> bool;

    /// The access files are written, and list these addresses. Its own ports are for peers, HTTP and Mesos, or 0.
    fn on_seated(&mut self, addresses: &[String], ports: [u16; 3]);

    /// It leads, and its own clients connect there.
    fn on_elected(&mut self, endpoint: &Endpoint) -> Result<(), StartError>;
}

/// Why a master has stopped.
#[derive(PartialEq, Eq)]
pub enum Ending {
    /// Its host said so.
    Stopped,
    /// It can no longer lead. The process must end or start anew, and at once.
    Deposed,
}

/// What a leader's shards know of its standing.
#[derive(PartialEq)]
pub struct Term {
    /// What it tells its peers.
    pub masters: Masters,
    /// Until then, no other can be elected.
    pub sure_until: Instant,
    /// Why it takes no more jobs, if etcd is nearly full.
    pub shortage: Option<String>,
}

/// Stands by, and leads if it is elected.
pub fn serve_elected(config: &Config, etcd: &EtcdConfig, host: &mut dyn Host) -> Result<Ending, ServeError> {
    let _lock = state::lock(&config.state_dir, state_dir::LOCK_FILE)?;
    let mut board = Board::new(etcd)?;
    match take_seat(&config.state_dir, etcd, &mut board, host)? {
        Some(place) => Candidate::new(config, etcd, host, board, place)?.serve(),
        None => Ok(Ending::Stopped),
    }
}

/// Waits for etcd, and founds a cluster if it has none. A state directory is tied to one cluster, so that an etcd that
/// was emptied, or a wrong one, never passes for a new cluster.
fn take_seat(
    dir: &Path,
    etcd: &EtcdConfig,
    board: &mut Board,
    host: &mut dyn Host,
) -> Result<Option<(Secrets, Seat)>, ServeError> {
    let (seat, single) = (Seat::read(dir)?, Stored::read(dir)?);
    let own =
        seat.as_ref().map(|it| it.cluster.clone()).or(single.as_ref().map(|it| it.secrets.fingerprint()));
    let mismatch = |what: &str, cure: &str| {
        let cause = format!(
            "{} belongs to a cluster, and {} has {what} under {}",
            dir.display(),
            etcd.name(),
            etcd.prefix
        );
        Err(ServeError::Unfit(cause, format!("{cure}, or give a new --state-dir")))
    };
    let mut has_met_import = false;
    while !host.is_stopping() {
        let outcome = match board.look() {
            Ok(View { secrets: Some(secrets), .. })
                if own.as_ref().is_some_and(|it| *it != secrets.fingerprint()) =>
            {
                return mismatch("another", "check --etcd and --etcd-prefix");
            }
            Ok(View { secrets: Some(secrets), .. }) => {
                let seat = seat.map_or_else(|| Seat::take(dir, &secrets), Ok)?;
                return Ok(Some((secrets, seat)));
            }
            Ok(View { epoch: Some(_), .. }) => {
                if !std::mem::replace(&mut has_met_import, true) {
                    tracing::warn!(
                        "waits for `kaon etcd import` to end; if that was cut short, run it again"
                    );
                }
                Ok(())
            }
            Ok(_) if seat.is_some() => {
                return mismatch(
                    "nothing",
                    "check --etcd and --etcd-prefix, restore a backup with `kaon etcd import`",
                );
            }
            Ok(_) if single.is_some() => {
                return mismatch(
                    "nothing",
                    &format!("move it there with `kaon etcd import {}`", dir.display()),
                );
            }
            Ok(_) => {
                tracing::info!("founds a new cluster, since {} has none under {}", etcd.name(), etcd.prefix);
                board.found(&Secrets::generate())
            }
            Err(error) => Err(error),
        };
        if let Err(error @ Error::Refused(_)) = &outcome {
            return Err(etcd.failure(error));
        }
        board.note(outcome);
        std::thread::sleep(TICK);
    }
    Ok(None)
}
