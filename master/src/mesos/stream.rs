//! The way to a framework's scheduler, while it is subscribed.

use std::time::{Duration, Instant};

use kaon_mesos::scheduler::{self, Event, Update};
use kaon_mesos::transport::Records;
use kaon_mesos::{Id, Reason, Source, State, Status};
use kaon_runtime::{Answer, ConnId, Io};

pub(super) const HEARTBEAT: Duration = Duration::from_secs(15);
/// What may wait on a connection before no more is made for it, and how soon that is then looked at again.
pub(super) const BACKLOG_BYTES: usize = 64 << 20;
pub(super) const BACKLOG_PAUSE: Duration = Duration::from_millis(5);

struct Open {
    conn: ConnId,
    records: Records,
    /// What was unsent after the last flush.
    backlog: usize,
    heartbeat_due: Instant,
}

/// Events for one that is not subscribed are dropped.
#[derive(Default)]
pub(super) struct Stream {
    open: Option<Open>,
    pub is_partition_aware: bool,
}

/// What the master has to say of a task. It is sent once, and not acknowledged.
pub(super) struct Verdict<'a> {
    pub task: &'a Id,
    pub agent: Option<&'a Id>,
    pub state: State,
    pub reason: Reason,
    pub message: &'a str,
}

impl Stream {
    pub fn open(&mut self, conn: ConnId, now: Instant) {
        self.open = Some(Open { conn, records: Records::default(), backlog: 0, heartbeat_due: now });
    }

    /// Whether its scheduler has so much left to read that whatever can wait should.
    pub fn is_behind(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.backlog + open.records.bytes.len() >= BACKLOG_BYTES)
    }

    pub fn send(&mut self, event: &Event<'_>) {
        self.open.iter_mut().for_each(|open| open.records.push(event));
    }

    pub fn tell(&mut self, Verdict { task, agent, state, reason, message }: Verdict<'_>, timestamp: f64) {
        let status = Status {
            task_id: task,
            state: state.for_framework(self.is_partition_aware),
            source: Source::Master,
            reason: Some(reason),
            message,
            agent_id: agent,
            executor_id: None,
            uuid: None,
            timestamp,
        };
        self.send(&Event::Update { update: Update::Own { status } });
    }

    /// Ends it, with an error if one is given.
    pub fn close(&mut self, error: Option<&str>, io: &mut Io) {
        error.inspect(|message| self.send(&Event::Error { error: scheduler::Error { message } }));
        self.flush(io);
        self.open.take().inspect(|open| io.answer(open.conn, Answer::Chunk(Vec::new())));
    }

    /// Says when it next has to. A heartbeat ends every batch, since some clients act on an event only when the next begins.
    pub fn flush(&mut self, io: &mut Io) -> Option<Instant> {
        let Open { conn, records, backlog, heartbeat_due } = self.open.as_mut()?;
        if !records.bytes.is_empty() || *heartbeat_due <= io.now() {
            records.push(&Event::Heartbeat);
            io.answer(*conn, Answer::Chunk(std::mem::take(&mut records.bytes)));
            *heartbeat_due = io.now() + HEARTBEAT;
        }
        *backlog = io.backlog(*conn);
        Some(*heartbeat_due)
    }
}
