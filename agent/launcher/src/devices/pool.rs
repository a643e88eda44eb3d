//! Gives a task devices of its own, such as GPUs, and the variables that name them.

use std::io;

use kaon_schema::{Kind, Named};

use super::container::{ContainerDevices, LIBRARY_DIRECTORY};
use super::inventory::DeviceList;
use crate::sys::descriptors::CountedFd;
use crate::sys::host_lock::lock_name;

/// One task's devices of one resource, which none of its agent's launchers gives to another while this lives.
pub(crate) struct DeviceGrant {
    pub kind: String,
    pub are_gpus: bool,
    pub names: Vec<String>,
    _locks: Vec<CountedFd>,
}

/// A variable that comes with a task's devices.
pub(crate) struct DeviceVariable {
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

pub(crate) struct DevicePool {
    /// Tells this agent's locks from another's.
    agent_key: String,
    kinds: Vec<(Kind, DeviceList)>,
}

impl DevicePool {
    pub fn new(agent_key: &str, lists: &[DeviceList]) -> Self {
        let kinds = lists.iter().filter_map(|list| Some((list.kind.parse().ok()?, list.clone())));
        Self { agent_key: agent_key.to_owned(), kinds: kinds.collect() }
    }

    /// How many devices a task gets.
    pub fn count(&self, needs: &Named) -> usize {
        self.kinds.iter().map(|(kind, _)| needs.get(*kind) as usize).sum()
    }

    /// While other tasks have them, it fails as [`io::ErrorKind::ResourceBusy`].
    pub fn take(&self, needs: &Named) -> io::Result<Vec<DeviceGrant>> {
        let needed = self.kinds.iter().filter(|(kind, _)| needs.get(*kind) > 0);
        needed.map(|(kind, list)| self.grant(list, needs.get(*kind) as usize)).collect()
    }

    /// For a task that has these grants, and these devices if it is a container.
    pub fn variables(
        &self,
        grants: &[DeviceGrant],
        devices: Option<&ContainerDevices>,
    ) -> Vec<DeviceVariable> {
        let mut variables: Vec<DeviceVariable> = Vec::new();
        let mut set = |name: &str, value: &str, precedence| {
            variables.retain(|earlier| earlier.name != name);
            variables.push(DeviceVariable { name: name.into(), value: value.into(), precedence });
        };
        for (name, value) in devices.iter().flat_map(|it| &it.env).filter_map(|entry| entry.split_once('=')) {
            set(name, value, Precedence::Replaces);
        }
        if devices.is_some_and(ContainerDevices::has_libraries) {
            set("LD_LIBRARY_PATH", LIBRARY_DIRECTORY, Precedence::Extends);
        }
        for (_, list) in &self.kinds {
            let mut names = match grants.iter().find(|grant| grant.kind == list.kind) {
                Some(grant) => grant.names.clone(),
                None if list.is_callers => {
                    for (name, value) in &list.inherited {
                        set(name, value, Precedence::Yields);
                    }
                    continue;
                }
                // A task that is told nothing sees all GPUs.
                None if list.are_gpus() => Vec::new(),
                None => continue,
            };
            if list.are_gpus() && devices.is_some_and(|it| it.renumbers_gpus) {
                let numbered = names.iter_mut().filter(|name| !name.starts_with(char::is_alphabetic));
                for (number, name) in numbered.enumerate() {
                    *name = number.to_string();
                }
            } else if !names.is_empty() {
                for (name, value) in &list.inherited {
                    set(name, value, Precedence::Replaces);
                }
            }
            for name in &list.variables {
                set(name, &names.join(","), Precedence::Replaces);
            }
        }
        variables
    }

    fn grant(&self, list: &DeviceList, count: usize) -> io::Result<DeviceGrant> {
        let lock = |(at, name): (usize, &String)| match lock_name(&format!(
            "kaon-item-{}-{}-{at}",
            self.agent_key, list.kind
        )) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => None,
            other => Some(other.map(|lock| (name.clone(), lock))),
        };
        let (names, _locks): (Vec<_>, Vec<_>) =
            list.names.iter().enumerate().filter_map(lock).take(count).collect::<io::Result<_>>()?;
        if names.len() < count {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        Ok(DeviceGrant { kind: list.kind.clone(), are_gpus: list.are_gpus(), names, _locks })
    }
}

#[cfg(test)]
impl DeviceGrant {
    pub fn of(kind: &str, name: &str) -> Self {
        Self { kind: kind.into(), are_gpus: false, names: vec![name.into()], _locks: Vec::new() }
    }
}
