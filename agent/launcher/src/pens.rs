//! A launcher's cgroups, each a **pen** for one task at a time. Making one costs about as much as a spawn, so a user's next task with the same limits reuses it.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};

use super::child::Cgroup;
use super::descriptors::Held;
use crate::cgroups::{Limits, Tree};

/// How long an empty cgroup waits for another task.
const KEPT: Duration = Duration::from_secs(2);
/// How soon one is removed again, while a dying process is still in it.
const RETRY: Duration = Duration::from_millis(100);
/// The most that are removed in one turn, which keeps a mass exit from delaying a start.
const REMOVALS_PER_TURN: usize = 2;

/// The kernel rings before it kills, so it is looked at after these pauses, and those that double between them.
const FIRST_LOOK: Duration = Duration::from_millis(50);
const LAST_LOOK: Duration = Duration::from_secs(3);
/// With a cgroup's number, the token of its alarm.
pub(crate) const ALARMS: u64 = 1 << 62;

/// One task's cgroup.
pub(crate) struct Pen {
    pub number: u64,
    pub name: String,
    pub limits: Limits,
    user: Rc<str>,
    pub cgroup: Cgroup,
    /// What earlier tasks used in it.
    pub earlier_cpu_us: [u64; 2],
    /// Whether what was in it has been killed as a whole, after which it takes no other task.
    is_killed: bool,
    _alarm: Option<Held>,
}

/// What a task must have in common with the last, to get its cgroup: its limits and its user.
type Terms = (Limits, Rc<str>);

pub(crate) struct Pens {
    tree: Tree,
    /// Present once the tree's top has been made.
    lock: Option<File>,
    is_among_plain: bool,
    last_number: u64,
    /// Those with no task, and until when each is kept. The newest is last.
    empty: BTreeMap<Terms, VecDeque<(Pen, Instant)>>,
    to_remove: VecDeque<(String, Instant)>,
    /// By number: when each is next looked at, and how long that was put off.
    rung: BTreeMap<u64, (Instant, Duration)>,
    poller: OwnedFd,
}

impl Pens {
    pub fn new(tree: Tree, poller: BorrowedFd<'_>) -> io::Result<Self> {
        let (lock, is_among_plain, last_number, empty, to_remove, rung) = Default::default();
        Ok(Self {
            tree,
            lock,
            is_among_plain,
            last_number,
            empty,
            to_remove,
            rung,
            poller: poller.try_clone_to_owned()?,
        })
    }

    /// Gives all tasks without a cgroup of their own one weight together, against those that have one.
    pub fn gather_plain_tasks(&mut self) -> io::Result<()> {
        self.open().and_then(|()| self.tree.enter_plain()).map(|()| self.is_among_plain = true)
    }

    /// For the token of an alarm.
    pub fn on_alarm(&mut self, token: u64, now: Instant) {
        self.rung.entry(token - ALARMS).or_insert((now + FIRST_LOOK, FIRST_LOOK));
    }

    /// The numbers of those in which to look for a kill now.
    pub fn take_suspects(&mut self, now: Instant) -> Vec<u64> {
        let due = Vec::from_iter(self.rung.extract_if(.., |_, (due, _)| *due <= now));
        let again = due.iter().filter(|(_, (_, pause))| *pause < LAST_LOOK);
        self.rung.extend(again.map(|&(number, (_, pause))| (number, (now + 2 * pause, 2 * pause))));
        due.into_iter().map(|(number, _)| number).collect()
    }

    pub fn take(&mut self, limits: Limits, user: &Rc<str>) -> io::Result<Pen> {
        if let Some((pen, _)) = self.empty.get_mut(&(limits, user.clone())).and_then(VecDeque::pop_back) {
            return Ok(Pen { earlier_cpu_us: self.tree.cpu_us(&pen.name), ..pen });
        }
        self.open()?;
        self.last_number += 1;
        let name = self.tree.make(self.last_number, &limits)?;
        let alarm = (limits.needs.mem_bytes > 0).then(|| self.set_alarm(&name)).transpose();
        let _alarm = alarm.inspect_err(|_| _ = self.tree.remove(&name))?;
        let paths = self.tree.entrances(&name).map(|path| CString::new(path.into_os_string().into_vec()));
        let entrances = paths.collect::<Result<_, _>>()?;
        let cgroup = Cgroup { version: self.tree.version, entrances, mem_bytes: limits.needs.mem_bytes };
        Ok(Pen {
            number: self.last_number,
            name,
            limits,
            user: user.clone(),
            cgroup,
            earlier_cpu_us: [0; 2],
            is_killed: false,
            _alarm,
        })
    }

    pub fn has_run_out_of_memory(&self, pen: &Pen) -> bool {
        self.tree.has_had_oom_kill(&pen.name)
    }

    pub fn kill(&self, pen: &mut Pen) {
        pen.is_killed |= self.tree.kill(&pen.name);
    }

    /// What shows a container its own cgroup.
    pub fn mounts(&self, pen: &Pen) -> Vec<(PathBuf, PathBuf)> {
        self.tree.mounts(&pen.name)
    }

    pub fn put_back(&mut self, pen: Pen, is_reusable: bool, now: Instant) {
        let limit_bytes = pen.limits.needs.mem_bytes;
        let has_leftovers = || limit_bytes > 0 && self.tree.has_leftovers(&pen.name, limit_bytes);
        match is_reusable && !pen.is_killed && !has_leftovers() {
            true => {
                self.empty.entry((pen.limits, pen.user.clone())).or_default().push_back((pen, now + KEPT))
            }
            false => self.to_remove.push_front((pen.name, now)),
        }
    }

    /// Removes a few that are due, and says when more will be.
    pub fn tidy(&mut self, now: Instant) -> Option<Instant> {
        self.empty.retain(|_, pens| {
            let expired = pens.drain(..pens.partition_point(|&(_, until)| until <= now));
            expired.for_each(|(pen, _)| self.to_remove.push_front((pen.name, now)));
            !pens.is_empty()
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
        let expiries = self.empty.values().filter_map(|pens| Some(pens.front()?.1));
        expiries
            .chain(self.rung.values().map(|&(due, _)| due))
            .chain(self.to_remove.front().map(|&(_, due)| due))
            .min()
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

    fn set_alarm(&self, name: &str) -> io::Result<Held> {
        let (alarm, events) = self.tree.oom_alarm(name)?;
        let alarm = Held::new(alarm);
        epoll::add(
            &self.poller,
            &alarm,
            EventData::new_u64(ALARMS + self.last_number),
            events | EventFlags::ET,
        )?;
        Ok(alarm)
    }

    fn open(&mut self) -> io::Result<()> {
        self.lock = Some(self.lock.take().map_or_else(|| self.tree.open(), Ok)?);
        Ok(())
    }
}
