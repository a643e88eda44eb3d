//! Gives a shard a turn at a set time. While a timer of glommio's is pending, it is set and canceled around
//! every sleep, at two system calls a turn. A thread that wakes the shard costs only when the time changes.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use super::mailbox::MailboxWaker;
use crate::process::threads::spawn_pinned;

pub(super) struct Alarm {
    times: SyncSender<Instant>,
    set_for: Option<Instant>,
}

impl Alarm {
    pub fn new(waker: Arc<MailboxWaker>) -> io::Result<Self> {
        let (times, new_times) = mpsc::sync_channel::<Instant>(16);
        spawn_pinned("alarm".into(), None, move || {
            let mut left = Duration::MAX;
            loop {
                left = match new_times.recv_timeout(left) {
                    Ok(time) => time.saturating_duration_since(Instant::now()),
                    Err(RecvTimeoutError::Timeout) => {
                        waker.wake();
                        Duration::MAX
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                };
            }
        })?;
        Ok(Self { times, set_for: None })
    }

    /// Returns whether the shard will have a turn by then. It is left alone if it is set for sooner: a needless
    /// turn costs less than setting it in every turn.
    pub fn set(&mut self, time: Instant, now: Instant) -> bool {
        self.set_for = self.set_for.filter(|&set_for| now < set_for && set_for <= time);
        self.set_for = self.set_for.or_else(|| self.times.try_send(time).ok().map(|()| time));
        self.set_for.is_some()
    }
}
