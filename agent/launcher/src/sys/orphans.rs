//! Kills the processes that outlive a task.
//!
//! Each task is a subreaper, so its orphans stay with it until it ends. They then fall to the launcher, and the kernel
//! gives a subreaper's orphans to its first thread. That thread starts nothing, so its list of children is exactly what
//! has to be killed, however many tasks run.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::process::{self, Pid, Signal, WaitOptions};

/// How long a killed process is waited for. One that takes longer is stuck in the kernel, or is another user's.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

/// How many times a sweep lists new orphans before it reaps. Until then the dead keep their ids, which a limit on processes counts.
const PASSES_PER_REAPING: usize = 16;
/// A family that forks without a limit could keep one walk going for good.
const MAX_VISITS: usize = 1 << 16;

/// The children of this process's first thread.
pub struct Orphans {
    children: File,
    known: FxHashMap<Pid, Orphan>,
    text: Vec<u8>,
}

/// An orphan that has been killed or spared.
#[derive(Clone, Copy)]
struct Orphan {
    /// Until when it is waited for.
    due: Instant,
    is_idle: bool,
}

impl Orphan {
    fn kill(pid: Pid, now: Instant) -> Self {
        // A child's id is not reused until it is reaped, so this can hit no other process.
        let due = if process::kill_process(pid, Signal::KILL).is_ok() { now + KILL_TIMEOUT } else { now };
        #[allow(unsafe_code)]
        // SAFETY: it takes no pointer.
        let is_idle = unsafe { libc::sched_getscheduler(pid.as_raw_pid()) } == libc::SCHED_IDLE;
        Self { due, is_idle }
    }
}

impl Orphans {
    /// Makes this process a subreaper. Children that its first thread has already are spared.
    pub fn adopt() -> io::Result<Self> {
        let pid = process::getpid();
        process::set_child_subreaper(Some(pid))?;
        let children =
            File::open(format!("/proc/self/task/{}/children", pid.as_raw_pid())).map_err(|error| {
                io::Error::other(format!(
                    "can't list its children, which needs /proc and CONFIG_PROC_CHILDREN: {error}"
                ))
            })?;
        let mut orphans = Self { children, known: FxHashMap::default(), text: Vec::new() };
        let present = orphans.list();
        orphans.spare_only(present.into_iter().map(Pid::as_raw_pid));
        Ok(orphans)
    }

    /// Spares these children, in place of those that it has spared or killed so far.
    pub fn spare_only(&mut self, pids: impl Iterator<Item = i32>) {
        let spared = Orphan { due: Instant::now(), is_idle: false };
        self.known = pids.filter_map(Pid::from_raw).map(|pid| (pid, spared)).collect();
    }

    /// The children that it has spared or killed.
    pub fn known(&self) -> Vec<i32> {
        self.known.keys().map(|pid| pid.as_raw_pid()).collect()
    }

    /// Kills every orphan with its descendants, but for those in the `spared` process groups. `on_found` is called first,
    /// if there is a new one. While some are dying, returns when to look again.
    pub fn sweep(&mut self, spared: &[Pid], on_found: impl FnOnce(), now: Instant) -> Option<Instant> {
        let is_spared =
            |pid| !spared.is_empty() && process::getpgid(Some(pid)).is_ok_and(|it| spared.contains(&it));
        let (mut on_found, mut passes) = (Some(on_found), 0);
        loop {
            let mut orphans = self.list();
            orphans.retain(|&pid| !is_spared(pid));
            // The newest is first, since that is the one that may be about to fork and exit.
            let new =
                Vec::from_iter(orphans.iter().rev().copied().filter(|pid| !self.known.contains_key(pid)));
            if let Some(on_found) = on_found.take_if(|_| !new.is_empty()) {
                on_found();
            }
            self.known.extend(new.iter().map(|&pid| (pid, Orphan::kill(pid, now))));
            for &pid in &new {
                kill_descendants(pid);
            }
            passes += 1;
            if !new.is_empty() && passes % PASSES_PER_REAPING != 0 {
                continue;
            }
            let earlier = std::mem::take(&mut self.known);
            let is_reaped = |pid| matches!(process::waitpid(Some(pid), WaitOptions::NOHANG), Ok(Some(_)));
            let left = orphans.iter().filter(|&&pid| !is_reaped(pid));
            self.known.extend(left.filter_map(|pid| Some((*pid, *earlier.get(pid)?))));
            if self.known.len() == orphans.len() {
                return self.known.values().map(|it| it.due).filter(|&due| due > now).min();
            }
        }
    }

    /// Whether all that are waited for have idle priority. On a busy host those are slow to get the cpu to die on.
    pub fn are_idle(&self, now: Instant) -> bool {
        self.known.values().all(|it| it.is_idle || it.due <= now)
    }

    /// Whether the last sweep found none, not even one that it has given up waiting for.
    pub fn are_gone(&self) -> bool {
        self.known.is_empty()
    }

    /// Sweeps until none is left.
    pub fn clear(&mut self) {
        while self.sweep(&[], || {}, Instant::now()).is_some() {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn list(&mut self) -> Vec<Pid> {
        self.text.clear();
        let mut page = [0; 512];
        while let Ok(count @ 1..) = self.children.read_at(&mut page, self.text.len() as u64) {
            self.text.extend(&page[..count]);
        }
        let ids = str::from_utf8(&self.text).unwrap_or_default().split_whitespace();
        ids.filter_map(|id| Pid::from_raw(id.parse().ok()?)).collect()
    }
}

/// Kills the descendants of a process that has been killed. A killed parent can't fork, so its list of children is then complete.
pub fn kill_descendants(of: Pid) {
    visit_descendants(of, |pid| _ = process::kill_process(pid, Signal::KILL));
}

/// Visits each descendant, before its own children are listed.
pub fn visit_descendants(of: Pid, mut visit: impl FnMut(Pid)) {
    let mut waiting = vec![of];
    for _ in 0..MAX_VISITS {
        let Some(parent) = waiting.pop() else { return };
        let children = threads_of(parent.as_raw_pid()).flat_map(|(_, children)| children);
        for child in children.filter_map(Pid::from_raw) {
            visit(child);
            waiting.push(child);
        }
    }
}

/// A process's threads, and the children of each.
pub fn threads_of(process: i32) -> impl Iterator<Item = (Pid, Vec<i32>)> {
    std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten().filter_map(|thread| {
        let children = std::fs::read_to_string(thread.path().join("children")).ok()?;
        let children = children.split_whitespace().filter_map(|child| child.parse().ok()).collect();
        Some((Pid::from_raw(thread.file_name().to_str()?.parse().ok()?)?, children))
    })
}
