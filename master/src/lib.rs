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
//! | `work` | Lists, explains and cancels work of any kind, on all shards |
//! | `usage`, `audit` | Record what was leased, and who changed what |
//! | `blobs` | Imported images and sent files |
//! | `ha` | Elects one of several masters |

mod allocator;
mod audit;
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
mod usage;
mod users;
mod work;

pub use crate::allocator::{AllocatorBench, AllocatorLoop};
pub use crate::auth::{
    Anonymous, AnonymousName, TOKEN_OUTDATED, Tokens, User, UserId, UserPolicy, UserTable,
};
pub use crate::blobs::service::BlobMail;
pub use crate::cluster::agent_table::AgentTable;
pub use crate::daemon::parts::{MasterSettings, Parts};
pub use crate::daemon::serve::{MasterConfig, ServeError, Serving, serve};
pub use crate::daemon::threads::{Master, MasterHandle};
pub use crate::ha::{
    Compaction, CopiedBytes, ElectionHost, EtcdConfig, StopReason, Term, back_up, import, serve_elected,
};
pub use crate::holders::gateway::{Gateway, GatewayConfig, GatewayFactory, GatewaySettings};
pub use crate::holders::{ClusterEvent, LeaseHolder, MIN_BULK_LEASE, ShardState};
pub use crate::mailbox::MasterMail;
pub use crate::mailbox::member::JoinedAgent;
pub use crate::shard::MasterShard;
pub use crate::work::WorkQuery;
