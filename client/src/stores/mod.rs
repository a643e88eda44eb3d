//! The agents' stores of values, as a pool's client and its executors use them. Everything here blocks.
//!
//! | Module | Job |
//! |---|---|
//! | `bytes` | A value in this process |
//! | `link` | One connection to one store |
//! | `writer` | Copying a value into a store's file |

mod bytes;
mod link;
mod writer;

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use kaon_schema::message::Endpoint;
use kaon_values::wire::{MissingValue, StoreAddress, StoreKey};

pub use self::bytes::ValueBytes;
pub(crate) use self::bytes::ValueFileReader;
pub(crate) use self::link::StoreLink;
pub(crate) use self::writer::ValueWriter;
use crate::locked;

/// How many idle connections are kept.
const KEPT_LINKS: usize = 16;
/// A store closes an idle connection from another host a little later than this.
const REMOTE_IDLE_TIME: Duration = Duration::from_secs(20);

/// Why a store didn't do what it was asked.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    /// It may work later, or with another agent.
    #[error("can't reach the agent's store: {0}")]
    Unreachable(String),
    /// Its agent has restarted, or has ended the pool's session. It has none of the pool's values.
    #[error("the pool's session with the agent has ended")]
    NoSession,
    #[error("{0}")]
    Refused(String),
    /// This process is short of something.
    #[error("{0}")]
    Local(#[from] io::Error),
}

/// A pool's connections to stores. Any thread may use it.
pub(crate) struct Stores {
    secret: String,
    idle: Mutex<Vec<(Endpoint, StoreLink, Instant)>>,
}

impl Stores {
    pub fn new(secret: String) -> Self {
        Self { secret, idle: Mutex::default() }
    }

    /// Runs `action` with a connection to a store. The connection is kept unless that fails.
    pub fn with_link<T>(
        &self,
        endpoint: &Endpoint,
        action: impl FnOnce(&mut StoreLink) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let mut idle = locked(&self.idle);
        idle.retain(|(_, link, since)| link.is_local() || since.elapsed() < REMOTE_IDLE_TIME);
        let kept = idle.iter().rposition(|(it, ..)| it == endpoint).map(|place| idle.remove(place));
        drop(idle);
        let (endpoint, mut link) = match kept {
            Some((endpoint, link, _)) => (endpoint, link),
            None => (endpoint.clone(), StoreLink::dial(endpoint, &self.secret)?),
        };
        let outcome = action(&mut link)?;
        let mut idle = locked(&self.idle);
        if idle.len() >= KEPT_LINKS {
            let oldest_remote = idle.iter().position(|(_, link, _)| !link.is_local());
            idle.remove(oldest_remote.unwrap_or(0));
        }
        idle.push((endpoint, link, Instant::now()));
        Ok(outcome)
    }

    /// Tries `action` with one agent after another, until it finds the value there.
    pub fn try_each<T>(
        &self,
        key: StoreKey,
        agents: &[(u64, Endpoint)],
        mut action: impl FnMut(&mut StoreLink) -> Result<Option<T>, StoreError>,
    ) -> Result<Result<T, MissingValue>, StoreError> {
        let mut missing = MissingValue { key: key.key, absent_at: Vec::new(), why: "no agent has it".into() };
        for (agent, endpoint) in agents {
            match self.with_link(endpoint, &mut action) {
                Ok(Some(found)) => return Ok(Ok(found)),
                Ok(None) | Err(StoreError::NoSession) => missing.absent_at.push(*agent),
                Err(error @ (StoreError::Unreachable(_) | StoreError::Refused(_))) => {
                    missing.why = error.to_string()
                }
                Err(error @ StoreError::Local(_)) => return Err(error),
            }
        }
        Ok(Err(missing))
    }

    /// Closes the connections.
    pub fn clear(&self) {
        locked(&self.idle).clear();
    }
}

/// A key for a new value.
pub(crate) fn new_key(parts: &[&[u8]]) -> StoreKey {
    let size = parts.iter().map(|part| part.len() as u64).sum();
    StoreKey { key: u64::from_le_bytes(kaon_runtime::tls::random()), size }
}

pub(crate) fn address_of(endpoint: &Endpoint) -> StoreAddress {
    StoreAddress { addresses: endpoint.addresses.clone(), certificate: endpoint.certificate.clone() }
}

pub(crate) fn endpoint_of(StoreAddress { addresses, certificate }: StoreAddress) -> Endpoint {
    Endpoint { addresses, certificate, ..Endpoint::default() }
}
