//! What masters tell each other in etcd, under `PREFIX/board/`.
//!
//! | Key | Value |
//! |---|---|
//! | `cluster` | Its [`Secrets`] in TOML, whose version is that of this whole layout |
//! | `fence` | The epoch and the count of the last write, big-endian |
//! | `leader` | The id of its seat, while its lease lasts |
//! | `seats/ID` | A master's [`Notice`] in TOML, until a week after it last ran |
//! | `backup/ID` | Nothing. History is kept while it is there |
//! | The empty key | Nothing. The compactor marks the end of the history with it |

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use kaon_etcd::{Client, Compare, Error, Op, Patience, Range, Txn};
use kaon_runtime::{StartError, state};
use kaon_schema::message::{Endpoint, Masters};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::EtcdConfig;
use super::keys::{self, cure, fence_bytes};
use crate::daemon::ports::Whereabouts;
use crate::daemon::state_dir::{Seat, Secrets};
use crate::store::Fence;

/// Short, so that a member that hangs costs no lease.
pub(super) const PATIENCE: Patience =
    Patience { attempt: Duration::from_secs(1), total: Duration::from_secs(2) };
/// A master that is down stays in access files for this long.
const NOTICE_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// Where one master is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Notice {
    pub addresses: Vec<String>,
    pub http: String,
    pub mesos: Option<String>,
}

impl Notice {
    pub fn of(whereabouts: &Whereabouts) -> Self {
        let mut addresses = whereabouts.access.masters.clone();
        // After others it is loopback, which on another master's host would lead to that master.
        addresses.truncate((addresses.len() - 1).max(1));
        let host = addresses[0].rsplit_once(':').map_or("", |(host, _)| host);
        let reached = |bound: SocketAddr| {
            if bound.ip().is_unspecified() { format!("{host}:{}", bound.port()) } else { bound.to_string() }
        };
        let (http, mesos) =
            (reached(whereabouts.http), whereabouts.mesos.as_ref().map(|it| it.address.to_string()));
        Self { addresses, http, mesos }
    }
}

/// The board at one moment.
#[derive(Default)]
pub(super) struct View {
    pub revision: i64,
    pub secrets: Option<Secrets>,
    pub epoch: Option<u32>,
    /// Its seat and its lease.
    pub leader: Option<(String, i64)>,
    pub seats: BTreeMap<String, Notice>,
    pub has_backup: bool,
}

impl View {
    pub fn is_of(&self, seat: &Seat) -> bool {
        self.secrets.as_ref().is_some_and(|secrets| secrets.fingerprint() == seat.cluster)
    }

    /// As a standby tells it, if this seat leads.
    pub fn masters(&self, leader: Option<&String>) -> Masters {
        let leader =
            leader.and_then(|id| self.seats.get(id)).map(|it| it.addresses.clone()).unwrap_or_default();
        // A host that was installed anew has two seats for a while.
        let others =
            BTreeSet::from_iter(self.seats.values().map(|it| &it.addresses).filter(|&it| *it != leader));
        let standbys =
            others.into_iter().map(|it| Endpoint { addresses: it.clone(), ..Endpoint::default() }).collect();
        Masters { epoch: self.epoch.unwrap_or_default(), leader, standbys, ..Masters::default() }
    }
}

pub(super) struct Board {
    pub client: Client,
    name: String,
    prefix: String,
    /// When this master's notice is due again.
    notice_due: Instant,
    /// What was last logged.
    complaint: Option<Error>,
}

impl Board {
    pub fn new(etcd: &EtcdConfig) -> Result<Self, StartError> {
        let client = Client::new(etcd.members.clone(), PATIENCE)?;
        Ok(Self {
            client,
            name: etcd.name(),
            prefix: etcd.prefix.clone(),
            notice_due: Instant::now(),
            complaint: None,
        })
    }

    pub fn look(&mut self) -> Result<View, Error> {
        let from = self.key("");
        let found =
            self.client.range(&Range { from: from.clone(), to: keys::end_of(&from), ..Range::default() })?;
        let mut view = View { revision: found.revision(), ..View::default() };
        for row in found.rows {
            let key = String::from_utf8_lossy(row.key.get(from.len()..).unwrap_or_default());
            match key.split_once('/').unwrap_or((&key, "")) {
                ("cluster", _) => view.secrets = Some(parse(&key, &row.value)?),
                ("fence", _) => view.epoch = row.value.first_chunk().map(|&it| u32::from_be_bytes(it)),
                ("leader", _) => view.leader = Some((String::from_utf8_lossy(&row.value).into(), row.lease)),
                ("seats", id) => {
                    view.seats.extend(parse(&key, &row.value).ok().map(|notice| (id.into(), notice)))
                }
                (other, _) => view.has_backup |= other == "backup",
            }
        }
        view.seats.retain(|_, notice| !notice.addresses.is_empty());
        Ok(view)
    }

