//! Gives a task items of its own, such as GPUs.

use std::io;
use std::os::fd::OwnedFd;

use kaon_schema::{Kind, Named};

use super::ports::claim_name;
use crate::inventory::Items;

/// One task's items of one resource, which none of its agent's launchers gives to another while this lives.
pub(super) struct Share {
    /// As `NAME=`.
    pub variable: String,
    /// With commas between them.
    pub names: String,
    _claims: Vec<OwnedFd>,
}

pub(super) struct Stock {
    /// Tells this agent's claims from another's.
    agent_key: String,
    kinds: Vec<(Kind, Items)>,
}

impl Stock {
    pub fn new(setup: &super::Setup) -> Self {
        let kinds = setup.items.iter().filter_map(|items| Some((items.kind.parse().ok()?, items.clone())));
        Self { agent_key: setup.agent_key.clone(), kinds: kinds.collect() }
    }

    /// While other tasks have them, it fails as [`io::ErrorKind::ResourceBusy`]. There is a share of GPUs even where
    /// none is needed, since a task that is told nothing sees them all.
    pub fn take(&self, needs: &Named) -> io::Result<Vec<Share>> {
        let told = self.kinds.iter().filter(|(kind, items)| needs.get(*kind) > 0 || items.are_gpus());
        told.map(|(kind, items)| self.share(items, needs.get(*kind) as usize)).collect()
    }

    fn share(&self, items: &Items, count: usize) -> io::Result<Share> {
        let claim = |(at, name): (usize, &String)| match claim_name(&format!(
            "kaon-item-{}-{}-{at}",
            self.agent_key, items.kind
        )) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => None,
            other => Some(other.map(|claim| (name.clone(), claim))),
        };
        let (names, _claims): (Vec<_>, Vec<_>) =
            items.names.iter().enumerate().filter_map(claim).take(count).collect::<io::Result<_>>()?;
        if names.len() < count {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        Ok(Share { variable: items.variable() + "=", names: names.join(","), _claims })
    }
}
