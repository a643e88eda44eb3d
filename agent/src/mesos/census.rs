//! What the collector is told of frameworks. It hears of a process once the launcher has it watched, and of the rest at
//! most once a second, so a short task costs nothing here.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use kaon_mesos::Id;
use kaon_schema::message::{Account, TaskEnvironment};
use kaon_schema::{JobId, LeaseId};

use super::executor::Executor;
use super::executors::Executors;
use super::processes::Processes;
use super::tasks::Tasks;
use crate::collector::{Sighting, Tally, Tenant};
use crate::ledger::Ledger;

const INTERVAL: Duration = Duration::from_secs(1);

/// What it reads.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub tasks: &'a Tasks,
    pub processes: &'a Processes,
    pub executors: &'a Executors,
}

#[derive(Default)]
pub(super) struct Census {
    /// With whether it is an executor, whose tasks change.
    watched: BTreeMap<LeaseId, bool>,
    /// The folders that sandboxes are in.
    scratches: Vec<(JobId, Account, PathBuf)>,
    told: Option<(Instant, Tally)>,
    pub sightings: Vec<Sighting>,
}

impl Census {
    pub fn on_task_environment(
        &mut self,
        TaskEnvironment { want, scratch, .. }: &TaskEnvironment,
        processes: &Processes,
    ) {
        if !want.is_for_sandboxes || scratch.is_empty() {
            return;
        }
        let oldest = processes.oldest_generation().map_or(want.job, |job| job.min(want.job));
        self.scratches
            .retain(|(job, account, _)| *job >= oldest && (*job, account) != (want.job, &want.account));
        self.scratches.push((want.job, want.account.clone(), OsStr::from_bytes(scratch).into()));
    }

    pub fn on_watch(&mut self, lease: LeaseId, view: View<'_>) {
        let Some((owner, _)) = view.processes.get(lease) else { return };
        self.watched.insert(lease, owner.is_executor);
        self.sightings.extend(self.tenant(lease, view));
    }

    pub fn on_unwatch(&mut self, lease: LeaseId) {
        self.watched.remove(&lease);
    }

    pub fn on_launcher_lost(&mut self) {
        self.sightings.extend(std::mem::take(&mut self.watched).into_keys().map(Sighting::Gone));
    }

    /// Says when it next has to, if this turn may have changed something that it has not told.
    pub fn step(
        &mut self,
        view: View<'_>,
        ledger: &Ledger,
        is_registered: bool,
        now: Instant,
    ) -> Option<Instant> {
        if let Some(due) = self.told.as_ref().map(|(at, _)| *at + INTERVAL).filter(|&due| now < due) {
            return Some(due);
        }
        let tally = Tally { tasks: view.tasks.counts.clone(), used: ledger.used(), is_registered };
        let old = self.told.replace((now, tally.clone())).map(|it| it.1);
        if old.as_ref().is_none_or(|old| old.tasks != tally.tasks) {
            let executors = self.watched.iter().filter(|(_, is_executor)| **is_executor);
            let tenants = Vec::from_iter(executors.filter_map(|(&lease, _)| self.tenant(lease, view)));
            self.sightings.extend(tenants);
        }
        self.sightings.extend((old.as_ref() != Some(&tally)).then_some(Sighting::Tally(Box::new(tally))));
        None
    }

    fn tenant(&self, lease: LeaseId, View { tasks, processes, executors }: View<'_>) -> Option<Sighting> {
        let (owner, sandbox) = processes.get(lease)?;
        let scratch =
            self.scratches.iter().find(|it| (it.0, &it.1) == (sandbox.generation, &sandbox.account));
        let directory = scratch.map(|it| it.2.join(&sandbox.path)).unwrap_or_default();
        let shown =
            |id: &Id| tasks.get(&owner.framework, id).map(|it| (it.facts.clone(), it.state, it.since));
        let (framework, executor, tasks) = if owner.is_executor {
            let Executor { framework, facts, tasks, .. } =
                executors.all.get(&(owner.id.clone(), owner.framework.clone()))?;
            (framework.clone(), Some(facts.clone()), tasks.iter().filter_map(shown).collect())
        } else {
            (tasks.get(&owner.framework, &owner.id)?.framework.clone(), None, vec![shown(&owner.id)?])
        };
        Some(Sighting::Tenant(lease, Box::new(Tenant { framework, executor, tasks, directory })))
    }
}
