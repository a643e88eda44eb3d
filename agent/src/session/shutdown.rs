//! One shard's part in an orderly stop of its agent. No I/O.
//!
//! A task whose end the master has not read counts as lost with the agent. So once its tasks have ended, the shard asks
//! each of the master's shards for an echo, and waits for those.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;

/// How long it waits for tasks beyond their grace, and then for their results to be taken.
const MAX_WAIT: Duration = Duration::from_secs(3);

pub(crate) struct ShardShutdown {
    /// When it gives up waiting.
    pub deadline: Instant,
    has_tasks: bool,
    /// The connections that were asked, and whether each has echoed.
    asked: BTreeMap<ConnId, bool>,
}

impl ShardShutdown {
    pub fn new(longest_grace: Duration, now: Instant) -> Self {
        Self { deadline: now + longest_grace + MAX_WAIT, has_tasks: true, asked: BTreeMap::new() }
    }

    pub fn on_tasks_ended(&mut self, now: Instant) {
        if std::mem::take(&mut self.has_tasks) {
            self.deadline = now + MAX_WAIT;
        }
    }

    /// Returns whether the connection has yet to be asked. From now on it counts as asked.
    pub fn must_ask(&mut self, conn: ConnId) -> bool {
        let is_new = !self.asked.contains_key(&conn);
        self.asked.entry(conn).or_default();
        is_new
    }

    pub fn on_echo(&mut self, conn: ConnId) {
        if let Some(has_answered) = self.asked.get_mut(&conn) {
            *has_answered = true;
        }
    }

    pub fn has_answered(&self, conn: ConnId) -> bool {
        self.asked.get(&conn) == Some(&true)
    }
}
