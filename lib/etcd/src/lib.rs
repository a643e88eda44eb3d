//! A blocking client for etcd's v3 API, over gRPC. The `etcd-client` crate would need `protoc` wherever kaon is built.

mod client;
mod members;
mod metrics;
mod wire;

pub use self::client::{Client, Error, Patience};
pub use self::members::{Credentials, Members};
pub use self::metrics::Metrics;
pub use self::wire::{Compare, KeyValue, Op, Range, Rows, Status, Txn, TxnAnswer};
