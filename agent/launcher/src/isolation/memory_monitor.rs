//! Keeps an agent's tasks together within the memory that it offers, by killing tasks that reserved none.
//!
//! A limit on their common cgroup would leave the choice to the kernel, which takes the largest process: a service, or
//! a child that still shares its launcher's memory. So each launcher that has such tasks watches the total instead, more
//! often as less is left. All of them find the same task to be the largest, and its own launcher kills it.

use std::cell::LazyCell;
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Pid;

use crate::cgroups::tree::MemoryReservation;
use crate::cgroups::{CgroupTree, MemoryLimit};
use crate::setup::Setup;
use crate::sys::PROCESS_NAME;
use crate::sys::descriptors::CountedFd;
use crate::sys::host_lock::lock_name;
use crate::sys::orphans::visit_descendants;

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// A pause that is longer than this is at most half the time in which memory could run out.
const LONG_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// An upper bound on how fast one cpu can fill memory.
const BYTES_PER_CPU_SECOND: u64 = 4 << 30;
/// How long a killed task may take to give its memory back, before another is killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct MemoryMonitor {
    offered_bytes: u64,
    /// Absent where plain tasks are in no cgroup of the agent's, and so can't be measured.
    tree: Option<CgroupTree>,
    agent_key: String,
    bytes_per_second: u64,
    limits: LazyCell<Vec<MemoryLimit>>,
    /// Files that ended tasks have left in a tmpfs. No kill would free them.
    abandoned_bytes: u64,
    /// When it is time to check, while there is a task that reserved nothing.
    pub due: Option<Instant>,
    /// Until when, by the last check, memory can't run out.
    safe_until: Option<Instant>,
    /// While a task that was killed is dying, a name that keeps other launchers from killing one too.
    kill: Option<PendingKill>,
}

struct PendingKill {
    task: u64,
    until: Instant,
    _lock: CountedFd,
}

/// What a check has found.
pub(crate) struct MemoryCheck {
    /// Whether the host may run out before the next checks, so that the kernel would kill.
    pub is_host_short: bool,
    /// The child of this launcher that is to be killed, if [`MemoryMonitor::may_kill`] agrees.
    pub victim: Option<Pid>,
    used_bytes: u64,
}

/// A task that reserved nothing, of any launcher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct KillCandidate {
    /// One of its processes.
    pid: Pid,
    bytes: u64,
    is_service: bool,
}

/// The tasks that still have a process, of any launcher.
struct RunningTasks {
    candidates: Vec<KillCandidate>,
    /// Of all of them, including those that reserved memory.
    bytes: u64,
    shared_bytes: u64,
}

impl RunningTasks {
    /// `charged_bytes` is what the kernel charges to all tasks together.
    fn choose_victim(&self, charged_bytes: u64, offered_bytes: u64) -> Option<KillCandidate> {
        // A process that is exiting has no size any more, but stays charged until its pages are freed. No other task
        // may be killed for that memory.
        choose(&self.candidates, charged_bytes.min(self.bytes).saturating_sub(offered_bytes))
    }
}

