//! kaon's master. Its shards hold the connections and run the jobs, and its allocator leases agents' resources to them.
//!
//! | Module | Its job |
//! |---|---|
//! | `daemon` | The process: its files, ports and threads |
//! | `shard` | Routes each connection's messages. `mailbox` has what other threads send it |
//! | `holders` | Fill leases with work: jobs' dispatchers, direct clients and a gateway |
//! | `allocator` | Decides who gets which lease |
//! | `control_plane` | All that is stored, on the first shard: `jobs`, `services`, `users` and `cluster`'s drains |
//! | `journal` | Holds back what depends on a write, until `store` has it |
//! | `blobs` | Imported images and sent files |
//! | `ha` | Elects one of several masters |

mod allocator;
mod auth;
mod blobs;
mod cluster;
mod control_plane;
mod daemon;
mod effects;
mod ha;
mod holders;
mod ids;
mod jobs;
mod journal;
mod mailbox;
mod metrics;
mod pending;
mod services;
mod shard;
pub mod store;
#[cfg(test)]
mod testing;

mod users;

pub use crate::allocator::{AllocatorBench, AllocatorLoop, Rig};
pub use crate::auth::{Anonymous, TOKEN_OUTDATED, Tokens, User, UserId, UserPolicy, Users};
pub use crate::blobs::service::BlobMail;
pub use crate::cluster::agent_table::AgentTable;
pub use crate::daemon::parts::{Parts, Settings};
pub use crate::daemon::serve::{Config, ServeError, Serving, serve};
pub use crate::daemon::threads::{Entrance, Master};
pub use crate::ha::{Compaction, Ending, EtcdConfig, Host, Moved, Term, back_up, import, serve_elected};
pub use crate::ha::{CopiedBytes, MasterProcess, StopReason};
pub use crate::holders::gateway::{Gateway, GatewayConfig, GatewayFactory, GatewaySettings};
pub use crate::holders::{ClusterEvent, LeaseHolder, MIN_BULK_LEASE, ShardState};
pub use crate::mailbox::MasterMail;
// TEMPORARY
pub use crate::mailbox::MasterMail as Mail;
pub use crate::mailbox::member::JoinedAgent;
pub use crate::shard::MasterShard;
