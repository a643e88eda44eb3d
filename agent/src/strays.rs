//! Kills the processes that outlive a task.
//!
//! The kernel gives a subreaper's orphans to its first thread. All that is meant to run is started from other
//! threads, so the first thread's list of children holds the strays alone, however many tasks run.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::process::{self, Pid, Signal, WaitOptions};

/// How long a killed process is waited for. One that takes longer is stuck in the kernel, or is another user's.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Strays {
    children: File,
    known: FxHashMap<Pid, Stray>,
    text: Vec<u8>,
}

/// One that has been dealt with.
#[derive(Clone, Copy)]
struct Stray {
    /// Until when it is waited for.
    due: Instant,
    is_idle: bool,
}

impl Stray {
    fn kill(pid: Pid, now: Instant) -> Self {
        #[allow(unsafe_code)]
        // SAFETY: it takes no pointer.
        let is_idle = unsafe { libc::sched_getscheduler(pid.as_raw_pid()) } == libc::SCHED_IDLE;
        // A child's id is not reused until it is reaped, so this can hit no other process.
        Self {
            due: if process::kill_process(pid, Signal::KILL).is_ok() { now + PATIENCE } else { now },
            is_idle,
        }
    }
}

impl Strays {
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
        let mut strays = Self { children, known: FxHashMap::default(), text: Vec::new() };
        let spared = Stray { due: Instant::now(), is_idle: false };
        strays.known = strays.list().into_iter().map(|pid| (pid, spared)).collect();
        Ok(strays)
    }

    /// Kills every stray. While some are dying, whose children will be next, returns when to look again.
    pub fn sweep(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let strays = self.list();
            let earlier = std::mem::take(&mut self.known);
            let mut reaped_any = false;
            for pid in strays {
                let stray = earlier.get(&pid).copied().unwrap_or_else(|| Stray::kill(pid, now));
                match process::waitpid(Some(pid), WaitOptions::NOHANG) {
                    Ok(Some(_)) => reaped_any = true,
                    _ => _ = self.known.insert(pid, stray),
                }
            }
            if !reaped_any {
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
        while self.sweep(Instant::now()).is_some() {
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

/// A process's threads, and the children of each.
pub(crate) fn threads_of(process: i32) -> impl Iterator<Item = (Pid, Vec<i32>)> {
    std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten().filter_map(|thread| {
        let children = std::fs::read_to_string(thread.path().join("children")).ok()?;
        let children = children.split_whitespace().filter_map(|child| child.parse().ok()).collect();
        Some((Pid::from_raw(thread.file_name().to_str()?.parse().ok()?)?, children))
    })
}
