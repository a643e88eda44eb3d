//! The stream of events to a framework's scheduler, while it is subscribed.

use std::time::{Duration, Instant};

use kaon_mesos::scheduler::{self, SchedulerEvent, UpdateEvent};
use kaon_mesos::transport::{Encoding, RecordIoBuffer};
use kaon_mesos::{MesosId, MesosTaskState, MesosTaskStatus, StatusReason, StatusSource};
use kaon_runtime::{ConnId, HttpAnswer, Io};

pub(crate) const HEARTBEAT: Duration = Duration::from_secs(15);
/// How much may wait unsent on a connection before no more is made for it.
pub(crate) const BACKLOG_BYTES: usize = 64 << 20;
/// How soon such a connection is looked at again.
pub(crate) const BACKLOG_PAUSE: Duration = Duration::from_millis(5);

struct OpenEventStream {
    conn: ConnId,
    records: RecordIoBuffer,
    /// What was unsent after the last flush.
    backlog: usize,
    heartbeat_due: Instant,
}

/// Events for one that is not subscribed are dropped.
#[derive(Default)]
pub(crate) struct EventStream {
    open: Option<OpenEventStream>,
    pub is_partition_aware: bool,
}

/// A task's status from the master itself. It is sent once, and not acknowledged.
pub(crate) struct StatusFromMaster<'a> {
    pub task: &'a MesosId,
    pub agent: Option<&'a MesosId>,
    pub state: MesosTaskState,
    pub reason: StatusReason,
    pub message: &'a str,
    pub healthy: Option<bool>,
}

impl EventStream {
    pub fn open(&mut self, conn: ConnId, encoding: Encoding, now: Instant) {
        self.open = Some(OpenEventStream {
            conn,
            records: RecordIoBuffer::new(encoding),
            backlog: 0,
            heartbeat_due: now,
        });
    }

    /// Whether its scheduler has so much left to read that whatever can wait should.
    pub fn is_behind(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.backlog + open.records.bytes.len() >= BACKLOG_BYTES)
    }

    pub fn send(&mut self, event: &SchedulerEvent<'_>) {
        if let Some(open) = &mut self.open {
            open.records.push(event);
        }
    }

    pub fn tell(
        &mut self,
        StatusFromMaster { task, agent, state, reason, message, healthy }: StatusFromMaster<'_>,
        timestamp: f64,
    ) {
        let status = MesosTaskStatus {
            task_id: task,
            state: state.for_framework(self.is_partition_aware),
            source: StatusSource::Master,
            reason: Some(reason),
            message,
            agent_id: agent,
            executor_id: None,
            uuid: None,
            timestamp,
            healthy,
            container_status: None,
        };
        self.send(&SchedulerEvent::Update { update: UpdateEvent::Own { status } });
    }

    /// Takes the events that the next flush would send.
    #[cfg(test)]
    pub fn take_events(&mut self) -> Vec<serde_json::Value> {
        let records = std::mem::take(&mut self.open.as_mut().expect("it is subscribed").records.bytes);
        // Each event follows its length, which reads as a JSON number.
        let values = serde_json::Deserializer::from_slice(&records).into_iter().map(Result::unwrap);
        values.filter(serde_json::Value::is_object).collect()
    }

    /// Unsubscribes, with an error if one is given. Returns the stream's last events, which the caller must send.
    pub fn close(&mut self, error: Option<&str>) -> Option<ClosedStream> {
        if let Some(message) = error {
            self.send(&SchedulerEvent::Error { error: scheduler::ErrorEvent { message } });
        }
        self.open.take().map(ClosedStream)
    }

    /// Sends the events, and returns when a heartbeat is due. A heartbeat ends every batch, since some clients act on
    /// an event only when the next begins.
    pub fn flush(&mut self, io: &mut Io) -> Option<Instant> {
        let OpenEventStream { conn, records, backlog, heartbeat_due } = self.open.as_mut()?;
        if !records.bytes.is_empty() || *heartbeat_due <= io.now() {
            records.push(&SchedulerEvent::Heartbeat);
            io.answer(*conn, HttpAnswer::Chunk(std::mem::take(&mut records.bytes)));
            *heartbeat_due = io.now() + HEARTBEAT;
        }
        *backlog = io.backlog(*conn);
        Some(*heartbeat_due)
    }
}

/// The unsent end of a stream.
pub(crate) struct ClosedStream(OpenEventStream);

impl ClosedStream {
    pub fn finish(self, io: &mut Io) {
        let conn = self.0.conn;
        EventStream { open: Some(self.0), ..EventStream::default() }.flush(io);
        io.answer(conn, HttpAnswer::Chunk(Vec::new()));
    }
}
