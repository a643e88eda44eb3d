//! Joins a master to the cluster in etcd, or creates that cluster.

use std::path::Path;

use kaon_etcd::EtcdError;

use super::registry::{MasterRegistry, RegistrySnapshot};
use super::{ElectionHost, EtcdConfig, POLL_INTERVAL};
use crate::ServeError;
use crate::daemon::state_dir::{MasterFile, MemberFile, Secrets};

/// Waits for etcd, and creates a cluster if it has none. A state directory is tied to one cluster, so that an etcd that
/// was emptied, or a wrong one, never passes for a new cluster.
pub(super) fn join_cluster(
    dir: &Path,
    etcd: &EtcdConfig,
    registry: &mut MasterRegistry,
    host: &mut dyn ElectionHost,
) -> Result<Option<(Secrets, MemberFile)>, ServeError> {
    let (member, single) = (MemberFile::read(dir)?, MasterFile::read(dir)?);
    let own =
        member.as_ref().map(|it| it.cluster.clone()).or(single.as_ref().map(|it| it.secrets.fingerprint()));
    let mismatch = |what: &str, hint: &str| {
        let cause = format!(
            "{} belongs to a cluster, and {} has {what} under {}",
            dir.display(),
            etcd.name(),
            etcd.prefix
        );
        Err(ServeError::Unfit(cause, format!("{hint}, or give a new --state-dir")))
    };
    let mut has_logged_import = false;
    while !host.is_stopping() {
        let outcome = match registry.read_snapshot() {
            Ok(RegistrySnapshot { secrets: Some(secrets), .. })
                if own.as_ref().is_some_and(|it| *it != secrets.fingerprint()) =>
            {
                return mismatch("another", "check --etcd and --etcd-prefix");
            }
            Ok(RegistrySnapshot { secrets: Some(secrets), .. }) => {
                let member = member.map_or_else(|| MemberFile::take(dir, &secrets), Ok)?;
                return Ok(Some((secrets, member)));
            }
            Ok(RegistrySnapshot { epoch: Some(_), .. }) => {
                if !has_logged_import {
                    has_logged_import = true;
                    tracing::warn!(
                        "waits for `kaon etcd import` to end; if that was cut short, run it again"
                    );
                }
                Ok(())
            }
            Ok(_) if member.is_some() => {
                return mismatch(
                    "nothing",
                    "check --etcd and --etcd-prefix, restore a backup with `kaon etcd import`",
                );
            }
            Ok(_) if single.is_some() => {
                return mismatch(
                    "nothing",
                    &format!("move it there with `kaon etcd import {}`", dir.display()),
                );
            }
            Ok(_) => {
                tracing::info!("founds a new cluster, since {} has none under {}", etcd.name(), etcd.prefix);
                registry.create_cluster(&Secrets::generate())
            }
            Err(error) => Err(error),
        };
        if let Err(error @ EtcdError::Refused(_)) = &outcome {
            return Err(etcd.failure(error));
        }
        registry.log_outcome(outcome);
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(None)
}
