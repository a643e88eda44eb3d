//! The store's keyspace in etcd, under `PREFIX/store/`.

use std::time::{Duration, Instant};

use kaon_etcd::{Client, Compare, Error, Op, Patience, Range, Txn};
use kaon_runtime::StartError;

use super::EtcdConfig;
use super::space::{CHANGE_BYTES, Space};
use crate::store::{Change, FIRST_PAGE_ROWS, Fence, Keyspace, Limits, Page, StoreError};

/// etcd's defaults are 128 operations and 1.5 MiB. The rest is for the fence, and for the prefix on every key.
const LIMITS: Limits = Limits { changes: 127, bytes: 1 << 20 };
/// etcd elects a leader of its own within this, so that no client hears of it.
const PATIENCE: Patience = Patience { attempt: Duration::from_secs(2), total: Duration::from_secs(5) };
/// After that, calls fail at once for this long, so that those which have queued up don't each wait as well.
const RESPITE: Duration = Duration::from_secs(1);

pub(super) struct EtcdKeys {
    client: Client,
    name: String,
    prefix: Vec<u8>,
    fence_key: Vec<u8>,
    /// What it reads as of, or 0 for the present.
    pub revision: i64,
    /// With this, it writes only while there is room.
    pub space: Option<Space>,
    outage: Option<(Instant, Error)>,
}

impl EtcdKeys {
    pub fn new(etcd: &EtcdConfig) -> Result<Self, StartError> {
        Ok(Self {
            client: Client::new(etcd.members.clone(), PATIENCE)?,
            name: etcd.name(),
            prefix: rows_prefix(&etcd.prefix),
            fence_key: super::board::key(&etcd.prefix, "fence"),
            revision: 0,
            space: None,
            outage: None,
        })
    }

    fn key(&self, key: &[u8]) -> Vec<u8> {
        [&self.prefix, key].concat()
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut Client) -> Result<T, Error>) -> Result<T, StoreError> {
        self.outage.take_if(|(until, _)| *until <= Instant::now());
        let answer =
            self.outage.as_ref().map_or_else(|| call(&mut self.client), |(_, error)| Err(error.clone()));
        answer.map_err(|error| {
            let (cause, cure) = (format!("{}: {error}", self.name), cure(&error));
            match error {
                Error::Refused(_) => return StoreError::new(cause).with_cure(cure),
                Error::Away { .. } => _ = self.outage.get_or_insert((Instant::now() + RESPITE, error)),
                Error::Full => {}
            }
            StoreError::passing(cause, cure)
        })
    }
}

impl Keyspace for EtcdKeys {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn limits(&self) -> Limits {
        LIMITS
    }

    fn write(&mut self, allowed: std::ops::Range<Fence>, changes: &[Change]) -> Result<bool, StoreError> {
        // One that only deletes, or only raises the fence, may be what makes room.
        if let Some(space) =
            self.space.as_ref().filter(|_| changes.iter().any(|it| matches!(it, Change::Put(..))))
        {
            let size = |(Change::Put(key, rest) | Change::Delete(key, rest)): &Change| {
                (self.prefix.len() + key.len() + rest.len()) as u64 + CHANGE_BYTES
            };
            let bytes = changes.iter().map(size).sum::<u64>() + self.fence_key.len() as u64 + CHANGE_BYTES;
            space.take(bytes).map_err(|(cause, cure)| {
                StoreError::passing(format!("{}, which {cause}", self.name), cure)
            })?;
        }
        let op = |change: &Change| match change {
            Change::Put(key, value) => Op::put(self.key(key), value.clone()),
            Change::Delete(from, to) => Op::delete(self.key(from), self.key(to)),
        };
        let (key, fence) = (&self.fence_key, fence_bytes(allowed.end));
        let earlier =
            allowed.start.count.checked_sub(1).map(|count| fence_bytes(Fence { count, ..allowed.start }));
        let txn = Txn {
            conditions: vec![
                Compare::below(key.clone(), fence.clone()),
                Compare::above(key.clone(), earlier.unwrap_or(vec![0])),
            ],
            then: changes.iter().map(op).chain([Op::put(key.clone(), fence.clone())]).collect(),
            otherwise: vec![Op::get(key.clone())],
        };
        let answer = self.call(|client| client.txn(&txn))?;
        // One that was sent again finds its own fence.
        Ok(answer.held || answer.value() == Some(&fence))
    }

    fn read(&mut self, from: &[u8], to: &[u8], most: usize, keys_only: bool) -> Result<Page, StoreError> {
        let range = Range {
            from: self.key(from),
            to: self.key(to),
            limit: most as i64,
            revision: self.revision,
            keys_only,
        };
        let rows = self.call(|client| client.range(&range));
        // A long page may have failed for its size alone, and a short one comes next.
        self.outage.take_if(|_| most > FIRST_PAGE_ROWS);
        let rows = rows?.rows;
        Ok(rows
            .into_iter()
            .filter_map(|row| Some((row.key.strip_prefix(&*self.prefix)?.to_vec(), row.value)))
            .collect())
    }
}

pub(super) fn rows_prefix(prefix: &str) -> Vec<u8> {
    format!("{prefix}/store/").into()
}

/// Above every key under a prefix that ends in a slash.
pub(super) fn end_of(prefix: &[u8]) -> Vec<u8> {
    [&prefix[..prefix.len() - 1], &[b'/' + 1]].concat()
}

/// They sort as fences do.
pub(super) fn fence_bytes(Fence { epoch, count }: Fence) -> Vec<u8> {
    [&epoch.to_be_bytes()[..], &count.to_be_bytes()].concat()
}

pub(super) fn cure(error: &Error) -> &'static str {
    // A member that takes a connection and then ends it, again and again, doesn't like how it was greeted.
    const OF_TLS: [&str; 7] = ["ertificate", "alert", "closed", "reset", "pipe", "frame", "corrupt"];
    match error {
        Error::Away { cause, .. } if OF_TLS.iter().any(|word| cause.contains(word)) => {
            "check whether etcd wants http or https, and --etcd-cacert, --etcd-cert and --etcd-key"
        }
        Error::Away { .. } => "see that more than half of etcd's members run, and that --etcd names them",
        Error::Full => {
            "raise etcd's --quota-backend-bytes, or run `etcdctl compact` and `etcdctl defrag`, and then `etcdctl alarm disarm`"
        }
        Error::Refused(why) if why.contains("too many operations") || why.contains("too large") => {
            "give etcd at least its default --max-txn-ops and --max-request-bytes"
        }
        Error::Refused(why) if ["auth", "permission", "user"].iter().any(|word| why.contains(word)) => {
            "give --etcd-user and --etcd-password-file, of a user who may read and write under --etcd-prefix"
        }
        Error::Refused(_) => "check --etcd and --etcd-prefix, and see etcd's log",
    }
}
