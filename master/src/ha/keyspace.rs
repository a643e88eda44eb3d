//! The store's keyspace in etcd, under `PREFIX/store/`.

use std::time::{Duration, Instant};

use kaon_etcd::{Compare, EtcdClient, EtcdError, EtcdTimeouts, RangeRequest, RequestOp, TxnRequest};
use kaon_runtime::StartError;

use super::config::EtcdConfig;
use super::hints::hint;
use super::layout::{self, fence_bytes, rows_prefix};
use super::quota::{CHANGE_BYTES, EtcdQuota};
use crate::store::{FIRST_PAGE_ROWS, Fence, KeyPage, Keyspace, StoreChange, StoreError, TxnLimits};

/// etcd's defaults are 128 operations and 1.5 MiB. The rest is for the fence, and for the prefix on every key.
const LIMITS: TxnLimits = TxnLimits { changes: 127, bytes: 1 << 20 };
/// Long enough for etcd to elect a leader of its own, so that kaon's clients don't notice.
const TIMEOUTS: EtcdTimeouts =
    EtcdTimeouts { attempt: Duration::from_secs(2), total: Duration::from_secs(5) };
/// After a timeout, calls fail at once for this long, so that those which have queued up don't each wait as well.
const FAIL_FAST_TIME: Duration = Duration::from_secs(1);

pub(super) struct EtcdKeyspace {
    client: EtcdClient,
    name: String,
    prefix: Vec<u8>,
    fence_key: Vec<u8>,
    /// The revision that it reads, or 0 for the newest.
    pub revision: i64,
    /// If present, writes are refused when etcd is nearly full.
    pub quota: Option<EtcdQuota>,
    outage: Option<(Instant, EtcdError)>,
}

impl EtcdKeyspace {
    pub fn new(etcd: &EtcdConfig) -> Result<Self, StartError> {
        Ok(Self {
            client: EtcdClient::new(etcd.members.clone(), TIMEOUTS)?,
            name: etcd.name(),
            prefix: rows_prefix(&etcd.prefix),
            fence_key: layout::registry_key(&etcd.prefix, "fence"),
            revision: 0,
            quota: None,
            outage: None,
        })
    }

    fn key(&self, key: &[u8]) -> Vec<u8> {
        [&self.prefix, key].concat()
    }

    fn call<T>(
        &mut self,
        call: impl FnOnce(&mut EtcdClient) -> Result<T, EtcdError>,
    ) -> Result<T, StoreError> {
        self.outage.take_if(|(until, _)| *until <= Instant::now());
        let answer =
            self.outage.as_ref().map_or_else(|| call(&mut self.client), |(_, error)| Err(error.clone()));
        answer.map_err(|error| {
            let (cause, hint) = (format!("{}: {error}", self.name), hint(&error));
            match error {
                EtcdError::Refused(_) => return StoreError::new(cause).with_hint(hint),
                EtcdError::Unreachable { .. } => {
                    _ = self.outage.get_or_insert((Instant::now() + FAIL_FAST_TIME, error))
                }
                EtcdError::Full => {}
            }
            StoreError::transient(cause, hint)
        })
    }
}

impl Keyspace for EtcdKeyspace {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn limits(&self) -> TxnLimits {
        LIMITS
    }

    fn write(
        &mut self,
        allowed: std::ops::Range<Fence>,
        changes: &[StoreChange],
    ) -> Result<bool, StoreError> {
        // A write that only deletes, or only raises the fence, is always allowed: it may be what frees space.
        if let Some(quota) = &self.quota
            && changes.iter().any(|it| matches!(it, StoreChange::Put(..)))
        {
            let size = |(StoreChange::Put(key, rest) | StoreChange::Delete(key, rest)): &StoreChange| {
                (self.prefix.len() + key.len() + rest.len()) as u64 + CHANGE_BYTES
            };
            let bytes = changes.iter().map(size).sum::<u64>() + self.fence_key.len() as u64 + CHANGE_BYTES;
            quota.take(bytes).map_err(|(cause, hint)| {
                StoreError::transient(format!("{}, which {cause}", self.name), hint)
            })?;
        }
        let op = |change: &StoreChange| match change {
            StoreChange::Put(key, value) => RequestOp::put(self.key(key), value.clone()),
            StoreChange::Delete(from, to) => RequestOp::delete(self.key(from), self.key(to)),
        };
        let (key, fence) = (&self.fence_key, fence_bytes(allowed.end));
        let earlier =
            allowed.start.count.checked_sub(1).map(|count| fence_bytes(Fence { count, ..allowed.start }));
        let txn = TxnRequest {
            compare: vec![
                Compare::below(key.clone(), fence.clone()),
                Compare::above(key.clone(), earlier.unwrap_or(vec![0])),
            ],
            success: changes.iter().map(op).chain([RequestOp::put(key.clone(), fence.clone())]).collect(),
            failure: vec![RequestOp::get(key.clone())],
        };
        let answer = self.call(|client| client.txn(&txn))?;
        // A transaction that was retried after it had succeeded finds its own fence.
        Ok(answer.succeeded || answer.first_value() == Some(&fence))
    }

    fn read(&mut self, from: &[u8], to: &[u8], limit: usize, keys_only: bool) -> Result<KeyPage, StoreError> {
        let range = RangeRequest {
            key: self.key(from),
            range_end: self.key(to),
            limit: limit as i64,
            revision: self.revision,
            keys_only,
        };
        let rows = self.call(|client| client.range(&range));
        // A long page may have failed for its size alone, and a short one comes next.
        if limit > FIRST_PAGE_ROWS {
            self.outage = None;
        }
        let rows = rows?.kvs;
        Ok(rows
            .into_iter()
            .filter_map(|row| Some((row.key.strip_prefix(&*self.prefix)?.to_vec(), row.value)))
            .collect())
    }
}
