//! A blocking client for the few calls of etcd's v3 API that kaon makes, over gRPC.
//!
//! The messages are generated from `etcd.proto` and checked in, so building kaon needs no protobuf compiler. The
//! `etcd-client` crate would need `protoc`.

mod client;
#[allow(missing_docs, clippy::enum_variant_names)]
#[path = "generated/etcdserverpb.rs"]
#[rustfmt::skip]
mod etcdserverpb;
mod members;
mod metrics;
mod txn;

pub use self::client::{EtcdClient, EtcdError, EtcdTimeouts};
pub use self::etcdserverpb::{
    Compare, KeyValue, RangeRequest, RangeResponse, RequestOp, TxnRequest, TxnResponse,
};
pub use self::members::{EtcdCredentials, EtcdMembers};
pub use self::metrics::MetricsReader;
