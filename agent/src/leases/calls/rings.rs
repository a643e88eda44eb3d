//! The agent's part in an executor's rings: it makes them, hands them out, and times the call that they say is running.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_runtime::saved::{As, Descriptor, Monotonic, Same};
use kaon_runtime::shm::{RingMonitor, RunningCall, SharedMemory, monotonic_ns};
use serde::{Deserialize, Serialize};

use crate::leases::effect::Descriptors;

/// However short the timeout, an idle executor is looked at no more often than this.
const SHORTEST_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// More than any executor answers between two counts. A larger step is not believed.
const MAX_COUNT_STEP: u64 = 1 << 30;

pub(super) enum TimeoutCheck {
    NextAt(Option<Instant>),
    /// This item of the running call has timed out, and the executor can start no other call.
    Expired {
        item: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct ExecutorRings {
    #[serde(with = "As::<Descriptor>")]
    file: Arc<OwnedFd>,
    monitor: RingMonitor,
    /// The call that ran at the last check, and when it began by this agent's own clock.
    #[serde(with = "As::<Option<(Same, Monotonic)>>")]
    last_seen: Option<(RunningCall, Instant)>,
    counted: u64,
}

impl ExecutorRings {
    pub fn new() -> io::Result<Self> {
        let file = Arc::new(SharedMemory::new_file()?);
        Ok(Self {
            monitor: RingMonitor::new(SharedMemory::map_savable(file.clone())?),
            file,
            last_seen: None,
            counted: 0,
        })
    }

    /// For when this agent writes the calls: its own mapping, and what the executor gets.
    pub fn for_relay(&self) -> io::Result<(SharedMemory, Descriptors)> {
        Ok((SharedMemory::map_savable(self.file.clone())?, Descriptors(vec![self.file.try_clone()?])))
    }

    /// For when the client writes them: what it gets, and what the executor gets.
    pub fn for_client(&self) -> io::Result<(Descriptors, Descriptors)> {
        let (one, other) = UnixStream::pair()?;
        let with_file =
            |socket: UnixStream| Ok::<_, io::Error>(Descriptors(vec![self.file.try_clone()?, socket.into()]));
        Ok((with_file(one)?, with_file(other)?))
    }

    /// Which item of its call the executor last started.
    pub fn running_item(&self) -> u32 {
        self.monitor.last_item()
    }

    /// How many calls and items it has answered since the last count.
    pub fn count_answers(&mut self) -> u64 {
        let before = std::mem::replace(&mut self.counted, self.monitor.items_answered());
        self.counted.saturating_sub(before).min(MAX_COUNT_STEP)
    }

    pub fn check_timeout(&mut self, timeout: Duration, now: Instant) -> TimeoutCheck {
        let Some(call) = self.monitor.running() else {
            return TimeoutCheck::NextAt(now.checked_add(timeout.max(SHORTEST_CHECK_INTERVAL)));
        };
        let started = match self.last_seen {
            Some((seen, started)) if seen == call => started,
            // `now` is a little behind the clock, which must not cut a call short.
            _ => {
                let age = Duration::from_nanos(monotonic_ns().saturating_sub(call.since_ns));
                Instant::now().checked_sub(age).unwrap_or(now)
            }
        };
        self.last_seen = Some((call, started));
        match started.checked_add(timeout) {
            Some(due) if due <= now && self.monitor.close_if_running(call) => {
                TimeoutCheck::Expired { item: call.item }
            }
            due => TimeoutCheck::NextAt(due.map(|due| due.max(now + Duration::from_millis(1)))),
        }
    }
}
