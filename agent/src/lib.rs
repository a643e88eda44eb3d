//! kaon's agent: it installs the leases that the master orders, and passes their tasks and calls between whoever holds a
//! lease and the processes that do the work.
//!
//! Each module uses only those below it in this list.
//!
//! | Module | Its job |
//! |---|---|
//! | `daemon` | Starts, reloads and stops the agent's threads and launchers |
//! | `shard` | The event loop's handlers, which hand each message to one of the modules below |
//! | [`extension`] | The hook through which another crate runs work of its own on the agent |
//! | `session` | Membership in the cluster, and the ledger of what is leased |
//! | `leases` | Each lease's state, by kind: tasks, durable tasks, calls or a service |
//! | `provision` | Fetches images and files, and looks up accounts |
//! | [`usage`] | Measures what tasks use |
//! | `mailbox` | What other threads send to a shard |

mod daemon;
pub mod extension;
mod leases;
mod mailbox;
mod provision;
mod session;
mod shard;
pub mod usage;
mod values;

pub use kaon_launcher as launcher;
pub use kaon_launcher::cgroups::{CgroupTree, NoCgroups};
pub use kaon_launcher::inventory::{DeviceList, Inventory, ResourceOffer};
pub use kaon_launcher::{BridgeRange, ContainerSettings};

pub use crate::daemon::{
    Agent, AgentConfig, AgentDaemon, AgentHost, AgentHostConfig, AgentPorts, AgentServeError, AgentSetup,
    AgentState, IsolationMode, ReloadFailure, SavedState, UnstartedAgent, usable_cpus, usable_mem_bytes,
};
pub use crate::mailbox::{AgentEvent, PRIMARY_SHARD, RetirementPolicy};
pub use crate::provision::{Dial, ImageConfig, TaskEnvironmentConfig};
pub use crate::session::DialRequest;
pub use crate::shard::{AgentShard, WorkerSenders};
