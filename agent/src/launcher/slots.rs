//! A launcher's cgroups. Making one costs about as much as a spawn, so the next task with the same limits reuses it.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use rustix::event::EventfdFlags;

use super::child::Cgroup;
use crate::cgroups::{Limits, Tree};

/// How long an empty cgroup waits for another task.
const KEPT: Duration = Duration::from_secs(2);
/// How soon one is removed again, while a dying process is still in it.
const RETRY: Duration = Duration::from_millis(100);
/// The most that are removed in one turn, which keeps a mass exit from delaying a start.
const REMOVALS_PER_TURN: usize = 2;

/// One task's cgroup.
pub(super) struct Slot {
    pub name: String,
    pub limits: Limits,
    pub cgroup: Cgroup,
    /// What earlier tasks used in it.
    pub earlier_cpu_us: [u64; 2],
}

pub(super) struct Slots {
    tree: Tree,
    /// Present once the tree's top has been made.
    lock: Option<File>,
    is_among_plain: bool,
    last_number: u64,
    /// Those with no task, and until when each is kept. The newest is last.
    empty: BTreeMap<Limits, VecDeque<(Slot, Instant)>>,
    to_remove: VecDeque<(String, Instant)>,
    oom_alarm: OwnedFd,
}

impl Slots {
    pub fn new(tree: Tree) -> io::Result<Self> {
        let oom_alarm = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (lock, is_among_plain, last_number, empty, to_remove) = Default::default();
        Ok(Self { tree, lock, is_among_plain, last_number, empty, to_remove, oom_alarm })
    }

    /// Gives all tasks without a cgroup of their own one weight together, against those that have one.
    pub fn gather_plain_tasks(&mut self) -> io::Result<()> {
        self.open().and_then(|()| self.tree.enter_plain()).map(|()| self.is_among_plain = true)
    }

    /// Written to when the kernel is about to kill a part of some task.
    pub fn oom_alarm(&self) -> BorrowedFd<'_> {
        self.oom_alarm.as_fd()
    }

    pub fn take(&mut self, limits: Limits) -> io::Result<Slot> {
        if let Some((slot, _)) = self.empty.get_mut(&limits).and_then(VecDeque::pop_back) {
            return Ok(Slot { earlier_cpu_us: self.tree.cpu_us(&slot.name), ..slot });
        }
        self.open()?;
        self.last_number += 1;
        let name = self.tree.make(self.last_number, &limits)?;
        if limits.needs.mem_bytes > 0 {
            self.tree
                .ring_on_oom(&name, self.oom_alarm.as_fd())
                .inspect_err(|_| _ = self.tree.remove(&name))?;
        }
        let paths = self.tree.entrances(&name).map(|path| CString::new(path.into_os_string().into_vec()));
        let entrances = paths.collect::<Result<_, _>>()?;
        let cgroup = Cgroup { version: self.tree.version, entrances, mem_bytes: limits.needs.mem_bytes };
        Ok(Slot { name, limits, cgroup, earlier_cpu_us: [0; 2] })
    }

    pub fn has_run_out_of_memory(&self, slot: &Slot) -> bool {
        slot.limits.needs.mem_bytes > 0 && self.tree.has_had_oom_kill(&slot.name)
    }

    pub fn put_back(&mut self, slot: Slot, is_reusable: bool, now: Instant) {
        match is_reusable {
            true => self.empty.entry(slot.limits).or_default().push_back((slot, now + KEPT)),
            false => self.to_remove.push_front((slot.name, now)),
        }
    }

    /// Removes a few that are due, and says when more will be.
    pub fn tidy(&mut self, now: Instant) -> Option<Instant> {
        self.empty.retain(|_, slots| {
            let expired = slots.drain(..slots.partition_point(|&(_, until)| until <= now));
            expired.for_each(|(slot, _)| self.to_remove.push_front((slot.name, now)));
            !slots.is_empty()
        });
        for _ in 0..REMOVALS_PER_TURN {
            let Some((name, _)) = self
                .to_remove
                .front()
                .is_some_and(|&(_, due)| due <= now)
                .then(|| self.to_remove.pop_front())
                .flatten()
            else {
                break;
            };
            self.to_remove.extend(self.tree.remove(&name).is_err().then_some((name, now + RETRY)));
        }
        let expiries = self.empty.values().filter_map(|slots| Some(slots.front()?.1));
        expiries.chain(self.to_remove.front().map(|&(_, due)| due)).min()
    }

    /// The agent's last launcher to do this removes all of its cgroups. No task may be left.
    pub fn close(self) {
        if self.is_among_plain {
            let _ = self.tree.leave_plain();
        }
        self.lock.into_iter().for_each(|lock| {
            drop(lock);
            self.tree.sweep();
        });
    }

    fn open(&mut self) -> io::Result<()> {
        self.lock = Some(self.lock.take().map_or_else(|| self.tree.open(), Ok)?);
        Ok(())
    }
}
