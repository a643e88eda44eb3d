//! Gives a task whole cores. All else of its agent, threads and tasks alike, is moved off them until it ends. That
//! takes affinity masks alone, and so no privilege and no cgroup.
//!
//! The first core is never given, so that the rest has somewhere to run.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;

use kaon_runtime::cores::{CpuList, Topology};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// A process may fork between a look and its move.
const MOST_PASSES: usize = 4;

/// The cores that tasks may use, each as its cpus.
pub(super) struct Cores {
    cores: Vec<Vec<usize>>,
    agent: Pid,
}

/// One task's cores, which are given back when this is dropped.
pub(super) struct Exclusive {
    /// One cpu of each.
    pub pinned: CpuList,
    /// What the host could not give.
    pub shortfalls: Vec<String>,
    /// With their siblings.
    vacated: Vec<usize>,
    /// The threads that had masks of their own, and those masks where they were changed.
    displaced: BTreeMap<i32, Option<CpuSet>>,
    agent: Pid,
    _claims: Vec<OwnedFd>,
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
        let (shortfalls, vacated, displaced) = (Vec::new(), cores.concat(), BTreeMap::new());
        let mut exclusive =
            Exclusive { pinned, shortfalls, vacated, displaced, agent: self.agent, _claims: claims };
        if count < wanted {
            let cpu = commons[0];
            exclusive
                .shortfalls
                .push(format!("cpu {cpu} is shared with kaon and its other tasks, which need a core"));
        }
        for core in cores.iter().filter(|core| siblings(core[0]) > core.len()) {
            exclusive
                .shortfalls
                .push(format!("cpu {} has a sibling outside the agent's mask, which may be busy", core[0]));
        }
        exclusive.vacate(&CpuList(commons.clone()).mask());
        Ok(exclusive)
    }
}

impl Exclusive {
    fn vacate(&mut self, commons: &CpuSet) {
        let (general, mut refusals) = (sched_getaffinity(None).ok(), 0);
        let pinned = masks(self.agent).into_iter().filter(|(_, mask)| Some(*mask) != general);
        self.displaced.extend(pinned.map(|(thread, _)| (thread.as_raw_pid(), None)));
        for _ in 0..MOST_PASSES {
            let intruders = masks(self.agent)
                .into_iter()
                .filter(|(_, mask)| self.vacated.iter().any(|&cpu| mask.is_set(cpu)));
            let (intruders, mut moved) = (Vec::from_iter(intruders), 0);
            refusals = 0;
            for (thread, mask) in intruders {
                let mut narrowed = mask;
                self.vacated.iter().for_each(|&cpu| narrowed.unset(cpu));
                match sched_setaffinity(Some(thread), if narrowed.count() == 0 { commons } else { &narrowed })
                {
                    Ok(()) => moved += 1,
                    Err(errno) => refusals += usize::from(errno != rustix::io::Errno::SRCH),
                }
                self.displaced.extend((Some(mask) != general).then_some((thread.as_raw_pid(), Some(mask))));
            }
            if moved == 0 {
                break;
            }
        }
        self.shortfalls.extend(
            (refusals > 0).then(|| format!("{refusals} threads of other tasks could not be moved off")),
        );
    }
}

impl Drop for Exclusive {
    /// What has the launcher's own mask, as all does that started meanwhile, gets the cores back with it.
    fn drop(&mut self) {
        let Some(general) = sched_getaffinity(None).ok().filter(|_| !self.vacated.is_empty()) else { return };
        let mut widened = general;
        self.vacated.iter().for_each(|&cpu| widened.set(cpu));
        for (thread, mask) in masks(self.agent) {
            let restored = self
                .displaced
                .get(&thread.as_raw_pid())
                .map_or((mask == general).then_some(&widened), Option::as_ref);
            restored.inspect(|restored| _ = sched_setaffinity(Some(thread), restored));
        }
    }
}

/// Of every thread of the agent and of its descendants.
fn masks(agent: Pid) -> Vec<(Pid, CpuSet)> {
    // Once the agent is gone, this process has another parent, whose descendants are none of its business.
    let agent = rustix::process::getppid().filter(|&parent| parent == agent);
    let (mut found, mut waiting) = (Vec::new(), Vec::from_iter(agent.map(Pid::as_raw_pid)));
    while let Some(process) = waiting.pop() {
        for (thread, children) in crate::strays::threads_of(process) {
            found.extend(sched_getaffinity(Some(thread)).map(|mask| (thread, mask)));
            waiting.extend(children);
        }
    }
    found
}

fn siblings(cpu: usize) -> usize {
    let list = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
    list.ok().and_then(|list| list.parse::<CpuList>().ok()).map_or(1, |list| list.0.len())
}
