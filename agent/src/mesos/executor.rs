//! A framework's own executor: what waits for it to subscribe, and the events that it gets.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_mesos::executor::{self, Call, Event};
use kaon_mesos::notes::{Facts, Framework};
use kaon_mesos::transport::{self, Records};
use kaon_mesos::{Id, Raw};
use kaon_runtime::{Answer, ConnId, Io};
use kaon_schema::LeaseId;
use kaon_schema::message::Started;

use super::processes::Ending;
use crate::allotments::Ticket;

/// How long it has to subscribe, at its start and when its stream breaks.
pub(super) const SUBSCRIBE_TIME: Duration = Duration::from_secs(60);

pub(super) struct Executor {
    pub framework: Arc<Framework>,
    pub facts: Arc<Facts>,
    pub info: Raw,
    pub ticket: Ticket,
    pub process: LeaseId,
    pub grace: Duration,
    pub started: Option<Started>,
    /// Calls that came ahead of the news of its start, without which nobody can tell whose they are.
    pub early: Vec<(ConnId, Call)>,
    /// Those that have not ended.
    pub tasks: BTreeSet<Id>,
    /// Those of them that it has not been sent.
    pub queued: Vec<(Id, Raw)>,
    pub stream: Option<(ConnId, Records)>,
    pub has_subscribed: bool,
    pub is_shutting_down: bool,
    /// Once its process is gone.
    pub ending: Option<Ending>,
    /// When it is given up for not subscribing, or its end is told.
    pub deadline: Option<Instant>,
}

impl Executor {
    pub fn new(
        framework: Arc<Framework>,
        facts: Facts,
        info: Raw,
        ticket: Ticket,
        process: LeaseId,
        grace: Duration,
    ) -> Self {
        let (started, early, tasks, queued, stream, has_subscribed, is_shutting_down, ending, deadline) =
            Default::default();
        let facts = Arc::new(facts);
        Self {
            framework,
            facts,
            info,
            ticket,
            process,
            grace,
            started,
            early,
            tasks,
            queued,
            stream,
            has_subscribed,
            is_shutting_down,
            ending,
            deadline,
        }
    }

    pub fn subscribe(&mut self, conn: ConnId, agent_info: serde_json::Value, io: &mut Io) {
        self.close_stream(io);
        self.has_subscribed = true;
        io.answer(conn, Answer::Stream(transport::stream_head(None)));
        let subscribed = executor::Subscribed {
            executor_info: &self.info,
            framework_info: &self.framework.info.raw,
            agent_info,
        };
        let mut records = Records::default();
        records.push(&Event::Subscribed { subscribed });
        (self.stream, self.deadline) =
            (Some((conn, records)), self.deadline.filter(|_| self.ending.is_some()));
        std::mem::take(&mut self.queued).into_iter().for_each(|(id, task)| self.launch(id, task));
        if self.is_shutting_down {
            self.send(&Event::Shutdown);
        }
    }

    pub fn launch(&mut self, id: Id, task: Raw) {
        self.tasks.insert(id.clone());
        match self.stream {
            Some(_) => self.send(&Event::Launch { launch: executor::Launch { task: &task } }),
            None => self.queued.push((id, task)),
        }
    }

    /// One that is not subscribed misses it.
    pub fn send(&mut self, event: &Event<'_>) {
        self.stream.iter_mut().for_each(|(_, records)| records.push(event));
    }

    pub fn flush(&mut self, io: &mut Io) {
        if let Some((conn, records)) = self.stream.as_mut().filter(|(_, records)| !records.bytes.is_empty()) {
            io.answer(*conn, Answer::Chunk(std::mem::take(&mut records.bytes)));
        }
    }

    pub fn close_stream(&mut self, io: &mut Io) {
        self.stream.take().inspect(|(conn, _)| io.answer(*conn, Answer::Chunk(Vec::new())));
    }
}
