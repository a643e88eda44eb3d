//! Gives a task whole cores. All else of its agent, threads and tasks alike, is moved off them until it ends. That
//! takes affinity masks alone, and so no privilege and no cgroup.
//!
//! The first core is never given, so that the rest has somewhere to run.

use std::collections::BTreeMap;
use std::io;

use kaon_runtime::cores::{CpuList, Topology};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::descriptors::Held;

/// A process may fork between a look and its move.
const MOST_PASSES: usize = 4;

/// The cores that tasks may use, each as its cpus.
pub(crate) struct Cores {
    cores: Vec<Vec<usize>>,
    agent: Pid,
}

/// One task's cores, which are given back when this is dropped.
pub(crate) struct Exclusive {
    /// One cpu of each.
    pub pinned: CpuList,
    /// What the host could not give.
    pub shortfalls: Vec<String>,
    /// With their siblings.
    vacated: Vec<usize>,
    /// For each thread that there was at its start.
    shifts: BTreeMap<i32, Shift>,
    agent: Pid,
    _claims: Vec<Held>,
}

impl Cores {
    /// From the launcher's mask at its start.
    pub fn detect(setup: &super::Setup) -> io::Result<Self> {
        let agent = Pid::from_raw(setup.agent_pid).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { cores: Topology::detect()?.into_cores(), agent })
    }

    /// While other tasks have them, it fails as [`io::ErrorKind::ResourceBusy`].
    pub fn take(&self, wanted: usize) -> io::Result<Exclusive> {
        let (commons, others) = self.cores.split_first().ok_or(io::ErrorKind::NotFound)?;
        let count = wanted.min(others.len());
        let claim = |core: &'_ Vec<usize>| {
            Some((super::ports::claim_name(&format!("kaon-core-{}", core[0])).ok()?, core.clone()))
        };
        let (claims, cores): (Vec<_>, Vec<_>) = others.iter().rev().filter_map(claim).take(count).unzip();
        if cores.len() < count {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let pinned = cores.iter().map(|core| core[0]).chain((count < wanted).then_some(commons[0]));
        let mut pinned = CpuList(pinned.collect());
        pinned.0.sort_unstable();
        let (shortfalls, vacated, shifts) = (Vec::new(), cores.concat(), BTreeMap::new());
        let mut exclusive =
            Exclusive { pinned, shortfalls, vacated, shifts, agent: self.agent, _claims: claims };
        if count < wanted {
            let cpu = commons[0];
            exclusive
                .shortfalls
                .push(format!("cpu {cpu} is shared with kaon and its other tasks, which need a core"));
        }
        for core in cores.iter().filter(|core| CpuList::core_of(core[0]).0.len() > core.len()) {
            exclusive
                .shortfalls
                .push(format!("cpu {} has a sibling outside the agent's mask, which may be busy", core[0]));
        }
        exclusive.vacate(commons);
        Ok(exclusive)
    }
}

impl Exclusive {
    /// The child pins itself too, but until then another task's start would take it for an intruder.
    pub fn pin(&self, child: Pid) {
        let _ = sched_setaffinity(Some(child), &self.pinned.mask());
    }

    fn vacate(&mut self, commons: &[usize]) {
        let (_turn, mut refusals) = (take_turn(), 0);
        for _ in 0..MOST_PASSES {
            let mut has_moved = false;
            refusals = 0;
            for (thread, mask) in masks(self.agent) {
                let shift = Shift::off(&self.vacated, &mask, commons);
                if !shift.removed.is_empty() {
                    let outcome = sched_setaffinity(Some(thread), &shift.applied_to(mask));
                    has_moved |= outcome.is_ok();
                    refusals += usize::from(outcome.is_err_and(|errno| errno != rustix::io::Errno::SRCH));
                }
                self.shifts.entry(thread.as_raw_pid()).or_insert(shift);
            }
            if !has_moved {
                break;
            }
        }
        self.shortfalls.extend(
            (refusals > 0).then(|| format!("{refusals} threads of other tasks could not be moved off")),
        );
    }
}

impl Drop for Exclusive {
    /// A thread that has started meanwhile gets the cores if it has all that the launcher has.
    fn drop(&mut self) {
        let (_turn, Ok(general)) = (take_turn(), CpuList::allowed()) else { return };
        let inherited = Shift { removed: self.vacated.clone(), added: Vec::new() };
        for (thread, mask) in masks(self.agent) {
            let is_general = general.0.iter().all(|&cpu| mask.is_set(cpu));
            let shift = self.shifts.get(&thread.as_raw_pid()).or(is_general.then_some(&inherited));
            if let Some(shift) = shift.filter(|shift| !shift.removed.is_empty()) {
                let _ = sched_setaffinity(Some(thread), &shift.undone_in(mask));
            }
        }
    }
}

/// What one task has changed of one thread's mask. Tasks can undo theirs in any order.
struct Shift {
    removed: Vec<usize>,
    /// Where nothing else was left.
    added: Vec<usize>,
}

impl Shift {
    fn off(vacated: &[usize], mask: &CpuSet, commons: &[usize]) -> Self {
        let removed = Vec::from_iter(vacated.iter().copied().filter(|&cpu| mask.is_set(cpu)));
        Self {
            added: if removed.len() == mask.count() as usize { commons.into() } else { Vec::new() },
            removed,
        }
    }

    fn applied_to(&self, mask: CpuSet) -> CpuSet {
        exchange(mask, &self.removed, &self.added)
    }

    fn undone_in(&self, mask: CpuSet) -> CpuSet {
        exchange(mask, &self.added, &self.removed)
    }
}

fn exchange(mut mask: CpuSet, out: &[usize], into: &[usize]) -> CpuSet {
    out.iter().for_each(|&cpu| mask.unset(cpu));
    into.iter().for_each(|&cpu| mask.set(cpu));
    mask
}

/// Keeps two launchers from changing masks at once, unless the other is stuck.
fn take_turn() -> Option<Held> {
    let pause = |_: &io::Error| std::thread::sleep(std::time::Duration::from_micros(500));
    (0..200).find_map(|_| super::ports::claim_name("kaon-masks").inspect_err(pause).ok())
}

/// Of every thread of the agent and of its descendants.
fn masks(agent: Pid) -> Vec<(Pid, CpuSet)> {
    // Once the agent is gone, this process has another parent, whose descendants are none of its business.
    let agent = rustix::process::getppid().filter(|&parent| parent == agent);
    let (mut found, mut waiting) = (Vec::new(), Vec::from_iter(agent.map(Pid::as_raw_pid)));
    while let Some(process) = waiting.pop() {
        for (thread, children) in crate::orphans::threads_of(process) {
            found.extend(sched_getaffinity(Some(thread)).map(|mask| (thread, mask)));
            waiting.extend(children);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_comes_back_whole_in_whichever_order_two_tasks_end() {
        for cpus in [vec![0, 1, 2, 3], vec![3], vec![2, 3], vec![1, 3], vec![0]] {
            let original = CpuList(cpus).mask();
            let first = Shift::off(&[3], &original, &[0]);
            let second = Shift::off(&[2], &first.applied_to(original), &[0]);
            let narrowed = second.applied_to(first.applied_to(original));
            assert!(narrowed.count() > 0 && !narrowed.is_set(2) && !narrowed.is_set(3));
            assert!(!first.undone_in(narrowed).is_set(2) && !second.undone_in(narrowed).is_set(3));
            assert_eq!(second.undone_in(first.undone_in(narrowed)), original);
            assert_eq!(first.undone_in(second.undone_in(narrowed)), original);
        }
    }
}
