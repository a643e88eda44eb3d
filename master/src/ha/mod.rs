//! High availability: several masters share a store in etcd, and elect a leader there. A failover is a restart on
//! another host, so it needs no recovery of its own.
//!
//! - **Electing** ([`registry`], [`candidate`]). In one transaction, a master takes the vacant leader key under an etcd
//!   lease, and raises the **fence** to the next epoch. The lease only decides when to try. Safety rests on the fence,
//!   and on no clock.
//! - **Writing** ([`keyspace`]). Every transaction raises the fence, and fails if it is higher already. Output goes into
//!   rows too, since a result is shown only once its output is durable.
//! - **Staying under the quota** ([`compactor`], [`quota`]). The leader measures etcd, compacts it if no other program
//!   has keys there, and stops writing short of etcd's alarm.
//! - **Stepping down.** A leader that can't reach etcd stays, since all the others may be cut off too. One that learns
//!   of a later epoch executes itself anew, so that nothing of its old view of the cluster can last. One that can't
//!   rule that out ([`standby_probe`]) answers nothing about what is stored.
//! - **Copying** ([`mirror`]). Standbys keep copies of the blobs that are too large for etcd.

mod candidate;
mod compactor;
mod config;
mod hints;
mod join;
mod keyspace;
mod layout;
mod lease;
mod mirror;
mod quota;
mod registry;
mod size_probe;
mod standby;
mod standby_probe;
mod transfer;

use std::time::Duration;

use kaon_runtime::{StartError, state};
use kaon_schema::message::Endpoint;

use self::candidate::ElectionCandidate;
pub use self::config::{Compaction, EtcdConfig};
use self::join::join_cluster;
use self::registry::MasterRegistry;
pub use self::transfer::{CopiedBytes, back_up, import};
use crate::daemon::state_dir;
pub use crate::mailbox::term::Term;
use crate::{MasterConfig, ServeError};

/// How often a master reads the registry. A watch would be quicker by half of this, and could go silent unnoticed.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The process that a master runs in.
pub trait ElectionHost {
    /// Whether it has been told to end.
    fn is_stopping(&mut self) -> bool;

    /// The access files are written, and list these addresses. Its own ports are for peers, HTTP and the gateway, or 0.
    fn on_registered(&mut self, addresses: &[String], ports: [u16; 3]);

    /// It leads, and its own clients connect there.
    fn on_elected(&mut self, endpoint: &Endpoint) -> Result<(), StartError>;
}

/// Why a master has stopped.
#[derive(PartialEq, Eq)]
pub enum StopReason {
    /// Its process was told to end.
    Stopped,
    /// It can no longer lead. The process must end or start anew, and at once.
    Deposed,
}

/// Stands by, and leads if it is elected.
pub fn serve_elected(
    config: &MasterConfig,
    etcd: &EtcdConfig,
    host: &mut dyn ElectionHost,
) -> Result<StopReason, ServeError> {
    let _lock = state::lock(&config.state_dir, state_dir::LOCK_FILE)?;
    let mut registry = MasterRegistry::new(etcd)?;
    match join_cluster(&config.state_dir, etcd, &mut registry, host)? {
        Some((secrets, member)) => {
            ElectionCandidate::new(config, etcd, host, registry, secrets, member)?.serve()
        }
        None => Ok(StopReason::Stopped),
    }
}
