//! The host on which Mesos's users met slow containers: 1,700 other processes, a mount table of 200 kB, and a monitor
//! that polls.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kaon_testbed::{Process, Scraper};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{Pid, Signal};
use rustix::thread::UnshareFlags;

const PROCESSES: usize = 1700;
const MOUNT_TABLE_BYTES: usize = 200_000;
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

struct Sleepers(Process);

impl Drop for Sleepers {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.0.child), Signal::KILL);
    }
}

/// Runs `work` among the processes, on a thread whose own mount namespace has the table.
pub fn within(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let crowded = || {
        #[allow(unsafe_code)]
        // SAFETY: the table of descriptors stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mount::mount("tmpfs", dir.path(), "tmpfs", MountFlags::empty(), c"")?;
        for number in (0..).take_while(|n| {
            n % 16 > 0 || fs::read("/proc/thread-self/mounts").is_ok_and(|it| it.len() < MOUNT_TABLE_BYTES)
        }) {
            let point = dir.path().join(format!("{number:064}"));
            fs::create_dir(&point)?;
            mount::mount("tmpfs", &point, "tmpfs", MountFlags::empty(), c"")?;
        }
        let script = format!("for n in $(seq {PROCESSES}); do sleep 3600 & done; echo; wait");
        let mut sleepers = Sleepers(Process::spawn(
            Command::new("sh").args(["-c", &script]).process_group(0).stdout(Stdio::piped()),
        ));
        BufReader::new(sleepers.0.child.stdout.take().context("it is piped")?)
            .read_line(&mut String::new())?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(crowded).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Reads both of an agent's pages, and returns their bytes.
pub fn scrape(scraper: &mut Scraper) -> Result<usize> {
    let mut get = |path| {
        let (status, body) = scraper.get(path);
        ensure!(status == 200, "{path} has status {status}");
        Ok(body.len())
    };
    Ok(get("/monitor/statistics")? + get("/state")?)
}

/// Runs `work` while a monitor polls. It gets the monitor's switch, which is on.
pub fn polled<T>(mut scraper: Scraper, work: impl FnOnce(&AtomicBool) -> Result<T>) -> Result<T> {
    let (is_on, (is_working, over)) = (&AtomicBool::new(true), std::sync::mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let monitor = scope.spawn(move || {
            while over.recv_timeout(POLL_INTERVAL) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                if is_on.load(Ordering::Relaxed) {
                    scrape(&mut scraper)?;
                }
            }
            anyhow::Ok(())
        });
        let done = work(is_on);
        drop(is_working);
        monitor.join().expect("it does not panic").and(done)
    })
}
