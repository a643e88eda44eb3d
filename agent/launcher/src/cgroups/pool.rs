//! A launcher's cgroups, each for one task at a time. Making one costs about as much as a spawn, so a user's next task
//! with the same limits reuses it.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};

use super::tree::{CgroupLimits, CgroupTree, CgroupVersion};
use crate::sys::descriptors::CountedFd;

/// How long an empty cgroup waits for another task.
const KEEP_TIME: Duration = Duration::from_secs(2);
/// How soon a removal is tried again, while a dying process is still in the cgroup.
const RETRY: Duration = Duration::from_millis(100);
/// The most that are removed in one turn, which keeps a mass exit from delaying a start.
const REMOVALS_PER_TURN: usize = 2;

/// The kernel sends its event before it kills. So the cgroup is checked after pauses that double from the first to the last.
const FIRST_OOM_CHECK: Duration = Duration::from_millis(50);
const LAST_OOM_CHECK: Duration = Duration::from_secs(3);
/// The poller's token for a cgroup's out-of-memory events is this plus its number.
pub(crate) const OOM_TOKENS: u64 = 1 << 62;

/// How a child enters a cgroup, in a way that takes no global lock. See [`CgroupTree::entry_paths`].
#[derive(Clone)]
pub(crate) struct CgroupEntry {
    pub version: CgroupVersion,
    pub entry_paths: Arc<[CString]>,
    /// Its limit, or 0.
    pub mem_bytes: u64,
}

/// One task's cgroup.
pub(crate) struct TaskCgroup {
    pub number: u64,
    pub name: String,
    pub limits: CgroupLimits,
    user: Rc<str>,
    pub entry: CgroupEntry,
    /// What earlier tasks used in it.
    pub earlier_cpu_us: [u64; 2],
    /// Whether what was in it has been killed as a whole, after which it takes no other task.
    is_killed: bool,
    _oom_events: Option<CountedFd>,
}

/// What a task must have in common with the last, to get its cgroup: its limits and its user.
type ReuseKey = (CgroupLimits, Rc<str>);

pub(crate) struct CgroupPool {
    tree: CgroupTree,
    /// Present once the tree's top has been made.
    lock: Option<File>,
    is_in_plain_cgroup: bool,
    last_number: u64,
    /// Cgroups whose tasks have just ended. Whether they can be reused is found out once those tasks' reports have gone.
    returned: Vec<(TaskCgroup, Instant)>,
    /// Cgroups with no task, each with when it expires. The newest is last.
    empty: BTreeMap<ReuseKey, VecDeque<(TaskCgroup, Instant)>>,
    to_remove: VecDeque<(String, Instant)>,
    /// By number: when each is next checked for a kill, and the pause before that.
    oom_checks: BTreeMap<u64, (Instant, Duration)>,
    poller: OwnedFd,
}

