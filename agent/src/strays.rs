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
    /// Until when each one that has been dealt with is waited for.
    known: FxHashMap<Pid, Instant>,
    text: Vec<u8>,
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
        strays.known = strays.list().into_iter().map(|pid| (pid, Instant::now())).collect();
        Ok(strays)
    }

    /// Kills every stray. While some are dying, whose children will be next, returns how long to wait for them.
    pub fn sweep(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let strays = self.list();
            let earlier = std::mem::take(&mut self.known);
            let mut reaped_any = false;
            for pid in strays {
                // A child's id is not reused until it is reaped, so this can hit no other process.
                let due = earlier.get(&pid).copied().unwrap_or_else(|| {
                    if process::kill_process(pid, Signal::KILL).is_ok() { now + PATIENCE } else { now }
                });
                match process::waitpid(Some(pid), WaitOptions::NOHANG) {
                    Ok(Some(_)) => reaped_any = true,
                    _ => _ = self.known.insert(pid, due),
                }
            }
            if !reaped_any {
                return self.known.values().copied().filter(|&due| due > now).max();
            }
        }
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
