//! The settings of a cluster that is kept in etcd.

use std::time::Duration;

use kaon_etcd::{EtcdError, EtcdMembers};

use super::hints::hint;
use crate::ServeError;

/// A cluster's place in etcd.
#[derive(Clone)]
pub struct EtcdConfig {
    /// Where etcd is.
    pub members: EtcdMembers,
    /// What all of its keys start with.
    pub prefix: String,
    /// How long a leader that is silent stays leader.
    pub lease: Duration,
    /// As etcd's `--quota-backend-bytes`.
    pub quota_bytes: u64,
    /// Whether the leader compacts etcd's history.
    pub compaction: Compaction,
}

/// When a leader compacts etcd's history, which is one for all programs' keys.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Compaction {
    /// Only where it can see that all keys, and all of the history, are this cluster's.
    #[default]
    Auto,
    /// Whatever else is there.
    Always,
    /// It is left to etcd or its operator.
    Never,
}

impl EtcdConfig {
    pub(super) fn name(&self) -> String {
        format!("etcd at {}", self.members.name())
    }

    /// Output shares the quota with all that must not be dropped.
    pub(super) fn max_output_bytes(&self) -> u64 {
        self.quota_bytes / 4
    }

    pub(super) fn failure(&self, error: &EtcdError) -> ServeError {
        ServeError::Etcd(format!("can't use {}: {error}", self.name()), hint(error))
    }
}