impl CgroupPool {
    pub fn new(tree: CgroupTree, poller: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self {
            tree,
            lock: None,
            is_in_plain_cgroup: false,
            last_number: 0,
            returned: Vec::new(),
            empty: BTreeMap::new(),
            to_remove: VecDeque::new(),
            oom_checks: BTreeMap::new(),
            poller: poller.try_clone_to_owned()?,
        })
    }

    /// Gives all tasks without a cgroup of their own one weight together, against those that have one.
    pub fn enter_plain_cgroup(&mut self) -> io::Result<()> {
        self.open()?;
        self.tree.enter_plain()?;
        self.is_in_plain_cgroup = true;
        Ok(())
    }

    /// Takes the poller's token.
    pub fn on_oom_event(&mut self, token: u64, now: Instant) {
        self.oom_checks.entry(token - OOM_TOKENS).or_insert((now + FIRST_OOM_CHECK, FIRST_OOM_CHECK));
    }

    /// The numbers of the cgroups to check for a kill now, in order.
    pub fn take_due_oom_checks(&mut self, now: Instant) -> Vec<u64> {
        let due = Vec::from_iter(self.oom_checks.extract_if(.., |_, (due, _)| *due <= now));
        let again = due.iter().filter(|(_, (_, pause))| *pause < LAST_OOM_CHECK);
        self.oom_checks.extend(again.map(|&(number, (_, pause))| (number, (now + 2 * pause, 2 * pause))));
        due.into_iter().map(|(number, _)| number).collect()
    }

    pub fn take(&mut self, limits: CgroupLimits, user: &Rc<str>) -> io::Result<TaskCgroup> {
        self.sort_returned();
        if let Some((cgroup, _)) = self.empty.get_mut(&(limits, user.clone())).and_then(VecDeque::pop_back) {
            return Ok(TaskCgroup { earlier_cpu_us: self.tree.cpu_us(&cgroup.name), ..cgroup });
        }
        self.open()?;
        self.last_number += 1;
        let name = self.tree.make(self.last_number, &limits)?;
        let oom_events = (limits.needs.mem_bytes > 0).then(|| self.watch_oom_events(&name)).transpose();
        let _oom_events = oom_events.inspect_err(|_| _ = self.tree.remove(&name))?;
        let paths = self.tree.entry_paths(&name).map(|path| CString::new(path.into_os_string().into_vec()));
        let entry_paths = paths.collect::<Result<_, _>>()?;
        let entry =
            CgroupEntry { version: self.tree.version, entry_paths, mem_bytes: limits.needs.mem_bytes };
        Ok(TaskCgroup {
            number: self.last_number,
            name,
            limits,
            user: user.clone(),
            entry,
            earlier_cpu_us: [0; 2],
            is_killed: false,
            _oom_events,
        })
    }

    pub fn has_run_out_of_memory(&self, cgroup: &TaskCgroup) -> bool {
        self.tree.has_had_oom_kill(&cgroup.name)
    }

    pub fn kill(&self, cgroup: &mut TaskCgroup) {
        cgroup.is_killed |= self.tree.kill(&cgroup.name);
    }

    /// The mounts that show a container its own cgroup.
    pub fn mounts(&self, cgroup: &TaskCgroup) -> Vec<(PathBuf, PathBuf)> {
        self.tree.mounts(&cgroup.name)
    }

    pub fn put_back(&mut self, cgroup: TaskCgroup, is_reusable: bool, now: Instant) {
        if is_reusable && !cgroup.is_killed {
            self.returned.push((cgroup, now));
        } else {
            self.to_remove.push_front((cgroup.name, now));
        }
    }

    fn sort_returned(&mut self) {
        for (cgroup, since) in self.returned.drain(..) {
            let limit_bytes = cgroup.limits.needs.mem_bytes;
            if limit_bytes > 0 && self.tree.has_leftovers(&cgroup.name, limit_bytes) {
                self.to_remove.push_front((cgroup.name, since));
            } else {
                let alike = self.empty.entry((cgroup.limits, cgroup.user.clone())).or_default();
                alike.push_back((cgroup, since + KEEP_TIME));
            }
        }
    }

    /// Removes a few cgroups that are due, and says when more will be.
    pub fn clean_up(&mut self, now: Instant) -> Option<Instant> {
        self.sort_returned();
        self.empty.retain(|_, cgroups| {
            let expired = cgroups.drain(..cgroups.partition_point(|&(_, until)| until <= now));
            for (cgroup, _) in expired {
                self.to_remove.push_front((cgroup.name, now));
            }
            !cgroups.is_empty()
        });
        for _ in 0..REMOVALS_PER_TURN {
            if self.to_remove.front().is_some_and(|&(_, due)| due <= now)
                && let Some((name, _)) = self.to_remove.pop_front()
                && self.tree.remove(&name).is_err()
            {
                self.to_remove.push_back((name, now + RETRY));
            }
        }
        let expiries = self.empty.values().filter_map(|cgroups| Some(cgroups.front()?.1));
        expiries
            .chain(self.oom_checks.values().map(|&(due, _)| due))
            .chain(self.to_remove.front().map(|&(_, due)| due))
            .min()
    }

    /// The agent's last launcher to do this removes all of its cgroups. No task may be left.
    pub fn close(self) {
        if self.is_in_plain_cgroup {
            let _ = self.tree.leave_plain();
        }
        if let Some(lock) = self.lock {
            drop(lock);
            self.tree.sweep();
        }
    }

    fn watch_oom_events(&self, name: &str) -> io::Result<CountedFd> {
        let (oom_events, events) = self.tree.oom_events(name)?;
        let oom_events = CountedFd::new(oom_events);
        epoll::add(
            &self.poller,
            &oom_events,
            EventData::new_u64(OOM_TOKENS + self.last_number),
            events | EventFlags::ET,
        )?;
        Ok(oom_events)
    }

    fn open(&mut self) -> io::Result<()> {
        if self.lock.is_none() {
            self.lock = Some(self.tree.open()?);
        }
        Ok(())
    }
}