impl MemoryMonitor {
    pub fn new(setup: &Setup) -> Self {
        let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |mask| mask.count().max(1));
        Self {
            offered_bytes: setup.mem_bytes,
            tree: setup.cgroups.clone().filter(|_| setup.watches && setup.mem_bytes > 0),
            agent_key: setup.agent_key.clone(),
            bytes_per_second: u64::from(cpus) * BYTES_PER_CPU_SECOND,
            limits: LazyCell::new(MemoryLimit::all),
            abandoned_bytes: 0,
            due: None,
            safe_until: None,
            kill: None,
        }
    }

    /// For a task that reserved nothing. A short one is over before the check.
    pub fn on_start(&mut self, now: Instant) {
        self.due.get_or_insert_with(|| self.safe_until.unwrap_or(now).max(now + SHORTEST_PAUSE));
    }

    pub fn on_end(&mut self, task: u64) {
        self.kill.take_if(|kill| kill.task == task);
    }

    /// Also sets when the next is due.
    pub fn check(&mut self, now: Instant) -> MemoryCheck {
        self.kill.take_if(|kill| kill.until <= now);
        let (mut used_bytes, mut victim) = (self.used_bytes(), None);
        if let Some(tree) =
            self.tree.as_ref().filter(|_| used_bytes > self.offered_bytes && self.kill.is_none())
        {
            let running = measure_running_tasks(tree);
            self.abandoned_bytes = tree.memory_use().shared.saturating_sub(running.shared_bytes);
            used_bytes = self.used_bytes();
            victim = running
                .choose_victim(used_bytes, self.offered_bytes)
                .and_then(|chosen| own_child_above(chosen.pid));
        }
        let (mut left_bytes, is_host_short) = self.left_on_host();
        if self.tree.is_some() {
            left_bytes = left_bytes.min(self.offered_bytes.saturating_sub(used_bytes));
        }
        let time_left = Duration::from_micros(left_bytes / (self.bytes_per_second / 1_000_000));
        let pause = time_left.min(LONG_PAUSE).max(time_left / 2);
        self.due = Some(now + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        self.safe_until = self.due;
        MemoryCheck { is_host_short, victim, used_bytes }
    }

    /// Not while another launcher's victim is dying, or while memory is being given back for any other reason.
    pub fn may_kill(&mut self, task: u64, check: &MemoryCheck, now: Instant) -> bool {
        let Ok(_lock) = lock_name(&format!("kaon-memory-{}", self.agent_key)) else { return false };
        if self.used_bytes() >= check.used_bytes {
            self.kill = Some(PendingKill { task, until: now + KILL_TIMEOUT, _lock });
        }
        self.kill.is_some()
    }

    /// Whether any launcher has a service, or a task that reserved memory.
    pub fn sees_reservations(&self) -> bool {
        let is_reserved = |name: String| MemoryReservation::of_cgroup(&name) != MemoryReservation::None;
        self.tree.as_ref().is_some_and(|tree| tree.task_cgroups().any(is_reserved))
    }

    fn used_bytes(&mut self) -> u64 {
        let used = self.tree.as_ref().map(CgroupTree::memory_use).unwrap_or_default();
        self.abandoned_bytes = self.abandoned_bytes.min(used.shared);
        used.total() - self.abandoned_bytes
    }

    /// The least that the host or a cgroup around the agent has left, and whether one of them is over half full.
    fn left_on_host(&self) -> (u64, bool) {
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let (total, available) = (bytes_in(&meminfo, "MemTotal:"), bytes_in(&meminfo, "MemAvailable:"));
        let (mut least, mut is_short) = (available, available < total / 2);
        for limit in self.limits.iter().filter(|limit| limit.bytes < total) {
            let left = limit.left_bytes();
            least = least.min(left);
            is_short |= left < limit.bytes / 2;
        }
        (least, is_short)
    }
}

/// The largest task. A service is taken only where ending all tasks would not be enough, and ending services would.
fn choose(candidates: &[KillCandidate], excess_bytes: u64) -> Option<KillCandidate> {
    let of_kind = |is_service| candidates.iter().copied().filter(move |it| it.is_service == is_service);
    let [tasks, services] = [false, true].map(|kind| of_kind(kind).map(|it| it.bytes).sum::<u64>());
    let takes_service = tasks < excess_bytes && tasks + services >= excess_bytes;
    of_kind(takes_service).filter(|_| excess_bytes > 0).max_by_key(|it| (it.bytes, it.pid.as_raw_pid()))
}

fn measure_running_tasks(tree: &CgroupTree) -> RunningTasks {
    let processes =
        |name: &str| Vec::from_iter(tree.processes(name).into_iter().filter_map(ProcStatus::read));
    let (mut candidates, mut reserved_bytes, mut shared_bytes) = (Vec::new(), 0, 0);
    // Tasks leave this cgroup so soon that each process can stand for itself.
    for process in processes(&tree.plain()).into_iter().filter(|it| !it.shares_launchers_memory) {
        candidates.push(KillCandidate { pid: process.pid, bytes: process.bytes, is_service: false });
        shared_bytes += process.shared_bytes;
    }
    for name in tree.task_cgroups() {
        let (members, charged) = (processes(&name), tree.memory_use_of(&name));
        let Some(first) = members.first() else { continue };
        // What a task took before it was moved here is not charged here.
        shared_bytes += charged.shared.max(members.iter().map(|it| it.shared_bytes).sum());
        let bytes = charged.total().max(members.iter().map(|it| it.bytes).sum());
        match MemoryReservation::of_cgroup(&name) {
            MemoryReservation::Memory => reserved_bytes += bytes,
            kind => candidates.push(KillCandidate {
                pid: first.pid,
                bytes,
                is_service: kind == MemoryReservation::Service,
            }),
        }
    }
    let bytes = reserved_bytes + candidates.iter().map(|it| it.bytes).sum::<u64>();
    RunningTasks { candidates, bytes, shared_bytes }
}

