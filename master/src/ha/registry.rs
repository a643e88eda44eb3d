//! The master registry in etcd: the cluster's secrets, its leader, and where each master is. [`layout`] has its keys.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use kaon_etcd::{Compare, EtcdClient, EtcdError, EtcdTimeouts, RangeRequest, RequestOp, TxnRequest};
use kaon_runtime::{StartError, state};
use kaon_schema::message::{Endpoint, Masters};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::EtcdConfig;
use super::hints::hint;
use super::layout::{self, fence_bytes};
use crate::daemon::ports::ListenAddresses;
use crate::daemon::state_dir::{MemberFile, Secrets};
use crate::store::Fence;

/// Short, so that a member that hangs costs no lease.
pub(super) const TIMEOUTS: EtcdTimeouts =
    EtcdTimeouts { attempt: Duration::from_secs(1), total: Duration::from_secs(2) };
/// A master that is down stays in access files for this long.
const REGISTRATION_TTL: Duration = Duration::from_secs(7 * 86_400);

/// Where one master is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct MasterAddresses {
    pub addresses: Vec<String>,
    pub http: String,
    #[serde(rename = "mesos")]
    pub gateway: Option<String>,
}

impl MasterAddresses {
    pub fn of(listen_addresses: &ListenAddresses) -> Self {
        let mut addresses = listen_addresses.access.masters.clone();
        // The last of several addresses is loopback, which on another master's host would lead to that master.
        addresses.truncate((addresses.len() - 1).max(1));
        let host = addresses[0].rsplit_once(':').map_or("", |(host, _)| host);
        let reached = |bound: SocketAddr| {
            if bound.ip().is_unspecified() { format!("{host}:{}", bound.port()) } else { bound.to_string() }
        };
        let (http, gateway) = (
            reached(listen_addresses.http),
            listen_addresses.gateway.as_ref().map(|it| it.address.to_string()),
        );
        Self { addresses, http, gateway }
    }
}

/// The registry at one moment.
#[derive(Default)]
pub(super) struct RegistrySnapshot {
    pub revision: i64,
    pub secrets: Option<Secrets>,
    pub epoch: Option<u32>,
    pub leader: Option<LeaderKey>,
    /// By member id.
    pub members: BTreeMap<String, MasterAddresses>,
    pub has_backup: bool,
}

pub(super) struct LeaderKey {
    pub member_id: String,
    /// The etcd lease under which the key exists.
    pub lease: i64,
}

impl RegistrySnapshot {
    pub fn leader_lease(&self) -> Option<i64> {
        self.leader.as_ref().map(|leader| leader.lease)
    }

    /// Whether this is the cluster that a master belongs to.
    pub fn is_cluster_of(&self, member: &MemberFile) -> bool {
        self.secrets.as_ref().is_some_and(|secrets| secrets.fingerprint() == member.cluster)
    }

    /// What a standby tells its peers, if the master with this id leads.
    pub fn masters(&self, leader: Option<&String>) -> Masters {
        let leader =
            leader.and_then(|id| self.members.get(id)).map(|it| it.addresses.clone()).unwrap_or_default();
        // A host that was installed anew has two member ids for a while.
        let others =
            BTreeSet::from_iter(self.members.values().map(|it| &it.addresses).filter(|&it| *it != leader));
        let standbys =
            others.into_iter().map(|it| Endpoint { addresses: it.clone(), ..Endpoint::default() }).collect();
        Masters { epoch: self.epoch.unwrap_or_default(), leader, standbys, ..Masters::default() }
    }
}

pub(super) struct MasterRegistry {
    pub client: EtcdClient,
    name: String,
    prefix: String,
    /// When this master must register again.
    renewal_due: Instant,
    /// The error that was last logged.
    last_error: Option<EtcdError>,
}

impl MasterRegistry {
    pub fn new(etcd: &EtcdConfig) -> Result<Self, StartError> {
        let client = EtcdClient::new(etcd.members.clone(), TIMEOUTS)?;
        Ok(Self {
            client,
            name: etcd.name(),
            prefix: etcd.prefix.clone(),
            renewal_due: Instant::now(),
            last_error: None,
        })
    }

    pub fn read_snapshot(&mut self) -> Result<RegistrySnapshot, EtcdError> {
        let from = self.key("");
        let found = self.client.range(&RangeRequest {
            key: from.clone(),
            range_end: layout::end_of(&from),
            ..RangeRequest::default()
        })?;
        let mut view = RegistrySnapshot {
            revision: found.header.map_or(0, |header| header.revision),
            ..RegistrySnapshot::default()
        };
        for row in found.kvs {
            let key = String::from_utf8_lossy(row.key.get(from.len()..).unwrap_or_default());
            match key.split_once('/').unwrap_or((&key, "")) {
                ("cluster", _) => view.secrets = Some(parse(&key, &row.value)?),
                ("fence", _) => view.epoch = row.value.first_chunk().map(|&it| u32::from_be_bytes(it)),
                ("leader", _) => {
                    view.leader = Some(LeaderKey {
                        member_id: String::from_utf8_lossy(&row.value).into(),
                        lease: row.lease,
                    })
                }
                ("seats", id) => {
                    if let Ok(addresses) = parse(&key, &row.value) {
                        view.members.insert(id.into(), addresses);
                    }
                }
                ("backup", _) => view.has_backup = true,
                _ => {}
            }
        }
        view.members.retain(|_, addresses| !addresses.addresses.is_empty());
        Ok(view)
    }

