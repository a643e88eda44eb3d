//! Gives a task devices, such as GPUs, or a share of one, and the variables that name them.

use std::io;
use std::os::fd::OwnedFd;

use kaon_schema::{Kind, MilliItems, Named, SharedItemId};

use super::container::{ContainerDevices, LIBRARY_DIRECTORY};
use super::inventory::{DeviceList, MAX_ITEMS};
use super::locks::DeviceLocks;

/// One task's devices of one resource, which are taken while this lives.
pub(crate) struct DeviceGrant {
    pub kind: String,
    pub are_gpus: bool,
    pub names: Vec<String>,
    _locks: Option<DeviceLocks>,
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
    /// See [`super::locks`].
    lock_file: OwnedFd,
    kinds: Vec<(Kind, DeviceList)>,
}

impl DevicePool {
    pub fn new(lock_file: OwnedFd, lists: &[DeviceList]) -> Self {
        let kinds = lists.iter().filter_map(|list| Some((list.kind.parse().ok()?, list.clone())));
        Self { lock_file, kinds: kinds.collect() }
    }

    /// How many descriptors a task's devices take.
    pub fn count(&self, needs: &Named) -> usize {
        self.kinds.iter().filter(|(kind, _)| needs.get(*kind).0 > 0).count()
    }

    /// `item` is that of the task's lease. While other tasks have the devices, it fails as [`io::ErrorKind::ResourceBusy`].
    pub fn take(&self, needs: &Named, item: SharedItemId) -> io::Result<Vec<DeviceGrant>> {
        let needed = self.kinds.iter().enumerate().filter(|(_, (kind, _))| needs.get(*kind).0 > 0);
        needed.map(|(at, (kind, list))| self.grant(at, list, needs.get(*kind), item)).collect()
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

    /// `list` is at the index `at` among the kinds.
    fn grant(
        &self,
        at: usize,
        list: &DeviceList,
        amount: MilliItems,
        item: SharedItemId,
    ) -> io::Result<DeviceGrant> {
        let (locks, first) = (DeviceLocks::open(&self.lock_file)?, (at * MAX_ITEMS) as i64);
        let devices = first..first + list.names.len() as i64;
        let taken = match amount.whole() {
            0 => Vec::from_iter(locks.take_share(devices, item)?),
            count => locks.take_whole(devices, count as usize)?,
        };
        let names =
            Vec::from_iter(taken.iter().filter_map(|it| list.names.get((it - first) as usize)).cloned());
        if (names.len() as u64) < amount.whole().max(1) {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        Ok(DeviceGrant { kind: list.kind.clone(), are_gpus: list.are_gpus(), names, _locks: Some(locks) })
    }
}

#[cfg(test)]
impl DeviceGrant {
    pub fn of(kind: &str, name: &str) -> Self {
        Self { kind: kind.into(), are_gpus: false, names: vec![name.into()], _locks: None }
    }
}
