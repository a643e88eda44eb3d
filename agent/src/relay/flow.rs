//! One lease's output on its way to its holder. No I/O.
//!
//! A holder that gives no credit blocks its tasks, which would then keep slots that others are owed. So once slots are
//! recalled, the agent gives the credit itself, and spools what the lease sends until the holder reads again. Tasks are
//! evicted only when the spool is full.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kaon_schema::limits::LEASE_WINDOW_BYTES;

use crate::executors::HOLDER_PATIENCE;

/// How long a holder is waited for before spooling begins.
const SPOOL_AFTER: Duration = Duration::from_secs(1);
/// The most that one lease spools, and all those of a shard.
const LEASE_SPOOL_BYTES: u64 = 64 << 20;
pub(super) const SHARD_SPOOL_BYTES: u64 = 256 << 20;

/// What the relay is to do for a lease whose slots are recalled.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// With the time to look again.
    Wait(Option<Instant>),
    /// Give the launcher a full window.
    Credit,
    /// Ask the master for a sign of life, since one that is stalled costs no task.
    Probe,
    Evict,
}

#[derive(Clone, Copy, Default)]
enum Patience {
    #[default]
    Unused,
    AwaitsMaster,
    Until(Instant),
}

#[derive(Default)]
pub(super) struct Flow {
    /// Output that the holder has got, and has not given credit for.
    owed_bytes: u64,
    /// Since when that fills the window.
    blocked_since: Option<Instant>,
    /// While there is one, all of the lease's frames pass through it. Each is with what it counts for in the window.
    spool: Option<VecDeque<(Vec<u8>, u64)>>,
    pub spooled_bytes: u64,
    /// Whether the launcher has used any of the window that the agent gave it.
    needs_credit: bool,
    patience: Patience,
    /// Whether its tasks are being ended, so that their reports must not wait.
    is_ending: bool,
}

impl Flow {
    pub fn is_blocked(&self) -> bool {
        self.blocked_since.is_some()
    }

    pub fn is_spooling(&self) -> bool {
        self.spool.is_some()
    }

    pub fn has_frames(&self) -> bool {
        self.spool.as_ref().is_some_and(|spool| !spool.is_empty())
    }

    /// Takes a frame of the launcher's. Returns whether it goes to the holder now.
    pub fn on_frame(&mut self, frame: &[u8], window_bytes: u64, now: Instant) -> bool {
        let Some(spool) = &mut self.spool else {
            self.charge(window_bytes, now);
            return true;
        };
        spool.push_back((frame.to_vec(), window_bytes));
        self.spooled_bytes += frame.len() as u64;
        self.needs_credit |= window_bytes > 0;
        false
    }

    pub fn on_credit(&mut self, bytes: u64) {
        self.owed_bytes = self.owed_bytes.saturating_sub(bytes);
        if self.owed_bytes < LEASE_WINDOW_BYTES {
            (self.blocked_since, self.patience) = (None, Patience::Unused);
        }
    }

    /// The holder has sent a heartbeat.
    pub fn on_heartbeat(&mut self, is_direct: bool, now: Instant) {
        if is_direct || matches!(self.patience, Patience::AwaitsMaster) {
            self.patience = Patience::Until(now + HOLDER_PATIENCE);
        }
    }

    /// A new job has a new window.
    pub fn on_assign(&mut self) {
        self.on_credit(u64::MAX);
    }

    pub fn on_tasks(&mut self) {
        self.is_ending = false;
    }

    /// All that is spooled is to go, with or without credit.
    pub fn on_ending(&mut self) {
        self.is_ending = true;
    }

    /// The next frame of the spool that may go. Spooling ends once the holder has caught up.
    pub fn next_frame(&mut self, now: Instant) -> Option<Vec<u8>> {
        if self.is_blocked() && !self.is_ending {
            return None;
        }
        let Some((frame, window_bytes)) = self.spool.as_mut()?.pop_front() else {
            self.spool = None;
            return None;
        };
        self.spooled_bytes -= frame.len() as u64;
        self.charge(window_bytes, now);
        Some(frame)
    }

    /// For a lease with tasks in recalled slots. `shard_has_room` is whether all spools together may grow.
    pub fn step(&mut self, is_direct: bool, shard_has_room: bool, now: Instant) -> Step {
        let Some(since) = self.blocked_since.filter(|_| !self.is_ending) else { return Step::Wait(None) };
        if self.spool.is_none() {
            if now < since + SPOOL_AFTER {
                return Step::Wait(Some(since + SPOOL_AFTER));
            }
            (self.spool, self.needs_credit) = (Some(VecDeque::new()), true);
        }
        if shard_has_room && self.spooled_bytes < LEASE_SPOOL_BYTES {
            return if std::mem::take(&mut self.needs_credit) { Step::Credit } else { Step::Wait(None) };
        }
        match self.patience {
            Patience::Unused if is_direct => {
                self.patience = Patience::Until(now + HOLDER_PATIENCE);
                Step::Wait(Some(now + HOLDER_PATIENCE))
            }
            Patience::Unused => {
                self.patience = Patience::AwaitsMaster;
                Step::Probe
            }
            Patience::AwaitsMaster => Step::Wait(None),
            Patience::Until(due) if now < due => Step::Wait(Some(due)),
            Patience::Until(_) => {
                self.patience = Patience::Unused;
                Step::Evict
            }
        }
    }

    fn charge(&mut self, window_bytes: u64, now: Instant) {
        self.owed_bytes += window_bytes;
        if self.owed_bytes >= LEASE_WINDOW_BYTES {
            self.blocked_since.get_or_insert(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_full_spool_evicts_only_once_the_master_has_shown_that_it_runs() {
        let (mut flow, start) = (Flow::default(), Instant::now());
        assert!(flow.on_frame(&[], LEASE_WINDOW_BYTES, start));
        assert_eq!(flow.step(false, true, start), Step::Wait(Some(start + SPOOL_AFTER)));
        assert_eq!(flow.step(false, true, start + SPOOL_AFTER), Step::Credit);
        assert_eq!(flow.step(false, false, start + SPOOL_AFTER), Step::Probe);
        let later = start + Duration::from_secs(3600);
        assert_eq!(flow.step(false, false, later), Step::Wait(None));
        flow.on_heartbeat(false, later);
        assert_eq!(flow.step(false, false, later), Step::Wait(Some(later + HOLDER_PATIENCE)));
        assert_eq!(flow.step(false, false, later + HOLDER_PATIENCE), Step::Evict);
    }

    proptest! {
        #[test]
        fn every_frame_reaches_the_holder_once_and_in_order(
            events in prop::collection::vec((0..4u8, 0..LEASE_WINDOW_BYTES), 0..80),
        ) {
            let (mut flow, mut now, mut sent, mut received) = (Flow::default(), Instant::now(), 0, Vec::new());
            for (kind, bytes) in events.into_iter().chain([(2, u64::MAX); 80]) {
                match kind {
                    0 | 1 => {
                        received.extend(flow.on_frame(&[sent], bytes, now).then_some(sent));
                        sent += 1;
                    }
                    2 => flow.on_credit(bytes),
                    _ => now += SPOOL_AFTER,
                }
                received.extend(std::iter::from_fn(|| flow.next_frame(now)).flatten());
                flow.step(true, true, now);
            }
            prop_assert_eq!(received, Vec::from_iter(0..sent));
            prop_assert!(!flow.is_spooling() && flow.spooled_bytes == 0);
        }
    }
}