    /// Logs a failure, unless the last one was of the same kind. Logs the end of an outage too.
    pub fn log_outcome<T>(&mut self, outcome: Result<T, EtcdError>) -> Option<T> {
        let kind = |error: &EtcdError| std::mem::discriminant(error);
        match (&outcome, &self.last_error) {
            (Ok(_), Some(EtcdError::Unreachable { .. })) => tracing::info!("{} answers again", self.name),
            (Ok(_), _) => return outcome.ok(),
            (Err(error), last) if last.as_ref().map(kind) == Some(kind(error)) => {}
            (Err(error), _) => {
                tracing::warn!("can't use {}, and keeps trying: {error}; {}", self.name, hint(error))
            }
        }
        self.last_error = outcome.as_ref().err().cloned();
        outcome.ok()
    }

    /// Why etcd can't be reached, with a hint.
    pub fn trouble(&self) -> Option<String> {
        let outage =
            self.last_error.as_ref().filter(|error| matches!(error, EtcdError::Unreachable { .. }))?;
        Some(format!("the leader can't reach {}\n  hint: {}", self.name, hint(outage)))
    }

    /// Creates the cluster. Does nothing if another master was quicker.
    pub fn create_cluster(&mut self, secrets: &Secrets) -> Result<(), EtcdError> {
        let then =
            vec![self.put_secrets(secrets), RequestOp::put(self.key("fence"), fence_bytes(Fence::default()))];
        self.txn_if(vec![Compare::absent(self.key("fence"))], then).map(drop)
    }

    /// Publishes a master's addresses, if they have changed or are due for renewal.
    pub fn register(
        &mut self,
        member: &MemberFile,
        addresses: &MasterAddresses,
        view: &mut RegistrySnapshot,
    ) -> Result<(), EtcdError> {
        if view.members.insert(member.id.clone(), addresses.clone()).as_ref() != Some(addresses)
            || self.renewal_due <= Instant::now()
        {
            let (key, lease) =
                (self.key(&format!("seats/{}", member.id)), self.client.grant(REGISTRATION_TTL)?);
            self.txn_if(
                Vec::new(),
                vec![RequestOp::put_leased(key, state::text("A master", addresses).into(), lease)],
            )?;
            self.renewal_due = Instant::now() + REGISTRATION_TTL / 7;
        }
        Ok(())
    }

    /// Takes the vacant leader key and raises the fence, in one transaction. The next snapshot shows who has won.
    pub fn campaign(
        &mut self,
        member: &MemberFile,
        lease: i64,
        view: &RegistrySnapshot,
    ) -> Result<(), EtcdError> {
        let epoch = view.epoch.unwrap_or_default();
        let raise = RequestOp::put(self.key("fence"), first_fence_after(epoch.max(member.epoch)));
        self.txn_if(self.is_vacant(epoch), vec![self.put_leader(member, lease), raise]).map(drop)
    }

    /// Takes the leader key again, for the epoch that this master already leads.
    pub fn reclaim(&mut self, member: &MemberFile, lease: i64, epoch: u32) -> Result<(), EtcdError> {
        self.txn_if(self.is_vacant(epoch), vec![self.put_leader(member, lease)]).map(drop)
    }

    /// Clears what an earlier import left, and fences that import off. Returns false if the registry has changed since `view`.
    pub fn begin_import(&mut self, view: &RegistrySnapshot, epoch: u32) -> Result<bool, EtcdError> {
        let (fence, rows) = (self.key("fence"), layout::rows_prefix(&self.prefix));
        let is_same = view.epoch.map_or(Compare::absent(fence.clone()), |it| {
            Compare::below(fence.clone(), first_fence_after(it))
        });
        let then = vec![
            RequestOp::delete(rows.clone(), layout::end_of(&rows)),
            RequestOp::put(fence, fence_bytes(Fence { epoch, count: 0 })),
        ];
        self.txn_if(vec![Compare::absent(self.key("cluster")), is_same], then)
    }

    /// Makes the imported cluster exist. Returns false if another import has taken over.
    pub fn end_import(&mut self, secrets: &Secrets, epoch: u32) -> Result<bool, EtcdError> {
        self.txn_if(
            vec![Compare::below(self.key("fence"), first_fence_after(epoch))],
            vec![self.put_secrets(secrets)],
        )
    }

    /// Keeps the leader from compacting for as long as the lease lasts.
    pub fn hold_history(&mut self, lease: i64) -> Result<(), EtcdError> {
        let key = self.key(&format!("backup/{lease:x}"));
        self.txn_if(Vec::new(), vec![RequestOp::put_leased(key, Vec::new(), lease)]).map(drop)
    }

    fn is_vacant(&self, epoch: u32) -> Vec<Compare> {
        vec![Compare::absent(self.key("leader")), Compare::below(self.key("fence"), first_fence_after(epoch))]
    }

    fn put_leader(&self, member: &MemberFile, lease: i64) -> RequestOp {
        RequestOp::put_leased(self.key("leader"), member.id.clone().into(), lease)
    }

    fn put_secrets(&self, secrets: &Secrets) -> RequestOp {
        RequestOp::put(self.key("cluster"), state::text("A kaon cluster's secrets", secrets).into())
    }

    fn txn_if(&mut self, conditions: Vec<Compare>, then: Vec<RequestOp>) -> Result<bool, EtcdError> {
        self.client
            .txn(&TxnRequest { compare: conditions, success: then, failure: Vec::new() })
            .map(|answer| answer.succeeded)
    }

    fn key(&self, name: &str) -> Vec<u8> {
        layout::registry_key(&self.prefix, name)
    }
}

/// The fence that the next epoch starts with.
fn first_fence_after(epoch: u32) -> Vec<u8> {
    fence_bytes(Fence { epoch: epoch.saturating_add(1), count: 0 })
}

fn parse<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T, EtcdError> {
    let parsed = state::parse_text(&String::from_utf8_lossy(value));
    parsed.map_err(|fault| EtcdError::Refused(format!("its key {key:?} can't be read: {fault}")))
}
