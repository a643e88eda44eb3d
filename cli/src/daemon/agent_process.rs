//! An agent's process over all its reloads: what it does on each signal, and what it remembers of its first start.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Instant;

use kaon_agent::{AgentDaemon, ReloadFailure};
use kaon_runtime::saved::{As, Monotonic};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGUSR1};

use super::successor::{self, Successor};
use super::terminal::{self, TerminalWatch};
use super::{Daemon, notify, say_stopping, signal_mask};
use crate::failure::Failure;

/// The keys of a config file that a reload applies: those behind [`kaon_agent::AgentConfig`], the retirement policy and
/// the log. A change to any other gets a warning.
const RELOADED_KEYS: [&str; 9] = [
    "access",
    "idle-timeout",
    "keep-files",
    "keep-images",
    "lifetime",
    "log-format",
    "log-level",
    "registry-auth",
    "store-size",
];

#[derive(Serialize, Deserialize)]
pub struct AgentProcess {
    program: OsString,
    /// When it first began to serve.
    #[serde(with = "As::<Monotonic>")]
    pub started: Instant,
    /// Whether it was started on a terminal, and not under `nohup`.
    ends_with_terminal: bool,
    /// Its flags and its config file, at its first start.
    first_words: Vec<OsString>,
    /// The same at its last reload. The file is not read again after the exec, when a mistake in it would be fatal.
    pub words: Vec<OsString>,
    reloads: u64,
    #[serde(with = "As::<Monotonic>")]
    reload_began: Instant,
}

impl AgentProcess {
    /// Call before any handler of signals is set.
    pub fn new(words: Vec<OsString>) -> Result<Self, Failure> {
        Ok(Self {
            program: successor::own_path().map_err(Failure::cluster)?.into(),
            started: Instant::now(),
            ends_with_terminal: terminal::would_end_on_hang_up(),
            first_words: words.clone(),
            words,
            reloads: 0,
            reload_began: Instant::now(),
        })
    }

    /// Serves signals until the agent is to stop. After an error, some of its threads are missing.
    pub fn serve(&mut self, daemon: &mut Daemon, serving: &mut AgentDaemon) -> Result<(), Failure> {
        let terminal = TerminalWatch::start(self.ends_with_terminal).map_err(Failure::cluster)?;
        if self.reloads > 0 {
            self.say_reloaded();
            notify("STATUS=");
        }
        daemon.say_ready();
        signal_mask::unblock();
        // A shell that exits may send its SIGHUP just before the terminal goes, so this is asked after a reload too.
        let mut has_hung_up = terminal.has_hung_up();
        while !has_hung_up {
            match daemon.signals.forever().next() {
                Some(SIGUSR1) => serving.agent.retire(),
                Some(SIGHUP) if !terminal.has_hung_up() => {
                    self.ends_with_terminal = terminal.is_attached();
                    self.reload(daemon, serving)?;
                    has_hung_up = terminal.has_hung_up();
                }
                _ => break,
            }
        }
        say_stopping();
        Ok(())
    }

    /// Returns only if the reload fails.
    fn reload(&self, daemon: &mut Daemon, serving: &mut AgentDaemon) -> Result<(), Failure> {
        let program = PathBuf::from(&self.program);
        tracing::info!("reloading from {}", program.display());
        notify(&format!("RELOADING=1\nMONOTONIC_USEC={}", kaon_runtime::shm::monotonic_ns() / 1000));
        signal_mask::block();
        for signal in daemon.signals.pending() {
            let _ = signal_hook::low_level::raise(signal);
        }
        let reload_began = Instant::now();
        let failure = match Successor::start(&program) {
            Err(error) => ReloadFailure::Refused(error),
            Ok((successor, words)) => {
                let (program, first_words) = (self.program.clone(), self.first_words.clone());
                let next =
                    Self { program, first_words, words, reloads: self.reloads + 1, reload_began, ..*self };
                serving.reload(&next, |state, deadline| successor.take_over(state, deadline))
            }
        };
        let why = match failure {
            ReloadFailure::Refused(why) => why,
            ReloadFailure::Broken(error) => {
                return Err(Failure::cluster(format!("can't go on after a reload that failed: {error}")));
            }
        };
        tracing::error!("can't reload, so the old binary goes on: {why}");
        notify(&format!("READY=1\nSTATUS=The last reload failed: {why}"));
        signal_mask::unblock();
        Ok(())
    }

    fn say_reloaded(&self) {
        let keys = self.words.iter().chain(&self.first_words).filter_map(key_of);
        for key in std::collections::BTreeSet::from_iter(keys) {
            let values = |words: &'_ [OsString]| {
                Vec::from_iter(words.iter().filter(|word| key_of(word).as_ref() == Some(&key)).cloned())
            };
            if !RELOADED_KEYS.contains(&&*key) && values(&self.words) != values(&self.first_words) {
                tracing::warn!(
                    "`{key}` has changed in the config file, and keeps its old value until a restart"
                );
            }
        }
        let (reloads, took) = (self.reloads, self.reload_began.elapsed());
        tracing::info!(reloads, ?took, "reloaded as kaon {}", env!("CARGO_PKG_VERSION"));
    }
}

/// The name in `--name` or `--name=value`.
fn key_of(word: &OsString) -> Option<String> {
    word.to_string_lossy().strip_prefix("--")?.split('=').next().map(str::to_owned)
}
