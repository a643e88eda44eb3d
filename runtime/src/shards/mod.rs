//! What daemons run on: pinned threads that each own their sockets and state, and talk by mail.

mod acceptor;
mod alarm;
mod backend;
mod connections;
mod descriptors;
mod forward;
mod handler;
mod host;
pub mod http;
pub mod metrics;
mod network;
mod readiness;
mod requests;
mod site;
mod spares;
mod successor;
mod turn;

pub use acceptor::Acceptor;
pub use backend::{BackendError, UringError, prepare_process, probe_uring};
pub use descriptors::Purpose;
pub use host::{advertised, listen_hint, raise_descriptor_limit};
pub use network::{Answer, ConnId, Io, Network, NewConnection};
pub use turn::{Shard, ShardThread, StartError, spawn_pinned};
