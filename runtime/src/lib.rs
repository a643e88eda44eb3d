//! How kaon's processes run and reach each other: shards, pinning, sockets, TLS and the files that hold
//! credentials. Only `backend` names glommio and tokio.

mod access;
mod adaptive_yield;
pub mod attributes;
pub mod cores;
mod dial;
pub mod handover;
mod leader_discovery;
mod link;
mod liveness;
mod mailbox;
mod race;
pub mod state;
pub mod text;
pub mod tls;
mod wire;

pub use access::{Access, AccessError, port_of};
pub use adaptive_yield::AdaptiveYield;
pub use dial::{DialError, GREETING_TIMEOUT, dial, new_local_endpoint, open_tls, welcome};
pub use leader_discovery::{LeaderDiscovery, Leadership, Watch};
pub use link::Link;
pub use liveness::DEFAULT_SILENCE_LIMIT;
pub use mailbox::{Mailbox, Post, Sender};
pub use wire::LinkError;

#[cfg(feature = "shards")]
mod blocking;
#[cfg(feature = "shards")]
mod shards;
#[cfg(feature = "shards")]
pub use blocking::{BlockingPool, PoolFull};
#[cfg(feature = "shards")]
pub use shards::*;