    /// Logs a failure, unless the last was of its kind.
    pub fn note<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        let kind = |error: &Error| std::mem::discriminant(error);
        match (&outcome, &self.complaint) {
            (Ok(_), Some(Error::Away { .. })) => tracing::info!("{} answers again", self.name),
            (Ok(_), _) => return outcome.ok(),
            (Err(error), last) if last.as_ref().map(kind) == Some(kind(error)) => {}
            (Err(error), _) => {
                tracing::warn!("can't use {}, and keeps trying: {error}; {}", self.name, cure(error))
            }
        }
        self.complaint = outcome.as_ref().err().cloned();
        outcome.ok()
    }

    /// Why etcd can't be reached, with the cure.
    pub fn trouble(&self) -> Option<String> {
        let outage = self.complaint.as_ref().filter(|error| matches!(error, Error::Away { .. }))?;
        Some(format!("the leader can't reach {}\n  hint: {}", self.name, cure(outage)))
    }

    /// Does nothing if another was quicker.
    pub fn found(&mut self, secrets: &Secrets) -> Result<(), Error> {
        let then = vec![self.put_secrets(secrets), Op::put(self.key("fence"), fence_bytes(Fence::default()))];
        self.provided(vec![Compare::absent(self.key("fence"))], then).map(drop)
    }

    /// Puts a master's notice up, if that is due.
    pub fn post(&mut self, seat: &Seat, notice: &Notice, view: &mut View) -> Result<(), Error> {
        if view.seats.insert(seat.id.clone(), notice.clone()).as_ref() != Some(notice)
            || self.notice_due <= Instant::now()
        {
            let (key, lease) = (self.key(&format!("seats/{}", seat.id)), self.client.grant(NOTICE_LIFE)?);
            self.provided(
                Vec::new(),
                vec![Op::put_leased(key, state::text("A master", notice).into(), lease)],
            )?;
            self.notice_due = Instant::now() + NOTICE_LIFE / 7;
        }
        Ok(())
    }

    /// Takes the empty place and raises the fence, in one step. The next look shows who has won.
    pub fn campaign(&mut self, seat: &Seat, lease: i64, view: &View) -> Result<(), Error> {
        let epoch = view.epoch.unwrap_or_default();
        let raise = Op::put(self.key("fence"), after(epoch.max(seat.epoch)));
        self.provided(self.is_vacant(epoch), vec![self.put_leader(seat, lease), raise]).map(drop)
    }

    /// Takes it for the epoch that it has already.
    pub fn reclaim(&mut self, seat: &Seat, lease: i64, epoch: u32) -> Result<(), Error> {
        self.provided(self.is_vacant(epoch), vec![self.put_leader(seat, lease)]).map(drop)
    }

    /// Clears what an earlier import left, and shuts that out. Returns false if the board has changed since the view.
    pub fn begin_import(&mut self, view: &View, epoch: u32) -> Result<bool, Error> {
        let (fence, rows) = (self.key("fence"), keys::rows_prefix(&self.prefix));
        let is_same =
            view.epoch.map_or(Compare::absent(fence.clone()), |it| Compare::below(fence.clone(), after(it)));
        let then = vec![
            Op::delete(rows.clone(), keys::end_of(&rows)),
            Op::put(fence, fence_bytes(Fence { epoch, count: 0 })),
        ];
        self.provided(vec![Compare::absent(self.key("cluster")), is_same], then)
    }

    /// With this, the cluster exists. Returns false if another import has taken over.
    pub fn end_import(&mut self, secrets: &Secrets, epoch: u32) -> Result<bool, Error> {
        self.provided(vec![Compare::below(self.key("fence"), after(epoch))], vec![self.put_secrets(secrets)])
    }

    pub fn hold_history(&mut self, lease: i64) -> Result<(), Error> {
        let key = self.key(&format!("backup/{lease:x}"));
        self.provided(Vec::new(), vec![Op::put_leased(key, Vec::new(), lease)]).map(drop)
    }

    fn is_vacant(&self, epoch: u32) -> Vec<Compare> {
        vec![Compare::absent(self.key("leader")), Compare::below(self.key("fence"), after(epoch))]
    }

    fn put_leader(&self, seat: &Seat, lease: i64) -> Op {
        Op::put_leased(self.key("leader"), seat.id.clone().into(), lease)
    }

    fn put_secrets(&self, secrets: &Secrets) -> Op {
        Op::put(self.key("cluster"), state::text("A kaon cluster's secrets", secrets).into())
    }

    fn provided(&mut self, conditions: Vec<Compare>, then: Vec<Op>) -> Result<bool, Error> {
        self.client.txn(&Txn { conditions, then, otherwise: Vec::new() }).map(|answer| answer.held)
    }

    fn key(&self, name: &str) -> Vec<u8> {
        key(&self.prefix, name)
    }
}

pub(super) fn key(prefix: &str, name: &str) -> Vec<u8> {
    format!("{prefix}/board/{name}").into()
}

/// The fence that the next epoch starts with.
fn after(epoch: u32) -> Vec<u8> {
    fence_bytes(Fence { epoch: epoch.saturating_add(1), count: 0 })
}

fn parse<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T, Error> {
    let parsed = state::parse_text(&String::from_utf8_lossy(value));
    parsed.map_err(|fault| Error::Refused(format!("its key {key:?} can't be read: {fault}")))
}
