//! What daemons run on: pinned threads that each own their sockets and state, and talk by mail.

mod acceptor;
mod alarm;
mod connections;
pub mod http;
mod readiness;
mod turn;
mod uring;

pub use acceptor::Acceptor;
pub use connections::{ConnId, Io};
pub use turn::{Shard, ShardThread, StartError, spawn_pinned};
pub use uring::prepare_process;