/// The child of this launcher that a process is, or descends from.
fn own_child_above(pid: Pid) -> Option<Pid> {
    let launcher = Some(rustix::process::getpid());
    let mut ancestry = std::iter::successors(ProcStatus::read(pid), |it| ProcStatus::read(it.parent?));
    ancestry.find(|it| it.parent == launcher).map(|it| it.pid)
}

/// Makes a task the kernel's first choice when the host runs out. Returns whether it had a process of its own yet.
pub(crate) fn mark_for_oom_killer(task: Pid) -> bool {
    let mut has_process = false;
    let mut mark = |pid: Pid| {
        // The kernel gives the value to all that share a process's memory.
        if ProcStatus::read(pid).is_some_and(|it| !it.shares_launchers_memory) {
            has_process = true;
            let _ = fs::write(format!("/proc/{}/oom_score_adj", pid.as_raw_pid()), "1000");
        }
    };
    mark(task);
    visit_descendants(task, mark);
    has_process
}

/// How many processes the kernel has killed for memory since the host started.
pub(crate) fn host_oom_kills() -> u64 {
    crate::cgroups::field(&fs::read_to_string("/proc/vmstat").unwrap_or_default(), "oom_kill")
}

struct ProcStatus {
    pid: Pid,
    parent: Option<Pid>,
    /// Whether it is a launcher, an init, or a child that has yet to exec.
    shares_launchers_memory: bool,
    /// With `shared_bytes`, and without the files that it has mapped.
    bytes: u64,
    shared_bytes: u64,
}

impl ProcStatus {
    fn read(pid: Pid) -> Option<Self> {
        let status = fs::read(format!("/proc/{}/status", pid.as_raw_pid())).ok()?;
        let status = String::from_utf8_lossy(&status);
        let shared_bytes = bytes_in(&status, "RssShmem:");
        Some(Self {
            pid,
            parent: Pid::from_raw(word_after(&status, "PPid:")?.parse().ok()?),
            shares_launchers_memory: word_after(&status, "Name:") == Some(PROCESS_NAME),
            bytes: bytes_in(&status, "RssAnon:") + shared_bytes,
            shared_bytes,
        })
    }
}

fn word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next())
}

/// For a line that counts in kB, or 0.
fn bytes_in(text: &str, label: &str) -> u64 {
    word_after(text, label).and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) << 10
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_task_is_chosen_and_a_service_only_if_nothing_else_helps() {
        let candidates = [(1, 10, false), (2, 30, false), (3, 500, true), (4, 100, true)].map(
            |(pid, bytes, is_service)| KillCandidate { pid: Pid::from_raw(pid).unwrap(), bytes, is_service },
        );
        let chosen = |excess| choose(&candidates, excess).map(|it| it.pid.as_raw_pid());
        assert_eq!([0, 1, 40, 41, 641].map(chosen), [None, Some(2), Some(2), Some(3), Some(2)]);
        assert_eq!(choose(&candidates[2..], 601), None);
    }

    #[test]
    fn no_task_is_killed_for_memory_that_an_exiting_process_has_yet_to_free() {
        let small = KillCandidate { pid: Pid::INIT, bytes: 10, is_service: false };
        let running = |bytes| RunningTasks { candidates: vec![small], bytes, shared_bytes: 0 };
        assert_eq!(running(10).choose_victim(510, 100), None);
        // Here a task that reserved its memory, and still runs, has the other 500 bytes.
        assert_eq!(running(510).choose_victim(510, 100), Some(small));
        // Processes that share pages count them twice, and the kernel once.
        assert_eq!(running(510).choose_victim(90, 100), None);
    }
}
