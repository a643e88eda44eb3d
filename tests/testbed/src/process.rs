//! A child process that doesn't outlive its handle.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal};
use tempfile::NamedTempFile;

use crate::{wait_for, wait_until};

/// A process whose stderr is kept, and shown if the thread panics. Dropping it kills it.
pub struct Process {
    /// For its stdin and stdout.
    pub child: Child,
    name: String,
    log: NamedTempFile,
}

impl Process {
    /// Starts it.
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().expect("a temporary file can be made");
        let stderr = File::options().append(true).open(log.path()).expect("the new file opens");
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let name = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let child = command.stderr(Stdio::from(stderr)).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("can't start {name}: {error}")), name, log }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What it has written to stderr.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }

    /// The last value that it has logged under this name.
    pub fn logged(&self, name: &str) -> String {
        let log = self.log();
        let value =
            log.rsplit_once(&format!(" {name}=")).and_then(|(_, rest)| rest.split_whitespace().next());
        value.unwrap_or_else(|| panic!("it has logged no {name}")).into()
    }

    /// Waits until its stderr holds this text.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        crate::wait_until(&format!("{text:?} in a log"), || self.log().contains(text));
    }

    /// Sends it a signal. It must not have been waited for.
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal)
            .expect("it is this process's child");
        // A thread runs on until one of the others has been scheduled, and has taken the signal.
        if signal == Signal::STOP {
            wait_until("its threads to stop", || !self.has_running_thread());
        }
    }

    fn has_running_thread(&self) -> bool {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten().flatten();
        let mut statuses = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
        statuses.any(|status| status.contains("State:\tR") || status.contains("State:\tS"))
    }

    /// Has an agent reload, and waits for the outcome. The error is the line that says why it couldn't.
    #[track_caller]
    pub fn reload(&self) -> Result<(), String> {
        let before = self.log().len();
        self.signal(Signal::HUP);
        wait_for("an agent to reload", || {
            let log = self.log();
            let lines = log[before..].split_inclusive('\n').filter(|line| line.ends_with('\n'));
            lines.into_iter().find_map(|line| match line {
                _ if line.contains("reloaded as kaon") => Some(Ok(())),
                _ => line.contains("can't reload").then(|| Err(line.to_owned())),
            })
        })
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("it is this process's child")
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("a process to end", || self.status())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("--- stderr of {:.200}\n{:.20000}", self.name, self.log());
        }
    }
}

/// The children of all of a process's threads.
pub fn children_of(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|id| id.parse().ok()).collect()
}

/// A size from a process's `status` file, such as `VmRSS`, or `VmHWM` for its peak.
pub fn status_bytes(pid: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(Path::new("/proc").join(pid.to_string()).join("status")).ok()?;
    let value =
        status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"))?;
    Some(value.trim().parse::<u64>().ok()? * 1024)
}
