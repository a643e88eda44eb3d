//! What a master keeps between starts: the cluster's certificate and tokens, and the epoch.

use std::path::Path;

use kaon_runtime::state::{self, FileError};
use kaon_runtime::tls::Identity;
use serde::{Deserialize, Serialize};

use crate::Tokens;

pub(crate) const FILE: &str = "master.toml";

#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    pub epoch: u32,
    pub tokens: Tokens,
    pub tls: Identity,
}

impl Stored {
    /// Reads the file, or founds a cluster, and durably raises the epoch. The directory must be locked.
    /// `of_store` is the store's last epoch, which outlasts this file.
    pub fn begin_epoch(dir: &Path, of_store: u32) -> Result<Self, FileError> {
        let path = dir.join(FILE);
        let mut stored = match state::read(&path) {
            Err(error) if error.is_missing() => {
                Self { epoch: 0, tokens: Tokens::generate(), tls: Identity::generate() }
            }
            other => other?,
        };
        stored.epoch = stored.epoch.max(of_store).saturating_add(1);
        state::write(&path, "The master's secrets. Never copy this file to another host.", &stored)?;
        Ok(stored)
    }
}
