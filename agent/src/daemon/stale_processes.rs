//! Kills what an agent's last start left running, when it and its launchers were killed at once.
//!
//! Every descendant of an agent has its identity as the soft limit on file locks. Linux has ignored that limit since
//! 2.4, and unlike a session or a variable it survives `setsid` and `env -i`.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::{self, Pid, Resource, Rlimit, Signal};

/// A process may fork after it is found and before it is killed, so the search is repeated.
const MAX_PASSES: usize = 100;

/// Kills every process that has the mark, and then marks this one. The agent's name must be locked.
pub(crate) fn kill_stale_and_mark(identity: u64) {
    let (mark, mut seen) = (identity.to_string(), BTreeSet::from([std::process::id() as i32]));
    let has_mark = |pid: &i32| {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
        limits.lines().any(|line| {
            line.strip_prefix("Max file locks").and_then(|it| it.split_whitespace().next()) == Some(&mark)
        })
    };
    let mut killed = 0;
    for _ in 0..MAX_PASSES {
        let pids = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|it| it.file_name().to_str()?.parse().ok());
        let found = pids.filter(|&pid| seen.insert(pid)).filter(has_mark).filter_map(Pid::from_raw);
        match found.filter(|&pid| process::kill_process(pid, Signal::KILL).is_ok()).count() {
            0 => break,
            count => killed += count,
        }
    }
    if killed > 0 {
        tracing::warn!("killed {killed} processes that its last start left running");
    }
    let marked = Rlimit { current: Some(identity), ..process::getrlimit(Resource::Locks) };
    if let Err(error) = process::setrlimit(Resource::Locks, marked) {
        tracing::warn!(%error, "can't mark its tasks, so if it is killed its next start can't clear up after it");
    }
}
