//! Kills what an agent's last life left running, when it and its launchers were killed at once.
//!
//! Each launcher leads a session, whose number is stored. The kernel reuses that number once the session is empty,
//! so a process counts only if it also has this agent's name in its environment, or descends from one that does.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use kaon_runtime::state;
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

use crate::launcher;

/// Twice the most shards, so that launchers which were replaced don't crowd out those that run.
const MOST_SESSIONS: usize = 2 * kaon_runtime::cores::MOST_SHARDS;
/// A process may fork between a look and its death.
const MOST_PASSES: usize = 100;

#[derive(Default, Serialize, Deserialize)]
struct Sessions {
    boot: String,
    leaders: Vec<u32>,
}

pub(crate) struct Remains {
    path: PathBuf,
    sessions: Mutex<Sessions>,
}

impl Remains {
    /// Kills what the file tells of. The agent's name must be locked.
    pub fn clear(path: PathBuf, agent: &str) -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let last = state::read::<Sessions>(&path).ok().filter(|last| last.boot == boot).unwrap_or_default();
        let mut killed = BTreeSet::new();
        for _ in 0..MOST_PASSES {
            let found =
                Vec::from_iter(find(&last.leaders, agent).into_iter().filter(|&pid| killed.insert(pid)));
            if found.is_empty() {
                break;
            }
            let pids = found.into_iter().filter_map(|pid| Pid::from_raw(pid as i32));
            pids.for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL));
        }
        if !killed.is_empty() {
            tracing::warn!("killed {} processes that its last start left running", killed.len());
        }
        Self { path, sessions: Mutex::new(Sessions { boot, leaders: Vec::new() }) }
    }

    /// Stores a new launcher's session.
    pub fn note(&self, launcher: u32) {
        let mut sessions = self.sessions.lock().unwrap_or_else(PoisonError::into_inner);
        sessions.leaders.insert(0, launcher);
        sessions.leaders.truncate(MOST_SESSIONS);
        if let Err(error) = state::write(&self.path, "The sessions of one agent's tasks.", &*sessions) {
            tracing::warn!(
                "can't write {error}; if this agent is killed, its next start can't clear up after it"
            );
        }
    }
}

fn find(sessions: &[u32], agent: &str) -> BTreeSet<u32> {
    let listing = (!sessions.is_empty()).then(|| fs::read_dir("/proc").ok()).flatten();
    let family = |pid: u32| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name before them is in brackets, and may hold anything.
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let mut numbers = fields.split_whitespace().skip(1).map(|field| field.parse::<u32>().ok());
        Some((pid, numbers.next()??, numbers.nth(1)??))
    };
    let pids =
        listing.into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let all: Vec<_> = pids.filter_map(family).collect();
    let (variable, words) =
        (format!("KAON_AGENT={agent}"), format!("kaon\0{}\0{agent}\0", launcher::SUBCOMMAND));
    let is_ours = |pid: u32| {
        let read = |file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("environ").split(|&byte| byte == 0).any(|entry| entry == variable.as_bytes())
            || read("cmdline") == words.as_bytes()
    };
    let in_session = all.iter().filter(|(pid, _, session)| sessions.contains(session) && is_ours(*pid));
    let mut found: BTreeSet<u32> = in_session.map(|&(pid, ..)| pid).collect();
    while all.iter().filter(|(pid, parent, _)| found.contains(parent) && found.insert(*pid)).count() > 0 {}
    found.remove(&std::process::id());
    found
}
