//! Pauses an agent, so that its state can be saved for the binary that it executes next.
//!
//! Its peers notice only a short silence: every socket stays open, and the new binary goes on with the same state.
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
/// The same while the shards are paused. It is well below the time after which a master takes an agent for lost.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);
const FLUSH_POLL_INTERVAL: Duration = Duration::from_millis(1);

impl Agent {
    /// Pauses the agent, and calls `exec` with its state. That returns only if it fails, and the agent then goes on. The
    /// inner result says why the reload failed. After the outer error, the agent can't go on.
    pub(super) fn reload(
        &mut self,
        exec: impl FnOnce(&AgentState) -> io::Error,
    ) -> Result<io::Error, StartError> {
        // A backlog is worked off now, while everything still runs.
        let (flushed, deadline) = (self.workers.request_flush(), Instant::now() + WORKER_TIMEOUT);
        while !self.is_flushed(&flushed) {
            if Instant::now() > deadline {
                return Ok(workers_are_busy());
            }
        }
        let (launchers, provisioner) = (self.launchers.clone(), self.provisioner.clone());
        let joining = self.joining.clone();
        let (_joining, children) = (joining.lock(), launchers.children());
        let ports = self.port_threads.take().expect("an agent has its ports unless it is paused").pause();
        if let Err(error) = self.store.pause(Instant::now() + WORKER_TIMEOUT) {
            self.store.resume();
            self.resume_ports(ports)?;
            return Ok(error);
        }
        let mut shards = self.pause_shards();
        let (usage_sender, usage) = mpsc::channel();
        let settled = self.settle(&mut shards).and_then(|()| {
            self.workers.collector.send_blocking(UsageEvent::Save(usage_sender));
            let usage = usage.recv_timeout(SETTLE_TIMEOUT).map_err(|_| workers_are_busy())?;
            Ok((usage, shards[0].shard.save_extension()?))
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
                let error = exec(&state);
                self.store.restore_state(state.store);
                shards =
                    state.shards.into_iter().zip(mailboxes).map(|(it, mailbox)| it.with(mailbox)).collect();
                (state.ports, error)
            }
        };
        self.resume_shards(shards)?;
        self.store.resume();
        self.resume_ports(ports)?;
        Ok(error)
    }

    /// Waits a moment for the answer to a request for a flush.
    fn is_flushed(&mut self, flushed: &mpsc::Receiver<()>) -> bool {
        self.workers.flush(Instant::now());
        flushed.recv_timeout(FLUSH_POLL_INTERVAL) == Err(RecvTimeoutError::Disconnected)
    }

    fn pause_shards(&mut self) -> Vec<PausedShard<AgentShard>> {
        self.shards.broadcast(|| AgentEvent::Pause);
        self.shards.flush_blocking();
        self.paused_shards
            .drain(..)
            .map(|paused| paused.recv().expect("a shard ends only to pause"))
            .collect()
    }

    /// Passes mail between the paused shards and the threads that they rely on, until none is on its way. The shards read
    /// no socket and their clock stands still, so they start nothing new.
    fn settle(&mut self, shards: &mut [PausedShard<AgentShard>]) -> io::Result<()> {
        let now = Instant::now();
        let take_mail = |shards: &mut [PausedShard<AgentShard>]| {
            shards.iter_mut().fold(false, |is_busy, it| it.take_mail(now) | !it.shard.is_settled() | is_busy)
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
                } else if now.elapsed() > SETTLE_TIMEOUT {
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
