//! Pauses an agent, so that its state can be saved for the binary that it executes next.
//!
//! Its peers notice only a short silence: every socket stays open, and the new binary goes on with the same state.
//!
//! SIGHUP arrives in `cli/src/daemon/agent_process.rs`, and `cli/src/daemon/successor.rs` tries and executes the binary.
//!
//! | Threads | In a reload |
//! |---|---|
//! | Shards, acceptors, and the store's connections | End, and give up their state |
//! | The log writer, the store's own thread and the usage collector | Finish what they were sent |
//! | The dialer, unless it is joining, the prober, and all that fetch | Are cut off by the exec. The shards know what they are waiting for, and ask again |
//! | Launchers | Go on running their tasks |

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use kaon_runtime::{PausedShard, StartError};

use super::Agent;
use super::state::{AgentState, SavedShard};
use crate::mailbox::AgentEvent;
use crate::shard::AgentShard;
use crate::usage::UsageEvent;

/// The longest wait for a thread that is busy, as with a slow disk.
const WORKER_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that the shards are paused before the exec, unless the master would lose patience sooner.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const FLUSH_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Why an agent is still running its old binary.
pub enum ReloadFailure {
    /// It goes on as it was.
    Refused(io::Error),
    /// It could not start its threads again either, and can't go on.
    Broken(StartError),
}

impl Agent {
    /// Pauses the agent, and calls `exec` with its state and the time by which the pause must end. That returns only if it
    /// fails.
    pub(super) fn reload(&mut self, exec: impl FnOnce(&AgentState, Instant) -> io::Error) -> ReloadFailure {
        // All that may be slow comes first, while the agent still serves.
        let deadline = Instant::now() + WORKER_TIMEOUT;
        if let Err(error) = self.flush_workers(deadline) {
            return ReloadFailure::Refused(error);
        }
        let (joining, launchers, provisioner) =
            (self.joining.clone(), self.launchers.clone(), self.provisioner.clone());
        let _no_join_begins = joining.lock();
        let children = launchers.children();
        if let Err(error) = self.store.pause(deadline) {
            self.store.resume();
            return ReloadFailure::Refused(error);
        }
        let ports = self.port_threads.take().expect("an agent has its ports unless it is paused").pause();
        // It has accepted connections meanwhile.
        let store_paused = self.store.pause(Instant::now() + WORKER_TIMEOUT);
        let mut shards = self.pause_shards();
        // A quarter of the limit may have passed since the last heartbeat, and the exec needs some time too.
        let deadline = Instant::now() + LONGEST_PAUSE.min(shards[0].shard.silence_limit() / 2);
        let settled = store_paused.and_then(|()| self.settle(&mut shards, deadline)).and_then(|()| {
            let (usage_sender, usage) = mpsc::channel();
            self.workers.collector.send_blocking(UsageEvent::Save(usage_sender));
            let usage = usage.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            Ok((usage.map_err(|_| workers_are_busy())?, shards[0].shard.save_extension()?))
        });
        let (ports, error) = match settled {
            Err(error) => (ports, error),
            Ok((usage, saved_extension)) => {
                let scratch_folders = provisioner.scratch_folders.freeze();
                let split =
                    |PausedShard { shard, network, mailbox }| (SavedShard { shard, network }, mailbox);
                let (saved_shards, mailboxes): (_, Vec<_>) = shards.into_iter().map(split).unzip();
                let state = AgentState {
                    join: self.join.clone(),
                    cores: self.cores.clone(),
                    disk_mib: self.disk_mib,
                    ports,
                    shards: saved_shards,
                    saved_extension,
                    launchers: launchers.save(&children),
                    store: self.store.take_state(),
                    scratch: scratch_folders.save(),
                    usage,
                };
                let error = exec(&state, deadline);
                self.store.restore_state(state.store);
                shards =
                    state.shards.into_iter().zip(mailboxes).map(|(it, mailbox)| it.with(mailbox)).collect();
                (state.ports, error)
            }
        };
        let resumed = self.resume_shards(shards).and_then(|()| Ok(self.resume_ports(ports)?));
        self.store.resume();
        resumed.map_or_else(ReloadFailure::Broken, |()| ReloadFailure::Refused(error))
    }

    fn flush_workers(&mut self, deadline: Instant) -> io::Result<()> {
        let flushed = self.workers.request_flush();
        while !self.is_flushed(&flushed) {
            if Instant::now() > deadline {
                return Err(workers_are_busy());
            }
        }
        Ok(())
    }

    /// Waits a moment for the answer to a request for a flush.
    fn is_flushed(&mut self, flushed: &mpsc::Receiver<()>) -> bool {
        self.workers.flush(Instant::now());
        flushed.recv_timeout(FLUSH_POLL_INTERVAL) == Err(RecvTimeoutError::Disconnected)
    }

    /// The primary shard is last, since it sends the heartbeats, and any shard may wait for a handshake.
    fn pause_shards(&mut self) -> Vec<PausedShard<AgentShard>> {
        let mut shards = Vec::new();
        while let Some(paused) = self.paused_shards.pop() {
            self.shards.to(self.paused_shards.len() as u32).send_blocking(AgentEvent::Pause);
            shards.insert(0, paused.recv().expect("a shard ends only to pause"));
        }
        shards
    }

    /// Passes mail between the paused shards and the threads that they rely on, until none is on its way. The shards read
    /// no socket and their clock stands still, so they start nothing new.
    fn settle(&mut self, shards: &mut [PausedShard<AgentShard>], deadline: Instant) -> io::Result<()> {
        let now = Instant::now();
        let take_mail = |shards: &mut [PausedShard<AgentShard>]| {
            let mut is_busy = false;
            for paused in shards {
                is_busy |= paused.take_mail(now);
                is_busy |= !paused.shard.is_settled();
            }
            is_busy
        };
        take_mail(shards);
        shards[0].shard.pause_extension();
        loop {
            let (flushed, mut is_busy) = (self.workers.request_flush(), false);
            loop {
                let is_flushed = self.is_flushed(&flushed);
                is_busy |= take_mail(shards);
                if is_flushed && !is_busy {
                    return Ok(());
                } else if Instant::now() > deadline {
                    return Err(workers_are_busy());
                } else if is_flushed {
                    break;
                }
            }
        }
    }
}

fn workers_are_busy() -> io::Error {
    io::Error::other("its threads that write logs and measure tasks are behind; try again")
}
