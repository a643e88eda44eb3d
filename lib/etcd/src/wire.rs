//! The fields that kaon uses of etcd's messages, under the numbers that `etcdserverpb` gives them.

use prost::{Message, Oneof};

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Header {
    #[prost(int64, tag = "3")]
    revision: i64,
}

/// A key as it is stored.
#[derive(Clone, PartialEq, Message)]
#[allow(missing_docs)]
pub struct KeyValue {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    /// Of its last change.
    #[prost(int64, tag = "3")]
    pub revision: i64,
    #[prost(bytes = "vec", tag = "5")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

/// The keys from `from`, and below `to`. With no `to`, that one key.
#[derive(Clone, PartialEq, Message)]
#[allow(missing_docs)]
pub struct Range {
    #[prost(bytes = "vec", tag = "1")]
    pub from: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub to: Vec<u8>,
    /// With 0, all of them.
    #[prost(int64, tag = "3")]
    pub limit: i64,
    /// With 0, the present.
    #[prost(int64, tag = "4")]
    pub revision: i64,
    #[prost(bool, tag = "8")]
    pub keys_only: bool,
}

/// What a [`Range`] holds, in order.
#[derive(Clone, PartialEq, Message)]
#[allow(missing_docs)]
pub struct Rows {
    #[prost(message, optional, tag = "1")]
    header: Option<Header>,
    #[prost(message, repeated, tag = "2")]
    pub rows: Vec<KeyValue>,
}

impl Rows {
    /// Of the whole of etcd, when they were read.
    pub fn revision(&self) -> i64 {
        self.header.as_ref().map_or(0, |header| header.revision)
    }
}

#[derive(Clone, PartialEq, Message)]
struct Put {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
    #[prost(int64, tag = "3")]
    lease: i64,
}

/// One step of a [`Txn`].
#[derive(Clone, PartialEq, Message)]
pub struct Op {
    #[prost(oneof = "Step", tags = "1, 2, 3")]
    step: Option<Step>,
}

#[derive(Clone, PartialEq, Oneof)]
enum Step {
    #[prost(message, tag = "1")]
    Get(Range),
    #[prost(message, tag = "2")]
    Put(Put),
    /// Its first two fields are those of a request to delete.
    #[prost(message, tag = "3")]
    Delete(Range),
}

impl Op {
    /// Reads one key.
    pub fn get(key: Vec<u8>) -> Self {
        Self { step: Some(Step::Get(Range { from: key, ..Range::default() })) }
    }

    /// Sets a key for good.
    pub fn put(key: Vec<u8>, value: Vec<u8>) -> Self {
        Self::put_leased(key, value, 0)
    }

    /// Sets a key until a lease ends.
    pub fn put_leased(key: Vec<u8>, value: Vec<u8>, lease: i64) -> Self {
        Self { step: Some(Step::Put(Put { key, value, lease })) }
    }

    /// Deletes the keys from `from`, and below `to`.
    pub fn delete(from: Vec<u8>, to: Vec<u8>) -> Self {
        Self { step: Some(Step::Delete(Range { from, to, ..Range::default() })) }
    }
}

/// A condition of a [`Txn`].
#[derive(Clone, PartialEq, Message)]
pub struct Compare {
    #[prost(int32, tag = "1")]
    relation: i32,
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(bytes = "vec", tag = "3")]
    key: Vec<u8>,
    #[prost(int64, optional, tag = "5")]
    created_at: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "7")]
    value: Option<Vec<u8>>,
}

impl Compare {
    const EQUAL: i32 = 0;
    const GREATER: i32 = 1;
    const LESS: i32 = 2;
    const CREATION: i32 = 1;
    const VALUE: i32 = 3;

    /// There is no such key.
    pub fn absent(key: Vec<u8>) -> Self {
        Self { relation: Self::EQUAL, target: Self::CREATION, key, created_at: Some(0), value: None }
    }

    /// There is such a key, and its bytes sort after these.
    pub fn above(key: Vec<u8>, value: Vec<u8>) -> Self {
        Self { relation: Self::GREATER, ..Self::below(key, value) }
    }

    /// There is such a key, and its bytes sort before these.
    pub fn below(key: Vec<u8>, value: Vec<u8>) -> Self {
        Self { relation: Self::LESS, target: Self::VALUE, key, created_at: None, value: Some(value) }
    }
}

/// Steps that are taken as one. No key may be put twice, or put and deleted.
#[derive(Clone, PartialEq, Message)]
#[allow(missing_docs)]
pub struct Txn {
    #[prost(message, repeated, tag = "1")]
    pub conditions: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub then: Vec<Op>,
    #[prost(message, repeated, tag = "3")]
    pub otherwise: Vec<Op>,
}

/// What a [`Txn`] did.
#[derive(Clone, PartialEq, Message)]
pub struct TxnAnswer {
    /// Whether its conditions held.
    #[prost(bool, tag = "2")]
    pub held: bool,
    #[prost(message, repeated, tag = "3")]
    steps: Vec<StepAnswer>,
}

#[derive(Clone, PartialEq, Message)]
struct StepAnswer {
    #[prost(message, optional, tag = "1")]
    read: Option<Rows>,
}

impl TxnAnswer {
    /// The value that its first step read.
    pub fn value(&self) -> Option<&[u8]> {
        Some(&self.steps.first()?.read.as_ref()?.rows.first()?.value)
    }
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct WatchRequest {
    #[prost(message, optional, tag = "1")]
    pub create: Option<Watch>,
}

/// The changes of the keys from `from` and below `to`, from a revision on.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Watch {
    #[prost(bytes = "vec", tag = "1")]
    pub from: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub to: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct WatchAnswer {
    #[prost(bool, tag = "4")]
    pub canceled: bool,
    /// Where the history begins, if that is later than was asked for.
    #[prost(int64, tag = "5")]
    pub compacted: i64,
    #[prost(string, tag = "6")]
    pub reason: String,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<Event>,
}

/// A key was put or deleted.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Event {
    #[prost(message, optional, tag = "2")]
    pub row: Option<KeyValue>,
}

/// A request to compact, to renew or to revoke: each is one number, in its first field. So is one for a lease.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Number {
    #[prost(int64, tag = "1")]
    pub number: i64,
}

/// The answer to a grant or a renewal.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Lease {
    #[prost(int64, tag = "2")]
    pub id: i64,
    #[prost(int64, tag = "3")]
    pub seconds: i64,
}

/// The size of one member's database.
#[derive(Clone, PartialEq, Message)]
pub struct Status {
    /// What is not free for reuse, history included.
    #[prost(int64, tag = "9")]
    pub used_bytes: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Login {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Token {
    #[prost(string, tag = "2")]
    pub token: String,
}
