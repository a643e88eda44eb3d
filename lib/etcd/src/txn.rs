//! Shorthands for the conditions and operations of a transaction, and for its answer.

use crate::etcdserverpb::compare::{CompareResult, CompareTarget, TargetUnion};
use crate::etcdserverpb::request_op::Request;
use crate::etcdserverpb::{Compare, DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnResponse};

impl RequestOp {
    /// Reads one key.
    pub fn get(key: Vec<u8>) -> Self {
        Self { request: Some(Request::RequestRange(RangeRequest { key, ..RangeRequest::default() })) }
    }

    /// Sets a key that has no lease.
    pub fn put(key: Vec<u8>, value: Vec<u8>) -> Self {
        Self::put_leased(key, value, 0)
    }

    /// Sets a key until a lease ends.
    pub fn put_leased(key: Vec<u8>, value: Vec<u8>, lease: i64) -> Self {
        Self { request: Some(Request::RequestPut(PutRequest { key, value, lease })) }
    }

    /// Deletes the keys from `key` up to, but without, `range_end`.
    pub fn delete(key: Vec<u8>, range_end: Vec<u8>) -> Self {
        Self { request: Some(Request::RequestDeleteRange(DeleteRangeRequest { key, range_end })) }
    }
}

impl Compare {
    /// The key doesn't exist.
    pub fn absent(key: Vec<u8>) -> Self {
        Self::new(key, CompareResult::Equal, CompareTarget::Create, TargetUnion::CreateRevision(0))
    }

    /// The key exists, and its value sorts after this one.
    pub fn above(key: Vec<u8>, value: Vec<u8>) -> Self {
        Self::new(key, CompareResult::Greater, CompareTarget::Value, TargetUnion::Value(value))
    }

    /// The key exists, and its value sorts before this one.
    pub fn below(key: Vec<u8>, value: Vec<u8>) -> Self {
        Self::new(key, CompareResult::Less, CompareTarget::Value, TargetUnion::Value(value))
    }

    fn new(key: Vec<u8>, result: CompareResult, target: CompareTarget, operand: TargetUnion) -> Self {
        Self { result: result.into(), target: target.into(), key, target_union: Some(operand) }
    }
}

impl TxnResponse {
    /// The value that the transaction's first operation read.
    pub fn first_value(&self) -> Option<&[u8]> {
        Some(&self.responses.first()?.response_range.as_ref()?.kvs.first()?.value)
    }
}
