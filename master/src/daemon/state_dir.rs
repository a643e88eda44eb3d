//! The files in a master's state directory, beside its store. A single master keeps the cluster's secrets and the epoch
//! there. One of several masters keeps its member id.

use std::path::Path;

use kaon_runtime::state::{self, FileError};
use kaon_runtime::tls::{self, TlsIdentity};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::auth::Tokens;

/// The names in a state directory.
pub(crate) const FILE: &str = "master.toml";
pub(crate) const MEMBER_FILE: &str = "seat.toml";
pub(crate) const LOCK_FILE: &str = "master.lock";
pub(crate) const STORE_FILE: &str = "jobs.redb";
pub(crate) const OUTPUT_DIR: &str = "output";

/// The tokens and the certificate that identify a cluster.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Secrets {
    pub tokens: Tokens,
    pub tls: TlsIdentity,
}

impl Secrets {
    pub fn generate() -> Self {
        Self { tokens: Tokens::generate(), tls: TlsIdentity::generate() }
    }

    /// Tells this cluster from another. It is not secret.
    pub fn fingerprint(&self) -> String {
        tls::fingerprint(&self.tls.certificate)
    }
}

/// A single master's `master.toml`.
#[derive(Serialize, Deserialize)]
pub(crate) struct MasterFile {
    pub epoch: u32,
    #[serde(flatten)]
    pub secrets: Secrets,
}

impl MasterFile {
    pub fn read(dir: &Path) -> Result<Option<Self>, FileError> {
        if_present(&dir.join(FILE))
    }

    pub fn write(&self, dir: &Path) -> Result<(), FileError> {
        state::write(&dir.join(FILE), "The master's secrets. Never copy this file to another host.", self)
    }

    /// Reads the file, or creates a new cluster, and durably raises the epoch. The directory must be locked. `of_store`
    /// is the last epoch in the store, which counts if this file was deleted.
    pub fn begin_epoch(dir: &Path, of_store: u32) -> Result<Self, FileError> {
        let mut stored = Self::read(dir)?.unwrap_or_else(|| Self { epoch: 0, secrets: Secrets::generate() });
        stored.epoch = stored.epoch.max(of_store).saturating_add(1);
        stored.write(dir).map(|()| stored)
    }
}

/// The `member.toml` of one of several masters.
#[derive(Serialize, Deserialize)]
pub(crate) struct MemberFile {
    pub id: String,
    /// The [fingerprint](Secrets::fingerprint) of its cluster.
    pub cluster: String,
    /// The highest epoch that it has seen. An etcd restored from a backup has a lower one, which agents would refuse.
    pub epoch: u32,
}

impl MemberFile {
    pub fn read(dir: &Path) -> Result<Option<Self>, FileError> {
        if_present(&dir.join(MEMBER_FILE))
    }

    pub fn take(dir: &Path, secrets: &Secrets) -> Result<Self, FileError> {
        let member = Self { id: tls::hex(&tls::random::<8>()), cluster: secrets.fingerprint(), epoch: 0 };
        member.write(dir).map(|()| member)
    }

    pub fn write(&self, dir: &Path) -> Result<(), FileError> {
        let comment =
            "This master's seat in a cluster whose state is in etcd. Never copy this file to another master.";
        state::write(&dir.join(MEMBER_FILE), comment, self)
    }
}

fn if_present<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, FileError> {
    match state::read(path) {
        Err(error) if error.is_missing() => Ok(None),
        other => other.map(Some),
    }
}
