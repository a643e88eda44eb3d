//! Gives a task items of its own, such as GPUs, and the variables that name them.

use std::io;

use kaon_schema::{Kind, Named};

use super::descriptors::Held;
use super::devices::{Devices, LIBRARY_DIRECTORY};
use super::ports::claim_name;
use crate::inventory::Items;

/// One task's items of one resource, which none of its agent's launchers gives to another while this lives.
pub(crate) struct Share {
    pub kind: String,
    pub are_gpus: bool,
    pub names: Vec<String>,
    _claims: Vec<Held>,
}

/// A variable that comes with a task's items.
pub(crate) struct Variable {
    pub name: String,
    pub value: String,
    pub precedence: Precedence,
}

/// What happens where a job has the same variable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Precedence {
    Replaces,
    Yields,
    /// It is added to the end of the job's list of directories.
    Extends,
}

pub(crate) struct Stock {
    /// Tells this agent's claims from another's.
    agent_key: String,
    kinds: Vec<(Kind, Items)>,
}

impl Stock {
    pub fn new(setup: &super::Setup) -> Self {
        let kinds = setup.items.iter().filter_map(|items| Some((items.kind.parse().ok()?, items.clone())));
        Self { agent_key: setup.agent_key.clone(), kinds: kinds.collect() }
    }

    /// How many items a task gets.
    pub fn count(&self, needs: &Named) -> usize {
        self.kinds.iter().map(|(kind, _)| needs.get(*kind) as usize).sum()
    }

    /// While other tasks have them, it fails as [`io::ErrorKind::ResourceBusy`].
    pub fn take(&self, needs: &Named) -> io::Result<Vec<Share>> {
        let needed = self.kinds.iter().filter(|(kind, _)| needs.get(*kind) > 0);
        needed.map(|(kind, items)| self.share(items, needs.get(*kind) as usize)).collect()
    }

    /// For a task that has these shares, and these devices if it is a container.
    pub fn variables(&self, shares: &[Share], devices: Option<&Devices>) -> Vec<Variable> {
        let mut variables: Vec<Variable> = Vec::new();
        let mut set = |name: &str, value: &str, precedence| {
            variables.retain(|earlier| earlier.name != name);
            variables.push(Variable { name: name.into(), value: value.into(), precedence });
        };
        for (name, value) in devices.iter().flat_map(|it| &it.env).filter_map(|entry| entry.split_once('=')) {
            set(name, value, Precedence::Replaces);
        }
        if devices.is_some_and(Devices::has_libraries) {
            set("LD_LIBRARY_PATH", LIBRARY_DIRECTORY, Precedence::Extends);
        }
        for (_, items) in &self.kinds {
            let mut names = match shares.iter().find(|share| share.kind == items.kind) {
                Some(share) => share.names.clone(),
                None if items.is_callers => {
                    items.inherited.iter().for_each(|(name, value)| set(name, value, Precedence::Yields));
                    continue;
                }
                // A task that is told nothing sees all GPUs.
                None if items.are_gpus() => Vec::new(),
                None => continue,
            };
            if items.are_gpus() && devices.is_some_and(|it| it.renumbers_gpus) {
                let numbered = names.iter_mut().filter(|name| !name.starts_with(char::is_alphabetic));
                numbered.enumerate().for_each(|(number, name)| *name = number.to_string());
            } else if !names.is_empty() {
                items.inherited.iter().for_each(|(name, value)| set(name, value, Precedence::Replaces));
            }
            items.variables.iter().for_each(|name| set(name, &names.join(","), Precedence::Replaces));
        }
        variables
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
        Ok(Share { kind: items.kind.clone(), are_gpus: items.are_gpus(), names, _claims })
    }
}

#[cfg(test)]
impl Share {
    pub fn of(kind: &str, name: &str) -> Self {
        Self { kind: kind.into(), are_gpus: false, names: vec![name.into()], _claims: Vec::new() }
    }
}
